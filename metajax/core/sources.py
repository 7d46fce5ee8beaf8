"""What training, evaluation and augmentation need from any source of tasks."""

from typing import Any

import jax
from jax import Array

from metajax.core.types import Tasks, Tree


@jax.tree_util.register_static
class _Constant:
    """A source that is not a pytree. Whatever arrays it holds become constants of the program."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)


def as_pytree(tasks: Tasks) -> Any:
    arrays_only = all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(tasks))
    return tasks if arrays_only else _Constant(tasks)


def task_keys(key: Array, index: Array) -> Array:
    """The keys with which task number `index` is drawn, and with which it is learned."""
    return jax.random.split(jax.random.fold_in(key, index))


def first_state(source: Any) -> Tree:
    return source.init_state() if hasattr(source, "init_state") else None


def draw(source: Any, key: Array, state: Tree) -> Tree:
    return source.sample(key) if state is None else source.sample(key, state)


def episode_shapes(source: Any) -> Tree:
    return jax.eval_shape(lambda source: draw(source, jax.random.key(0), first_state(source)), source)
