"""Defaults for the methods that compare embeddings."""

from collections.abc import Callable
from functools import partial

import optax

from metajax.methods.metric.matching import matching
from metajax.methods.gradient.proto_maml import proto_maml
from metajax.methods.metric.protonet import protonet
from metajax.methods.metric.ridge import ridge
from metajax.methods.metric.siamese import siamese
from metajax.runs.method import Method
from metajax.runs.method import Settings
from metajax.runs.method import by_kind
from metajax.runs.method import table
from metajax.runs.networks import network
from metajax.core.learner import Learner

DEFAULTS = table(
    ("model", "width", "train_ways", "queries", "steps"),
    characters=("conv4", 64, 60, 1, 1_500),
    photos=("conv4", 64, 20, 5, 10_000),
    features=("mlp", 128, 20, 5, 2_000),
    text=("cloze", 128, 100, 1, 1_500),
)
DEFAULTS = by_kind(DEFAULTS, {"norm": "running", "outer_rate": 5e-3, "tasks_per_step": 2})
BY_DISTANCE = by_kind(DEFAULTS, {"tempered": False}, photos={"tempered": True})  # where logits are squared distances


def _learner(make: Callable[..., Learner], own: tuple[str, ...], settings: Settings) -> Learner:
    return make(network(settings, None), norm=settings["norm"], **{name: settings[name] for name in own})


def _method(
    summary: str,
    make: Callable[..., Learner],
    character_steps: int,
    base: dict[str, Settings] = DEFAULTS,
    **own: object,
) -> Method:
    defaults = by_kind(base, own, characters={"steps": character_steps})
    return Method(summary, partial(_learner, make, tuple(own)), defaults, fixed_ways=False)


def _proto_maml(settings: Settings) -> Learner:
    inner, steps = optax.sgd(settings["inner_rate"]), settings["inner_steps"]
    return proto_maml(network(settings, None), inner, steps, norm=settings["norm"])


METHODS = {
    "protonet": _method("classify by the nearest class mean", protonet, 1_500, BY_DISTANCE),
    "matching": _method("attend over the support examples", matching, 1_200, full_context=False),
    "siamese": _method("learn whether two examples are of one class", siamese, 1_000, loss="verification"),
    "ridge": _method("fit a linear classifier in closed form (R2-D2)", ridge, 500),
    "proto-maml": Method(
        "first-order MAML from a head made of the class means",
        _proto_maml,
        by_kind(
            BY_DISTANCE,
            {"norm": "support", "inner_rate": 0.01, "inner_steps": 1},
            characters={"train_ways": 20, "queries": 3, "steps": 500},
        ),
        fixed_ways=False,
    ),
}
