"""A method by name: its settings, their defaults for each kind of data, and the learner that they describe."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import msgspec
import optax

from metajax.core import losses
from metajax.core.errors import InputError
from metajax.core.learner import Learner
from metajax.data.environments.family import Environments
from metajax.methods.norm import Norm

Supervised = Literal["regression", "characters", "photos", "features", "text"]
Kind = Literal[Supervised, "control", "bandits"]  # of data, each with its own defaults
Defaults = Mapping[str, Mapping[str, Any]]  # by kind, and then by the names that `--set` takes
REGISTERED: dict[str, type["Method"]] = {}


class Task(NamedTuple):
    """What a method is told of its run."""

    kind: Kind
    ways: int
    train_ways: int
    classes: int  # in the whole data set
    network: Callable[..., Any]  # (outputs, zero_head=False) -> the run's model; no outputs gives an embedding
    environments: Environments | None = None  # in reinforcement learning

    @property
    def regression(self) -> bool:
        return self.kind == "regression"

    @property
    def outputs(self) -> int:
        return 1 if self.regression else self.ways

    @property
    def loss(self) -> losses.Loss:
        return losses.mse if self.regression else losses.cross_entropy


class Method(msgspec.Struct, frozen=True):
    """The base of every `--method`. A subclass with a `name` becomes one, and its fields are its settings.

    Attributes:
        name: what `--method` calls it. The first line of the docstring is what `metajax list` says of it.
        title: what a paper's table calls it, if not its name.
        defaults: for each kind of data that it supports, any settings that differ from the usual ones.
        fixed_ways: whether the model has one output for each way.
        has_network: whether it takes its model from `Task.network`.
        pretraining: the name of the method whose embedding that model starts from.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    defaults: ClassVar[Defaults] = {kind: {} for kind in get_args(Supervised)}
    fixed_ways: ClassVar[bool] = True
    has_network: ClassVar[bool] = True
    pretraining: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        if (taken := REGISTERED.get(cls.name)) and taken.__module__ != cls.__module__:
            raise InputError(f"{taken.__module__} already has a method named {cls.name!r}. Choose another name.")
        REGISTERED[cls.name] = cls

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").strip().partition("\n")[0]

    def learner(self, task: Task) -> Learner:
        raise NotImplementedError

    def optimizer(self, rate: optax.Schedule) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(10.0), optax.adam(rate))

    def inductive(self) -> "Method":
        """The same method, for use where queries come one at a time."""
        return self


class Normalised(Method, frozen=True):
    """A method with a choice of batch statistics."""

    norm: Norm = "support"

    def inductive(self) -> Method:
        return msgspec.structs.replace(self, norm="support") if self.norm == "transductive" else self


def by_kind(base: Defaults, everywhere: Mapping[str, Any] | None = None, **changes: Mapping[str, Any]) -> Defaults:
    """The `base` defaults, with some changed for every kind of data and some for one."""
    return {kind: {**settings, **(everywhere or {}), **changes.get(kind, {})} for kind, settings in base.items()}


def table(columns: tuple[str, ...], **rows: tuple[Any, ...]) -> Defaults:
    """Defaults with one row for each kind of data."""
    return {kind: dict(zip(columns, row, strict=True)) for kind, row in rows.items()}
