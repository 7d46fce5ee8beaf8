"""The one protocol for sources of tasks, and how any of a user's becomes one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core import tracing
from metajax.core.errors import InputError
from metajax.core.learner import Learner
from metajax.core.types import Metrics, Tree

Tasks = Any  # a `Source`, an object with a `sample(key)`, or an iterable of episodes
STATIC = {"static": True}
USE_AN_ITERABLE = (
    "Draw with jax.random and the key, or pass an iterable of episodes, such as a list, a generator or a DataLoader."
)
T = TypeVar("T")


class Source:
    """Where tasks come from. Override `sample`, and whatever else applies.

    Make a subclass a pytree, and its arrays are arguments of the compiled step rather than constants.

    Attributes:
        fingerprint: JSON that changes with the episodes' contents, so that a run folder notices. None if unknown.
        origin: the fingerprint of the data before it was augmented or embedded, if it was.
        count: for a list, which `evaluate` goes through once, how many episodes it has.
        stream: the iterable that gives the episodes, if they are made outside the compiled step.
        watched: the names of the metrics that `watch` adds, which are not logged.
    """

    fingerprint: Any = None
    origin: Any = None
    count: Any = None
    stream: Any = None
    watched: Any = ()

    def sample(self, key: Array, state: Tree = None) -> Tree:
        """One task, which depends on the arguments alone. Only a source that learns is passed a `state`."""
        raise NotImplementedError

    def episode(self, index: Array | int, key: Array) -> Tree:
        """Episode number `index` of an evaluation."""
        return draw(self, key, self.init_state())

    def read_ahead(self, key: Array, tasks: range) -> None:
        """A hint that training under `key` will soon draw the tasks with these numbers."""

    def finish(self, episode: Tree, key: Array) -> Tree:
        """What is done on the device to an episode of the `stream`."""
        return episode

    def init_state(self) -> Tree:
        """The first state of a source that learns."""
        return None

    def update(self, state: Tree, episodes: Tree, metrics: Metrics) -> Tree:
        """The next state, from a step's episodes and each one's metrics."""
        return state

    def watch(self, learner: Learner) -> Learner:
        """The learner, also reporting the metrics that `update` needs."""
        return learner


@dataclass(frozen=True, eq=False)
class Wrapper(Source):
    """Another source's episodes, each changed by `transform`. Everything else is that source's."""

    source: Source

    def transform(self, episode: Tree, key: Array) -> Tree:
        raise NotImplementedError

    def sample(self, key: Array, state: Tree = None) -> Tree:
        return self.transform(draw(self.source, key, state), key)

    def episode(self, index: Array | int, key: Array | None = None) -> Tree:
        if self.count or key is None:  # a listed episode is the same in every evaluation
            key = jax.random.key(index)
        return self.transform(self.source.episode(index, key), key)

    def finish(self, episode: Tree, key: Array) -> Tree:
        return self.transform(self.source.finish(episode, key), key)

    fingerprint = property(lambda self: self.source.fingerprint)
    origin = property(lambda self: self.source.origin or self.source.fingerprint)
    count = property(lambda self: self.source.count)
    stream = property(lambda self: self.source.stream)
    watched = property(lambda self: self.source.watched)

    def read_ahead(self, key: Array, tasks: range) -> None:
        self.source.read_ahead(key, tasks)

    def init_state(self) -> Tree:
        return self.source.init_state()

    def update(self, state: Tree, episodes: Tree, metrics: Metrics) -> Tree:
        return self.source.update(state, episodes, metrics)

    def watch(self, learner: Learner) -> Learner:
        return self.source.watch(learner)


def pytree(cls: type[T]) -> type[T]:
    """Registers a dataclass of metajax's own as a source whose draws need no check."""
    _TRUSTED.add(cls)
    return jax.tree_util.register_dataclass(cls)


_TRUSTED: set[type] = set()


@jax.tree_util.register_static
class Stream(Source):
    """Episodes from any iterable. Their arrays may be NumPy's, JAX's, PyTorch's or TensorFlow's."""

    def __init__(self, episodes: Iterable[Tree]) -> None:
        self.stream, self._episodes, rest = self, episodes, iter(episodes)
        self._repeats = not isinstance(episodes, Iterator)
        first = list(itertools.islice(rest, 1))
        if not first:
            raise InputError("The iterable of episodes is empty. A generator can be used only once.")
        self.first: Tree = _as_arrays(first[0])
        self._unread: Iterator[Tree] | None = itertools.chain(first, rest)

    def sample(self, key: Array, state: Tree = None) -> Tree:
        raise InputError("An iterable of episodes cannot be drawn from with a key. Stack them in metajax.data.Listed.")

    def read(self, skip: int = 0, repeat: bool = False) -> Iterator[Tree]:
        """The episodes after the first `skip`. With `repeat`, an iterable that can start again does so."""
        if isinstance(self._episodes, Sequence):
            skip %= len(self._episodes)
        expected = _shapes(self.first)
        for number, episode in itertools.islice(enumerate(self._passes(repeat)), skip, None):
            if _shapes(episode := _as_arrays(episode)) != expected:
                raise InputError(
                    f"Episodes must all have one shape, but the first has {jax.tree.map(_described, self.first)} and "
                    f"number {number + 1} has {jax.tree.map(_described, episode)}. metajax.data.padded evens out sizes."
                )
            yield episode

    def _passes(self, repeat: bool) -> Iterator[Tree]:
        unread, self._unread = self._unread, None
        yield from self._episodes if unread is None else unread
        while repeat and self._repeats:
            again = iter(self._episodes)
            if not (first := list(itertools.islice(again, 1))):
                return
            yield from itertools.chain(first, again)


