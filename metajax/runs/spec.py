"""A run as one frozen value. Only here, and in migrating a stored one, are settings read by their flat names."""

from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, TypeVar, get_args

import msgspec
import numpy as np
import optax
from msgspec.structs import replace

from metajax.core.errors import InputError
from metajax.core.fields import Amount, Count, Seed, Whole
from metajax.core.learner import Learner
from metajax.core.types import Tree
from metajax.data.environments.catalogue import environments_named
from metajax.data.environments.family import Environments
from metajax.data.inputs.columns import Columns
from metajax.data.inputs.preparation import Preparation
from metajax.methods.recipe import Kind, Method, Task
from metajax.models.catalogue import Architecture
from metajax.models.network import as_network
from metajax.runs.backbones import Backbone, tuning
from metajax.runs.methods import method_named

Flat = dict[str, Any]  # JSON values
S = TypeVar("S")
NESTED = "pretraining_"  # begins the flat name of a setting of the pre-training
SHARED = (
    "data",
    "size",
    "label",
    "task",
    "group",
    "ignore",
    "categories",
    "numbers",
    "sheet",
    "text",
    "seed",
    "model",
    "width",
    "bfloat16",
    "ways",
    "validation_episodes",
)
USUAL: dict[str, Flat] = {  # where a method says nothing
    "regression": {"model": "mlp", "width": 40, "shots": 10, "queries": 10},
    "characters": {"model": "conv4"},
    "photos": {"model": "conv4"},
    "features": {"model": "mlp", "width": 128},
    "text": {"model": "cloze", "width": 128},
    "control": {"model": "mlp"},
    "bandits": {"model": "mlp"},
}
# Over a backbone, these replace a method's defaults for features. The rates are Adam's.
OVER_BACKBONE: dict[str, Flat] = {
    "frozen": {"steps": 1_000, "outer_rate": 1e-3, "tasks_per_step": 2},
    "lora": {"steps": 200, "outer_rate": 1e-3, "tasks_per_step": 2, "queries": 2},
    "whole": {"steps": 200, "outer_rate": 2e-5, "tasks_per_step": 2, "queries": 2},
}


class Source(msgspec.Struct, frozen=True):
    """Where the data is, and how to read it."""

    name: str = msgspec.field(name="data")
    size: Whole = 0  # a picture's side, or the most tokens of a text; 0 is the set's usual one
    label: str = ""
    task: str = ""
    group: str = ""
    ignore: str = ""
    categories: str = ""
    numbers: str = ""
    sheet: str = ""
    text: str = ""

    @property
    def columns(self) -> Columns:
        lists = {"ignore": self.ignore, "categories": self.categories, "numbers": self.numbers, "text": self.text}
        return Columns.parsed(self.label, self.task, self.group, self.sheet, **lists)


class Contents(msgspec.Struct, frozen=True):
    """What was found there. It is not chosen."""

    kind: Kind
    inputs: Preparation
    fingerprint: str  # of the training classes
    classes: Whole


class Episodes(msgspec.Struct, frozen=True):
    ways: Annotated[int, msgspec.Meta(ge=2)] = 5
    shots: Count = 1
    queries: Count = 1
    train_ways: Whole = 0  # 0 is as many as in testing
    train_shots: Whole = 0
    hard_tasks: bool = False


class Outer(msgspec.Struct, frozen=True):
    steps: Count = 2_000
    tasks_per_step: Count = 8
    outer_rate: Amount = 2e-3
    decay_steps: Count = 2_000
    validate_every: Count = 500
    validation_episodes: Count = 500
    seed: Seed = 0

    @property
    def schedule(self) -> optax.Schedule:
        """A cosine from `outer_rate` to a twentieth of it. It ignores `steps`, so a run can be extended."""
        return optax.cosine_decay_schedule(self.outer_rate, self.decay_steps, alpha=0.05)


