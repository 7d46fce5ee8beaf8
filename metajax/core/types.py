"""The vocabulary that everything else shares."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from jax import Array

from metajax.core.errors import require_at_least

Tree = Any  # a pytree of arrays
Metrics = dict[str, Array]


class _Examples(NamedTuple):
    x: Any
    y: Any
    mask: Any = None


class Batch(_Examples):
    """Examples along the leading axis.

    Args:
        x: `[n, ...]` inputs, or a tuple or dict of them.
        y: their labels or targets.
        mask: False marks padding, which changes no result. It is `bool[n]`, or has a flag for each token or pixel.
        ways: declares that the labels belong to the episode: they number its classes from 0 to `ways - 1`, and
            mean something else in the next one. Without it, labels are fixed, like the words of a vocabulary.
    """

    __slots__ = ()
    ways: ClassVar[int | None] = None

    def __new__(cls, x: Any, y: Any, mask: Any = None, *, ways: int | None = None) -> "Batch":
        return tuple.__new__(cls if ways is None else _batch_type(int(ways)), (x, y, mask))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Batch, ways=self.ways), tuple(self)


@functools.cache
def _batch_type(ways: int) -> type[Batch]:
    """In the type, `ways` is static under `jit`, and survives every library that rebuilds a named tuple."""
    require_at_least(1, ways=ways)
    return type(f"Batch{ways}Way", (Batch,), {"__slots__": (), "ways": ways})


class Episode(NamedTuple):
    """One task: learn from the support set, be judged on the queries."""

    support: Batch
    query: Batch
    classes: Any = None  # int[ways]: the data set's id of the class behind each label. It implies `Batch.ways`


class Aux(NamedTuple):
    """What a learner's loss returns beside its value."""

    metrics: Metrics  # `train` logs their means
    state: Tree = None  # shared and not differentiated; averaged over tasks
    carry: Tree = None  # belongs to one task slot and outlives the step; never averaged
    samples: Tree = None  # what the loss drew at random, which the learner's `surrogate` replays


class Model(NamedTuple):
    """A model of plain functions. If `apply` has a `key` argument, it gets one in training, else None."""

    init: Callable[..., Tree]  # (key, x) -> weights
    apply: Callable[..., Tree]  # (weights, x) -> outputs


class Forward(Protocol):
    def __call__(
        self, weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        """Return the outputs, and the statistics that batch norm and other stateful layers used.

        Without `statistics`, they are measured on the rows that `mask` keeps. Dropout is on exactly when there
        is a `key`.
        """


class Network(NamedTuple):
    """Any model, with its modes as explicit arguments. `as_network` makes one."""

    init: Callable[[Array, Tree], Tree]  # (key, x) -> weights
    apply: Forward
    has_statistics: bool = False  # whether it came with running statistics, which `statistics={}` then selects
