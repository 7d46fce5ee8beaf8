"""The vocabulary that everything else shares."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

Tree = Any  # a pytree of arrays
Metrics = dict[str, Array]


class Batch(NamedTuple):
    """Examples along the leading axis."""

    x: Any  # [n, ...]
    y: Any  # int[n] classes, float[n, ways] soft labels, or float[n, ...] targets
    mask: Any = None  # bool[n]; False marks padding, which changes no result


class Episode(NamedTuple):
    """One task: learn from the support set, be judged on the queries."""

    support: Batch
    query: Batch
    classes: Any = None  # int[ways]: the data set's id of the class behind each label


class Aux(NamedTuple):
    """What a learner's loss returns beside its value."""

    metrics: Metrics  # `train` logs their means, but for whole numbers, which are for a source that learns
    state: Tree = None  # shared and not differentiated; averaged over tasks
    carry: Tree = None  # belongs to one task slot and outlives the step; never averaged


class Learner(NamedTuple):
    """A meta-learning method, as pure functions written for one task.

    `jax.grad(learner.loss, has_aux=True)` is the method's meta-gradient. `loss` behaves as in training;
    `adapt` and `predict` as in testing. Only a learner with an `init_state` is ever passed `state=`
    (in `loss` and `adapt`), and only one with an `init_carry` is passed `carry=` (in `loss`).
    """

    init: Callable[..., Tree]  # (key, episode) -> params
    adapt: Callable[..., Tree]  # (params, support, key) -> adapted
    predict: Callable[..., Array]  # (adapted, x) -> outputs
    loss: Callable[..., tuple[Array, Aux]]  # (params, episode, key) -> (mean over the queries, aux)
    init_state: Callable[..., Tree] | None = None  # (params, episode) -> state
    init_carry: Callable[..., Tree] | None = None  # (params, episode, key) -> one slot's carry
    frozen: Callable[..., Tree] | None = None  # (params, episode) -> True at leaves the trainer must not move
    score: Callable[[Array, Batch], Metrics] | None = None  # (outputs, query); None is `losses.score`
    test: Callable[..., Metrics] | None = None  # (params, episode, key): `evaluate` without `adapt`, `predict`
    embed: Callable[..., Array | None] | None = None  # (params, x, state); None if it depends on the episode
    shortcut: "Shortcut | None" = None
    adapts_with_state: bool = False  # whether evaluation needs the trained state
    exact: bool = True  # whether the meta-gradient is the derivative of `loss`, which `audit` then checks
    transductive: bool = False  # whether queries inform each other; `predict` then takes their `mask=`

    def with_shortcut(self, learner: "Learner", params: Callable[[Tree], Tree]) -> "Learner":
        """Declare that `learner`, on what `embed` gives and with `params(own params)`, scores as this one does."""
        return self._replace(shortcut=Shortcut(learner, params, _tested_functions(self)))

    def changed(self, change: Callable[["Learner"], "Learner"]) -> "Learner":
        """`change(self)`, keeping the shortcut, for a change that treats examples and embeddings alike."""
        if not (self.shortcut and self.shortcut.holds_for(self)):
            return change(self)
        return change(self).with_shortcut(change(self.shortcut.learner), self.shortcut.params)


class Shortcut(NamedTuple):
    """A learner over embeddings, with which `evaluate` need embed each example only once."""

    learner: Learner
    params: Callable[[Tree], Tree]
    stands_for: tuple[Any, ...]

    def holds_for(self, learner: Learner) -> bool:
        """It lapses once a function that it stands for has been replaced."""
        return self.stands_for == _tested_functions(learner)


def _tested_functions(learner: Learner) -> tuple[Any, ...]:
    return learner.embed, learner.adapt, learner.predict, learner.score, learner.test


class Model(NamedTuple):
    """A model of plain functions. If `apply` has a `key` argument, it gets one in training, else None."""

    init: Callable[..., Tree]  # (key, x) -> weights
    apply: Callable[..., Array]  # (weights, x) -> outputs


class Forward(Protocol):
    def __call__(
        self, weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Array | None = None
    ) -> tuple[Array, Tree]:
        """Return the outputs, and the statistics that batch norm used.

        Without `statistics`, they are measured on the examples that `mask` keeps. Dropout is on exactly
        when there is a `key`.
        """


class Network(NamedTuple):
    """Any model, with its modes as explicit arguments. `as_network` makes one."""

    init: Callable[[Array, Tree], Tree]  # (key, x) -> weights
    apply: Forward


class Tasks(Protocol):
    """A source of episodes. Make it a pytree, and its arrays are not baked into compiled programs.

    A source that learns also has `init_state()` and `update(state, episodes, metrics)`, which sees a
    step's episodes with each one's metrics. Its `sample` then takes the state after the key. If it
    needs more metrics, its `watch(learner)` returns a learner that reports them.
    """

    def sample(self, key: Array) -> Episode: ...