class Spec(msgspec.Struct, frozen=True):
    """Everything that a run's figures depend on. `resolve` makes one."""

    method: Method
    source: Source
    contents: Contents
    episodes: Episodes
    model: Architecture | None
    outer: Outer
    pretraining: "Spec | None" = None
    pretrained: str = ""  # the folder of that pre-training, if it is another run's

    @property
    def regression(self) -> bool:
        return self.contents.kind == "regression"

    @property
    def environments(self) -> Environments | None:
        """The tasks of a run of reinforcement learning."""
        return environments_named(self.source.name) if self.contents.kind in ("control", "bandits") else None

    @property
    def backbone(self) -> Backbone | None:
        if not (self.model and self.model.backbone):
            return None
        size = self.source.size if self.contents.kind != "text" else 0
        return tuning.loaded(self.model.backbone, self.model.revision, size=size or None)

    def examples(self, count: int) -> np.ndarray:
        """Zeros like what the learner takes."""
        if (backbone := self.backbone) and self.model and self.model.tune == "frozen":
            return np.zeros((count, backbone.width), np.float32)
        return np.zeros((count, *self.contents.inputs.shape), np.int32 if self.contents.kind == "text" else np.float32)

    def learner(self, start: Any = None) -> Learner:
        """`start(shapes)` gives the weights that the network starts from, if they are not random."""

        def network(outputs: int | None, zero_head: bool = False) -> Any:
            assert self.model, f"{self.method.name} says that it has no network"
            if backbone := self.backbone:
                return tuning.network_over(backbone, self.model, outputs)
            model = self.model.build(outputs, zero_head, self.regression or bool(self.environments))
            if start is None:
                return model
            random = as_network(model)

            def init(key: Any, x: Tree) -> Tree:
                return start(lambda: random.init(key, x))

            return random._replace(init=init)

        ways, contents = self.episodes.ways, self.contents
        return self.method.learner(
            Task(contents.kind, ways, self.episodes.train_ways, contents.classes, network, self.environments)
        )

    def identity(self, *, seed: bool = True) -> "Spec":
        """The spec without what a result does not depend on: where files are, and with `seed=False` the seed."""
        return replace(
            self,
            source=replace(self.source, name=""),
            model=self.model and replace(self.model, backbone=""),  # its revision tells it from others
            outer=self.outer if seed else replace(self.outer, seed=0),
            pretraining=self.pretraining and self.pretraining.identity(seed=seed),
            pretrained="",
        )

    def with_steps(self, steps: int) -> "Spec":
        return replace(self, outer=replace(self.outer, steps=steps))

    def at(self, name: str) -> "Spec":
        """The same run, with its data in another place."""
        return replace(
            self, source=replace(self.source, name=name), pretraining=self.pretraining and self.pretraining.at(name)
        )

    def flat(self) -> Flat:
        """All of it, as a run folder stores it."""
        nested = {"pretraining": self.pretraining and self.pretraining.flat()} if self.method.pretraining else {}
        return {**self._own_choices(), **_as_flat(self.contents), **nested}

    def choices(self) -> Flat:
        """The settings from which `resolve` makes this spec again, given the same data."""
        nested = self.pretraining._own_choices() if self.pretraining and not self.pretrained else {}
        own = {NESTED + name: value for name, value in nested.items() if name not in ("method", *SHARED)}
        return self._own_choices() | own

    def changed(self, choices: Mapping[str, Any]) -> "Spec":
        """With other settings, which may be text. They are checked, but not fitted to the data."""
        own, nested = split_nested(choices)
        _require_known(type(self.method), own, nested)
        flat = self.flat() | own
        if self.pretraining and nested:
            flat["pretraining"] = self.pretraining.changed(nested).flat()
        return from_flat(flat)

    def differences(self, other: "Spec") -> list[str]:
        """What keeps `other` from continuing this run. It may take any number of steps."""
        old, new = (spec.identity().with_steps(1).choices() | _as_flat(spec.contents) for spec in (self, other))
        return [
            f"{name} was {old.get(name)} and is now {value}" for name, value in new.items() if old.get(name) != value
        ]

    def _own_choices(self) -> Flat:
        flat = {"method": self.method.name}
        for part in (self.source, self.episodes, self.model, self.method, self.outer):
            flat |= _as_flat(part) if part else {}
        return flat | ({"pretrained": self.pretrained} if self.method.pretraining else {})


def from_flat(flat: Mapping[str, Any]) -> Spec:
    """The inverse of `Spec.flat`. Names that belong to no part are passed over."""
    method = method_named(_parsed(_Named, flat).method)
    return Spec(
        _parsed(method, flat),
        _parsed(Source, flat),
        _parsed(Contents, flat),
        _parsed(Episodes, flat),
        _parsed(Architecture, flat) if method.has_network else None,
        _parsed(Outer, flat),
        from_flat(flat["pretraining"]) if flat.get("pretraining") else None,
        str(flat.get("pretrained", "")),
    )


