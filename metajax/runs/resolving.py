"""From a method's name, a data set's name and a few choices to a spec, and from that to a complete `Setup`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
from msgspec.structs import asdict, replace

from metajax.core import storage
from metajax.core.errors import InputError
from metajax.core.learner import Learner, given
from metajax.core.sources import Tasks
from metajax.core.types import Tree
from metajax.data.inputs import preparation
from metajax.data.samplers.hard import hard_tasks
from metajax.models.catalogue import Architecture
from metajax.runs import backbones
from metajax.runs import spec as specs
from metajax.runs.backbones import tuning
from metajax.runs.data import Data, absolute, is_path, open_data, open_for_run
from metajax.runs.methods import Method, method_named
from metajax.runs.record import read_spec
from metajax.runs.spec import Episodes, Spec
from metajax.training.folder import RunFolder
from metajax.training.setup import Setup


def resolve(method: str, data: str, **choices: Any) -> Spec:
    """A run's spec: the `choices` that are not None, and the method's defaults for the rest."""
    choices, recipe = given(**choices), method_named(method)
    opened = open_data(specs.source_of(absolute(data), choices))
    opened, over = _with_backbone(opened, recipe, choices)
    choices |= over
    spec = specs.with_defaults(recipe, opened.source, opened.contents, choices)
    episodes = spec.episodes
    if spec.regression and (episodes.ways != Episodes().ways or episodes.train_ways not in (0, episodes.ways)):
        raise InputError(f"{opened.source.name} is a regression, whose episodes have no ways.")
    if spec.environments and replace(episodes, train_ways=0, train_shots=0) != Episodes():
        raise InputError(
            f"{opened.source.name} is an environment, whose tasks have no ways, shots, queries or classes."
        )
    usual = specs.with_defaults(recipe, opened.source, opened.contents, over).episodes
    if recipe.fixed_ways and not usual.train_ways and episodes.train_ways not in (0, episodes.ways):
        raise InputError(f"{method} has one output for each way, so train_ways cannot differ from ways.")
    spec = replace(spec, episodes=_fitted_to(opened, episodes, choices))
    if spec.pretrained:
        return _starting_from(spec, Path(spec.pretrained).expanduser().resolve())
    if recipe.pretraining:
        return replace(spec, pretraining=resolve(recipe.pretraining, **specs.for_pretraining(spec, choices)))
    return spec


def _with_backbone(data: Data, method: type[Method], choices: dict[str, Any]) -> tuple[Data, dict[str, Any]]:
    """The data as the backbone needs it, and the choices that pin the backbone. Texts always get one."""
    is_text = isinstance(data.inputs, preparation.Texts)
    if not (name := choices.get("backbone") or (is_text and backbones.DEFAULT_FOR_TEXT)):
        if idle := sorted({"tune", "rank", "revision"} & _changed(choices)):
            raise InputError(f"{idle[0]} is a setting of a backbone. Name one with --backbone.")
        return data, {}
    if method.pretraining or not method.has_network:
        raise InputError(f"{method.name} has a network of its own, so it takes no backbone, and no texts.")
    if not (is_text or isinstance(data.inputs, preparation.Pictures)):
        raise InputError(f"A backbone is for pictures or texts, which {data.source.name} is not.")
    if choices.get("model", "mlp") != "mlp":
        raise InputError("A backbone takes the place of model. Choose one of them.")
    backbone = tuning.loaded(str(name), choices.get("revision") or None)
    backbones.require_for(backbone, "texts" if is_text else "pictures")
    if not (is_text or data.source.size) and is_path(data.source.name):
        data = open_data(replace(data.source, size=backbone.preprocessing.size))
    return data, {"backbone": backbone.name, "revision": backbone.revision}


def _changed(choices: dict[str, Any]) -> set[str]:
    """The settings of the network that are chosen to differ from the usual ones."""
    return {name for name, usual in asdict(Architecture()).items() if str(choices.get(name, usual)) != str(usual)}


def setup(spec: Spec) -> Setup:
    """The learner, tasks and optimizer of a spec. Mistakes surface here, before any training."""
    if spec.method.pretraining and not spec.pretrained:
        raise InputError(f"{spec.method.name} needs pretrained=RUN. `recipes.train` makes that run by itself.")
    return setup_from(spec, spec.pretrained or None)


def setup_from(spec: Spec, pretrained: str | Path | None) -> Setup:
    """`setup`, with the network starting from the embedding in the run folder `pretrained`, if there is one."""
    data, episodes, outer = open_for_run(spec), spec.episodes, spec.outer
    if data.fingerprint != spec.contents.fingerprint:
        raise InputError(f"{spec.source.name} does not hold the data that this run began with. Use another folder.")
    learner = spec.learner(_embedding_in(RunFolder(pretrained)) if pretrained else None)
    tasks = data.tasks("train", episodes.train_ways, episodes.train_shots, episodes.queries)

    def held_out(split: str) -> Tasks:
        return held_out_tasks(spec, learner, data, split, episodes.ways, episodes.shots)

    if data.splits and len(data.splits.test):
        held_out("test")  # a run that could never be scored is refused now
    validates = data.splits is None or len(data.splits.val) >= (1 if spec.regression else episodes.ways)
    return Setup(
        learner=learner,
        tasks=hard_tasks(tasks) if episodes.hard_tasks else tasks,
        optimizer=spec.method.optimizer(outer.schedule),
        steps=outer.steps,
        tasks_per_step=outer.tasks_per_step,
        validation=held_out("val") if validates else None,
        validate_every=outer.validate_every,
        validation_episodes=outer.validation_episodes,
        key=jax.random.key(outer.seed),
    )


def held_out_tasks(
    spec: Spec, learner: Learner, data: Data, split: str, ways: int, shots: int, queries: Any = None, **shares: Any
) -> Tasks:
    # A transductive model has learned from the make-up of its query sets, so that must not change.
    return data.tasks(split, ways, shots, queries, spec.episodes.queries if learner.transductive else None, **shares)


def _fitted_to(data: Data, episodes: Episodes, chosen: Collection[str]) -> Episodes:
    """Training episodes are at least as large as the test's. Defaults, but not choices, shrink to fit the data."""
    ways, shots, queries = episodes.ways, episodes.shots, episodes.queries
    if data.splits and "shots" not in chosen:
        shots = max(1, min(shots, int(data.splits.all.counts.min()) // 2))
    train_ways, train_shots = episodes.train_ways or ways, episodes.train_shots or shots
    train = data.splits and data.splits.train
    smallest = int(train.counts.min()) if train else None
    if "train_ways" not in chosen:
        train_ways = max(ways, min(train_ways, len(train)) if train else train_ways)
    if "train_shots" not in chosen:
        train_shots = max(shots, min(train_shots, smallest - 1) if smallest else train_shots)
    if smallest and "queries" not in chosen:
        queries = max(1, min(queries, smallest - train_shots))
    return replace(episodes, shots=shots, queries=queries, train_ways=train_ways, train_shots=train_shots)


def _starting_from(spec: Spec, folder: Path) -> Spec:
    """The network is that of the run to start from."""
    first = read_spec(RunFolder(folder))
    if (first.contents.fingerprint, first.contents.inputs.shape) != (
        spec.contents.fingerprint,
        spec.contents.inputs.shape,
    ):
        raise InputError(f"{folder} was not trained on {spec.source.name} as it is now, and may know its test classes.")
    if not (first.model and spec.model):
        raise InputError(f"{folder} has no network to start from.")
    model = replace(first.model, bfloat16=spec.model.bfloat16)
    return replace(spec, model=model, pretraining=first, pretrained=str(folder))


def _embedding_in(folder: RunFolder) -> Callable[[Callable[[], Tree]], Tree]:
    def start(random_start: Callable[[], Tree]) -> Tree:
        arrays = storage.within(storage.load(folder.weights_file)[0], "params/embedding")
        weights = storage.from_arrays(arrays, jax.eval_shape(random_start), folder.weights_file)
        return jax.tree.map(jax.numpy.asarray, weights)

    return start
