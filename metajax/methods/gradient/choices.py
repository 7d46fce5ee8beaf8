"""The three choices of a gradient method, as settings. Defaults for characters were chosen on validation classes."""

from collections.abc import Callable
from typing import Any, Literal

import optax

from metajax.core import adapters, gradients, rules
from metajax.core.errors import InputError
from metajax.core.fields import Amount, Whole
from metajax.core.learner import Learner
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.optimizers.lstm_rules import gated_lstm
from metajax.methods.recipe import Normalised, Task, by_kind, table

Inner = Literal["sgd", "momentum", "adam", "rmsprop", "stable-sgd", "learned-rates", "layer-rates", "lstm"]

DEFAULTS = table(
    ("model", "width", "inner_rate", "inner_steps", "test_steps", "outer_rate", "steps", "tasks_per_step", "queries"),
    regression=("mlp", 40, 0.01, 1, 1, 3e-3, 20_000, 24, 10),
    characters=("conv4-strided", 64, 0.4, 1, 3, 3e-3, 5_000, 8, 4),
    photos=("conv4", 32, 0.05, 5, 10, 2e-3, 10_000, 4, 10),
    features=("mlp", 128, 0.1, 3, 5, 2e-3, 3_000, 16, 4),
)  # fmt: skip
DEFAULTS = by_kind(DEFAULTS, {"zero_head": True}, regression={"zero_head": False})


class GradientMethod(Normalised, frozen=True):
    """What adapts, how it steps, and how that is differentiated."""

    adapt: str = "all"  # all, head, body, paths with commas between them, low-rank:RANK or scale-and-shift
    inner: Inner = "sgd"
    gradient: str = "unrolled"  # or checkpointed, nested, truncated:STEPS, first-order, implicit or reptile
    inner_rate: Amount = 0.1
    inner_steps: Whole = 1
    test_steps: Whole | None = None
    proximal: Amount = 0.0
    solver_steps: Whole = 5
    damping: Amount = 0.0

    def choices(self) -> dict[str, Any]:
        """As `gradient_based` takes them."""
        return {
            "adapt": adapter_named(self.adapt),
            "inner": self.rule(),
            "gradient": self._gradient(),
            "steps": self.inner_steps,
            "test_steps": self.test_steps,
            "norm": self.norm,
        }

    def rule(self) -> rules.Rule | optax.GradientTransformation:
        makers: dict[str, Any] = {
            "sgd": optax.sgd,
            "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
            "adam": optax.adam,
            "rmsprop": optax.rmsprop,
            "stable-sgd": rules.stable_sgd,
            "learned-rates": rules.learned_rates,
            "layer-rates": lambda rate: rules.layer_rates(rate, max(1, self.inner_steps)),
            "lstm": lambda rate: gated_lstm(rate=rate),
        }
        return makers[self.inner](self.inner_rate)

    def _gradient(self) -> gradients.Gradient:
        if self.gradient == "implicit":
            return gradients.implicit(self.proximal, self.solver_steps, self.damping)
        named = {
            "unrolled": gradients.unrolled(),
            "checkpointed": gradients.unrolled(checkpoint=True),
            "nested": gradients.unrolled(checkpoint="nested"),
            "first-order": gradients.first_order(),
            "reptile": gradients.reptile(),
        }
        if (steps := _number_after("truncated:", self.gradient)) is not None:
            named[self.gradient] = gradients.truncated(steps)
        if self.gradient not in named:
            raise InputError(
                f"gradient must be {', '.join(named)}, implicit or truncated:STEPS, not {self.gradient!r}."
            )
        return named[self.gradient]._replace(proximal=self.proximal)


class WholeModel(GradientMethod, frozen=True):
    """A gradient method over the run's network, with an output for each way."""

    defaults = DEFAULTS

    learn: str = "all"  # all, head, body, or paths with commas between them
    zero_head: bool = False

    def learner(self, task: Task) -> Learner:
        return self.made_by(gradient_based, task)

    def made_by(self, method: Callable[..., Learner], task: Task) -> Learner:
        model = task.network(task.outputs, zero_head=self.zero_head)
        return method(model, task.loss, learn=_selection(self.learn), **self.choices())


def adapter_named(text: str) -> adapters.Adapter | adapters.Selection:
    if (rank := _number_after("low-rank:", text)) is not None:
        return adapters.low_rank(rank)
    return adapters.scale_and_shift() if text == "scale-and-shift" else _selection(text)


def _selection(text: str) -> adapters.Selection:
    return [part.strip() for part in text.split(",")] if "," in text else text


def _number_after(prefix: str, text: str) -> int | None:
    number = text.removeprefix(prefix)
    return int(number) if text.startswith(prefix) and number.isdecimal() else None