def with_defaults(method: type[Method], source: Source, contents: Contents, choices: Mapping[str, Any]) -> Spec:
    """The method's defaults for this kind of data, with the `choices` in their place."""
    own, nested = split_nested(choices)
    _require_known(method, own, nested)
    kind = "features" if own.get("backbone") else contents.kind
    if kind not in method.defaults:
        raise InputError(f"{method.name} does not do {kind}, which is what {source.name} needs.")
    flat = (
        defaults(method, kind)
        | (_over_backbone(method, own) if own.get("backbone") else {})
        | own
        | _as_flat(source)
        | _as_flat(contents)
    )
    return from_flat({**flat, "method": method.name})


def defaults(method: type[Method], kind: str) -> Flat:
    """Every setting of a method, with its default for that kind of data."""
    flat = {field.encode_name: field.default for part in _parts(method)[1:] for field in msgspec.structs.fields(part)}
    usual = {name: value for name, value in USUAL[kind].items() if name not in method.__struct_fields__}
    flat |= {name: value for name, value in usual.items() if name in flat} | dict(method.defaults[kind])
    return {
        name: value for name, value in (flat | {"decay_steps": flat["steps"]}).items() if value is not msgspec.NODEFAULT
    }


def source_of(name: str, choices: Mapping[str, Any]) -> Source:
    return _parsed(Source, {**choices, "data": name})


def for_pretraining(spec: Spec, choices: Mapping[str, Any]) -> Flat:
    """The choices for the run that `spec` starts from."""
    shared = {name: value for name, value in spec.choices().items() if name in SHARED}
    return shared | split_nested(choices)[1]


def split_nested(choices: Mapping[str, Any]) -> tuple[Flat, Flat]:
    """A run's own choices, and those of its pre-training."""
    own = {name: value for name, value in choices.items() if not name.startswith(NESTED)}
    return own, {name.removeprefix(NESTED): value for name, value in choices.items() if name not in own}


def _over_backbone(method: type[Method], choices: Mapping[str, Any]) -> Flat:
    flat = dict(OVER_BACKBONE[_parsed(Architecture, choices).tune])
    if method.optimizer is not Method.optimizer:  # such as Reptile's, whose rate is a share of the way
        del flat["outer_rate"]
    return flat | {"decay_steps": flat["steps"], "validate_every": flat["steps"] // 4, "validation_episodes": 200}


class _Named(msgspec.Struct):
    method: str


def _parts(method: type[Method]) -> list[Any]:
    return [Source, Episodes, *[Architecture] * method.has_network, method, Outer]


def _require_known(method: type[Method], own: Mapping[str, Any], nested: Mapping[str, Any]) -> None:
    known = [name for part in _parts(method) for name in part.__struct_encode_fields__]
    taken = [*known, "method", "pretrained", "pretraining", "key", "log_every", *Contents.__struct_fields__]
    if repeated := [name for name in method.__struct_fields__ if taken.count(name) > 1]:
        raise InputError(f"Every run has a setting {repeated[0]!r}, so {method.name} must call its own something else.")
    known += ["pretrained"] * bool(method.pretraining)
    unknown = [name for name in own if name not in ("method", *known)]
    if unknown := unknown + [NESTED + name for name in nested if not method.pretraining]:
        raise InputError(f"{method.name} has no setting {unknown[0]!r}. It has: {', '.join(sorted(known))}.")


def _as_flat(part: msgspec.Struct) -> Flat:
    return msgspec.json.decode(msgspec.json.encode(part))


def _parsed(part: type[S], flat: Mapping[str, Any]) -> S:
    try:
        return msgspec.convert({name: _plain(value) for name, value in flat.items()}, part, strict=False)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).removesuffix("`").partition(" - at `$.")
        if name not in flat:
            raise InputError(f"{problem}.") from error
        field = next(field for field in msgspec.structs.fields(part) if field.encode_name == name)  # type: ignore[arg-type]
        if problem.startswith("Invalid enum"):
            raise InputError(f"{name} must be one of {', '.join(get_args(field.type))}, not {flat[name]!r}.") from error
        problem = problem.partition(", got")[0].replace("`int`", "a whole number").replace("`float`", "a number")
        raise InputError(f"{name} cannot be {flat[name]!r}. {problem.replace('`bool`', 'true or false')}.") from error


def _plain(value: Any) -> Any:
    """A NumPy number, as a sweep gives it, or a path."""
    return value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, PathLike) else value
