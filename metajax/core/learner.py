"""A meta-learning method, as pure functions written for one task."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jax import Array

from metajax.core.errors import InputError
from metajax.core.metrics import Metric, OfBatch
from metajax.core.types import Aux, Metrics, Tree

_ABSENT: Any = None


class Surrogate(NamedTuple):
    """A learner's loss at other parameters, on the `Aux.samples` that it has drawn. A trust region needs it."""

    replay: Callable[[Tree, Tree], tuple[Array, Tree]]  # (params, samples) -> (loss, outputs)
    divergence: Callable[[Tree, Tree], Array]  # (outputs, samples) -> how far from the outputs that drew them


@dataclasses.dataclass(frozen=True)
class Learner:
    """A meta-learning method, as pure functions written for one task. Give it only those that it has.

    Training needs `init` and `loss`, and `jax.grad(learner.loss, has_aux=True)` is the meta-gradient. Scoring
    needs `adapt` and `predict`, or else `test`. Only a learner with an `init_state` is ever passed `state=`, and
    only one with an `init_carry` is passed `carry=`.

    Attributes:
        init: `(key, episode) -> params`.
        adapt: `(params, support, key) -> adapted`, as in testing.
        predict: `(adapted, x) -> outputs`.
        loss: `(params, episode, key) -> (value, Aux)`, as in training.
        init_state: `(params, episode) -> state`, which all tasks share.
        init_carry: `(params, episode, key) -> carry`, which belongs to one task slot.
        frozen: `(params, episode) ->` True at the leaves that are not trained.
        test: `(params, episode, key) -> metrics`, in place of `adapt` and `predict`.
        score: the `Metric` that it is judged by, or a plain `(outputs, query) -> metrics`.
        exact: whether the meta-gradient is the derivative of `loss`, which `audit` then checks.
        surrogate: for a loss that draws samples, what lets `trpo` train it.
    """

    init: Callable[..., Tree] = _ABSENT
    adapt: Callable[..., Tree] = _ABSENT
    predict: Callable[..., Tree] = _ABSENT
    loss: Callable[..., tuple[Array, Aux]] = _ABSENT
    init_state: Callable[..., Tree] | None = None
    init_carry: Callable[..., Tree] | None = None
    frozen: Callable[..., Tree] | None = None
    test: Callable[..., Metrics] | None = None
    score: Metric = Metric()  # noqa: RUF009 (immutable)
    exact: bool = True
    surrogate: Surrogate | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.score, Metric):
            object.__setattr__(self, "score", OfBatch(measure=self.score) if self.score else Metric())

    @property
    def transductive(self) -> bool:
        return self.score.transductive

    def _replace(self, *, transductive: bool | None = None, **changes: Any) -> Self:
        """A copy with other fields. A new `score` does not stop the queries from informing each other."""
        new = dataclasses.replace(self, **changes)
        if transductive is None:
            transductive = self.transductive or new.transductive
        return dataclasses.replace(new, score=dataclasses.replace(new.score, transductive=transductive))

    def require(self, purpose: str, *functions: str) -> None:
        """Refuse a learner that lacks any of the named functions."""
        if missing := [name for name in functions if getattr(self, name) is None]:
            raise InputError(f"{purpose} needs a learner with {' and '.join(missing)}, which this one lacks.")


def as_learner(learner: Any) -> Learner:
    """Any object that has some of a learner's functions, such as a generator of examples."""
    if isinstance(learner, Learner):
        return learner
    names = [field.name for field in dataclasses.fields(Learner)]
    made = Learner(**{name: getattr(learner, name) for name in names if hasattr(learner, name)})
    return made._replace(transductive=getattr(learner, "transductive", None))


def given(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None: a learner need not accept what it does not use."""
    return {name: value for name, value in arguments.items() if value is not None}