@pytree
@dataclass(frozen=True, eq=False)
class _Own(Source):
    """A user's object with a `sample`. It learns if it has `init_state` and `update` too."""

    arrays: list[Any]
    rest: "_Rest" = field(metadata=STATIC)

    @property
    def own(self) -> Any:
        arrays = iter(self.arrays)
        return self.rest.tree.unflatten(next(arrays) if leaf is None else leaf for leaf in self.rest.leaves)

    @property
    def _declared(self) -> Source:
        """An attribute of any other object, such as `count`, may mean anything."""
        return self.own if isinstance(self.own, Source) else Source()

    def _call(self, name: str, *arguments: Any) -> Any:
        default = getattr(super(), name)
        return getattr(self.own, name, default)(*arguments)

    def sample(self, key: Array, state: Tree = None) -> Tree:
        return draw(self.own, key, state)

    def episode(self, index: Array | int, key: Array) -> Tree:
        return self._declared.episode(index, key) if self.count else super().episode(index, key)

    def finish(self, episode: Tree, key: Array) -> Tree:
        return self._declared.finish(episode, key)

    fingerprint = property(lambda self: getattr(self.own, "fingerprint", None))
    origin = property(lambda self: self._declared.origin)
    count = property(lambda self: self._declared.count)
    stream = property(lambda self: self._declared.stream)
    watched = property(lambda self: self._declared.watched)

    def init_state(self) -> Tree:
        return self._call("init_state")

    def update(self, state: Tree, episodes: Tree, metrics: Metrics) -> Tree:
        return self._call("update", state, episodes, metrics)

    def watch(self, learner: Learner) -> Learner:
        return self._call("watch", learner)


@dataclass(frozen=True, eq=False)
class _Rest:
    """What is not an array in a user's source. Any arrays hidden in it become constants of the program."""

    tree: Any
    leaves: list[Any]  # None where an array was


def as_source(tasks: Tasks) -> Source:
    """A source as a pytree that follows the protocol. One that would repeat a single episode is refused."""
    if type(tasks) in _TRUSTED or isinstance(tasks, Stream):
        return tasks
    if not callable(getattr(tasks, "sample", None)):
        if not isinstance(tasks, Iterable) or isinstance(tasks, str) or hasattr(tasks, "_fields"):
            raise InputError(
                "Tasks are a source such as metajax.data.episodes(...), an object with sample(key), or an iterable "
                f"of episodes, not a single {type(tasks).__name__}."
            )
        return Stream(tasks)
    leaves, tree = jax.tree.flatten(tasks)
    numeric = [
        isinstance(leaf, Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf") for leaf in leaves
    ]
    others = [None if is_array else leaf for leaf, is_array in zip(leaves, numeric, strict=True)]
    source = _Own(list(itertools.compress(leaves, numeric)), _Rest(tree, others))
    if source.stream is None:
        _require_random(source, type(tasks).__name__)
    return source


def task_keys(key: Array, index: Array) -> Array:
    """The keys with which task number `index` is drawn, and with which it is learned."""
    return jax.random.split(jax.random.fold_in(key, index))


def draw(source: Any, key: Array, state: Tree) -> Tree:
    return source.sample(key) if state is None else source.sample(key, state)


def example(source: Source, key: Array) -> Tree:
    """One episode, as the learner gets it."""
    if source.stream:
        return source.finish(jax.tree.map(jnp.asarray, source.stream.first), key)
    return draw(source, key, source.init_state())


def episode_shapes(source: Source) -> Tree:
    return jax.eval_shape(example, source, jax.random.key(0))


def stacked(episodes: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *episodes)


def _require_random(source: Source, name: str) -> None:
    """`sample` is traced once. Whatever it draws or reads in Python would be the same in every episode."""

    def sample(arguments: Tree) -> Tree:
        return draw(source, *arguments)

    arguments = jax.random.key(0), source.init_state()
    try:
        first, second = (tracing.digest(sample, arguments) for _ in range(2))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            f"{name}.sample cannot be compiled, since it needs its key's value. {USE_AN_ITERABLE}"
        ) from error
    if not tracing.reads(sample, arguments):
        raise InputError(f"{name}.sample ignores its key, so every episode would be the same. {USE_AN_ITERABLE}")
    if first != second:
        raise InputError(f"{name}.sample also draws in Python, which would happen only once. {USE_AN_ITERABLE}")


def _as_arrays(episode: Tree) -> Tree:
    def as_array(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind in "OSU":
            raise InputError(f"An episode holds only arrays of numbers, not {type(leaf).__name__} of {array.dtype}.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))  # a copy, since a loader may reuse its own

    return jax.tree.map(as_array, episode)


def _shapes(episode: Tree) -> tuple[Any, list[Any]]:
    leaves, tree = jax.tree.flatten(episode)
    return tree, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _described(leaf: np.ndarray) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}"
