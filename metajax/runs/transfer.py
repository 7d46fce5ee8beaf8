"""Defaults for the methods that pre-train."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import optax

from metajax.core import storage
from metajax.core.errors import InputError
from metajax.methods.gradient.meta_transfer import meta_transfer
from metajax.methods.transfer import baseline_plus_plus
from metajax.methods.transfer import fine_tune
from metajax.methods.transfer import multi_task
from metajax.methods.transfer import simple_shot
from metajax.models.network import as_network
from metajax.runs.method import Method
from metajax.runs.method import Settings
from metajax.runs.method import by_kind
from metajax.runs.method import table
from metajax.runs.networks import network
from metajax.core.rules import stable_sgd
from metajax.training.folder import RunFolder
from metajax.core.learner import Learner
from metajax.core.types import Tree

LINEAR_HEADS = (fine_tune, multi_task)
SUPERVISED = table(
    ("model", "width", "train_ways", "steps"),
    characters=("conv4", 64, 64, 2_000),
    photos=("conv4", 64, 32, 10_000),
    features=("mlp", 128, 32, 2_000),
)
SUPERVISED = by_kind(SUPERVISED, {"norm": "running", "queries": 1, "outer_rate": 3e-3, "tasks_per_step": 2})
NEW_HEAD = by_kind(SUPERVISED, {"inner_rate": 0.01, "test_steps": 20, "validation_episodes": 100})
META_TRANSFER = by_kind(
    SUPERVISED,
    {
        **{"norm": "support", "train_ways": 0, "queries": 15, "outer_rate": 1e-3, "steps": 3_000},
        **{"inner_rate": 0.01, "inner_steps": 20, "pretrained": "", "hard_tasks": True},
    },
)


def _supervised(make: Callable[..., Learner], settings: Settings) -> Learner:
    if settings["norm"] != "running":
        raise InputError(f"{settings['method']} keeps the statistics of its pre-training, so norm must be running.")
    head: dict[str, Any] = {}
    if "inner_rate" in settings:
        head = {"inner": optax.sgd(settings["inner_rate"], momentum=0.9), "steps": settings["test_steps"]}
    if make in LINEAR_HEADS:
        head |= {"ways": settings["ways"], "inner": stable_sgd(settings["inner_rate"])}
    return make(network(settings, None), settings["ids"], **head)


def _count_classes(settings: Settings, classes: int) -> Settings:
    return {"ids": classes}


def _like_pretrained(settings: Settings, classes: int) -> Settings:
    """The network is that of the run to start from."""
    if not settings["pretrained"]:
        return {}
    folder = Path(settings["pretrained"]).expanduser().resolve()
    source = RunFolder(folder).record()["settings"]
    if any(source.get(name) != settings.get(name) for name in ("data", "example_shape", "scaling")):
        raise InputError(f"{folder} was not trained on {settings['data']} at this size, and may know its test classes.")
    return {"pretrained": str(folder), "model": source["model"], "width": source["width"]}


def _meta_transfer(settings: Settings) -> Learner:
    model = as_network(network(settings, None))

    def pretrained(key: jax.Array, x: Tree) -> Tree:
        file = RunFolder(settings["pretrained"]).weights_file
        arrays = storage.within(storage.load(file)[0], "params/embedding")
        return jax.tree.map(jax.numpy.asarray, storage.from_arrays(arrays, jax.eval_shape(model.init, key, x), file))

    start = model._replace(init=pretrained) if settings.get("pretrained") else model
    inner, steps = stable_sgd(settings["inner_rate"]), settings["inner_steps"]
    return meta_transfer(start, settings["ways"], inner, steps, norm=settings["norm"])


def _baseline(summary: str, make: Callable[..., Learner], defaults: dict[str, Settings]) -> Method:
    return Method(summary, partial(_supervised, make), defaults, fixed_ways=make in LINEAR_HEADS, derive=_count_classes)


METHODS = {
    "meta-transfer": Method(
        "pre-train, then meta-learn a scale and a shift for each frozen kernel",
        _meta_transfer,
        META_TRANSFER,
        derive=_like_pretrained,
        pretraining="simple-shot",
    ),
    "simple-shot": _baseline("pre-train, then take the nearest mean of centred features", simple_shot, SUPERVISED),
    "baseline-plus-plus": _baseline("pre-train, then fit a cosine classifier", baseline_plus_plus, NEW_HEAD),
    "fine-tune": _baseline("pre-train, then train every weight on the task", fine_tune, NEW_HEAD),
    "multi-task": _baseline("train under a head for each task, then fit a new head", multi_task, NEW_HEAD),
}
