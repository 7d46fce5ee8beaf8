"""What a named method consists of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax

from metajax.core.learner import Learner

Settings = dict[str, Any]  # JSON values; a run stores all of them, so it does not depend on later defaults

# The kinds of data that have defaults of their own.
REGRESSION, CHARACTERS, PHOTOS, FEATURES, TEXT = "regression", "characters", "photos", "features", "text"


def decaying(settings: Settings) -> optax.Schedule:
    """A cosine from `outer_rate` to a twentieth of it. It ignores `steps`, so a run can be extended."""
    return optax.cosine_decay_schedule(settings["outer_rate"], settings["decay_steps"], alpha=0.05)


def clipped_adam(settings: Settings) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(10.0), optax.adam(decaying(settings)))


class Method(NamedTuple):
    summary: str
    learner: Callable[[Settings], Learner]
    defaults: Mapping[str, Settings]  # by kind of data; a kind that is missing is not supported
    optimizer: Callable[[Settings], optax.GradientTransformation] = clipped_adam
    fixed_ways: bool = True  # whether the model has one output for each way
    derive: Callable[[Settings, int], Settings] | None = None  # (settings, classes in the data) -> further settings
    pretraining: str | None = None  # the method whose run it starts from; the setting `pretrained` names that run


def by_kind(
    base: Mapping[str, Settings], everywhere: Settings | None = None, **changes: Settings
) -> dict[str, Settings]:
    """The `base` defaults, with some changed for every kind of data and some for one."""
    return {kind: {**settings, **(everywhere or {}), **changes.get(kind, {})} for kind, settings in base.items()}


def table(columns: tuple[str, ...], **rows: tuple[Any, ...]) -> dict[str, Settings]:
    """Defaults with one row for each kind of data."""
    return {kind: dict(zip(columns, row, strict=True)) for kind, row in rows.items()}
