"""Many outer steps in one compiled call, sampling included."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from metajax.core.errors import DivergenceError, InputError
from metajax.core.types import Metrics, Tree
from metajax.training.trainer import Progress, Trainer

RESERVED = {"step", "seconds"}  # the log's own columns
# By the first thing that is not finite, in this order.
CAUSES = (
    "The episodes contain NaN or infinity. Check the data.",
    "The loss is not finite. Most likely the inner loop diverges: lower its rate, or the outer rate. A label "
    "beyond the model's outputs does this too.",
    "The loss is finite but its gradient is not. Most likely a square root or a norm is differentiated at "
    "zero: add a small constant under the root (in optax, eps_root). Otherwise lower the inner rate.",
    "The updated parameters are not finite. Lower the outer rate, or clip the gradient.",
)


class Stepper:
    """How steps are grouped into calls changes nothing. `totals` are sums of the metrics, which each step adds to."""

    def __init__(self, trainer: Trainer) -> None:
        self.layout = trainer.layout
        self._trainer = self.layout.replicate(trainer)
        self._advance = jax.jit(_steps, out_shardings=self.layout.everywhere)
        self._read_up_to = 0  # the step whose examples are the first that have not been asked for

    def start(self, key: Array, params: Tree = None) -> tuple[Progress, Metrics]:
        """The progress at step 0, from `params` if they are given, and totals of zero."""
        key, params = self.layout.replicate((key, params))
        progress = jax.jit(Trainer.init, out_shardings=self.layout.everywhere)(self._trainer, key, params)
        # With the very arguments of a step, which then reuses this trace.
        names = _metrics_of_step.eval_shape(self._trainer, progress)
        if taken := RESERVED & names.keys():
            raise InputError(f"The log has a column {taken.pop()!r} of its own. Give that metric another name.")
        return progress, dict.fromkeys(names, np.float32(0))  # type: ignore[arg-type]

    def advance(
        self, progress: Progress, totals: Metrics, until: int, block: Tree = None
    ) -> tuple[Progress, Metrics, DivergenceError | None]:
        """Step up to `until`, or stop before the first step that is not finite.

        `block` has the episodes of these steps, if an iterable gives them.
        """
        progress, totals, block = self.layout.replicate((progress, totals, block))
        self._read_ahead(progress, until)
        # Frozen weights go in apart, so that they are not copied out again.
        moving, frozen = progress._replace(frozen=None), progress.frozen
        moving, totals, finite = self._advance(self._trainer, moving, frozen, totals, until, block)
        failure = None
        for ok, cause in zip(jax.device_get(finite), CAUSES, strict=True):
            if not (ok or failure):
                failure = DivergenceError(f"Training stopped at step {int(moving.step) + 1}. {cause}")
        return moving._replace(frozen=frozen), totals, failure

    def _read_ahead(self, progress: Progress, until: int) -> None:
        """Have the examples of these steps, and of as many after them, read from disk in the background."""
        step, tasks = int(progress.step), self.layout.tasks
        first, self._read_up_to = max(self._read_up_to, step), max(self._read_up_to, 2 * until - step)
        if jax.process_count() == 1:
            self._trainer.source.read_ahead(progress.key, range(first * tasks, self._read_up_to * tasks))


@jax.jit
def _metrics_of_step(trainer: Trainer, progress: Progress) -> Metrics:
    _, gradient = trainer.objective(progress, trainer.stand_ins())
    return trainer.logged(gradient(progress.learned)[1])


def _steps(trainer: Trainer, start: Progress, frozen: Tree, totals: Metrics, until: int, block: Tree) -> Tree:
    def step(loop: Tree) -> Tree:
        old, totals, _ = loop
        episodes = jax.tree.map(lambda a: a[old.step - start.step], block)
        new, info = trainer.step(old._replace(frozen=frozen), episodes)
        outcome = jnp.stack([_finite(info.metrics["loss"]), _finite(info.grads), _finite((new.learned, new.state))])
        # Padding may hold anything, so the data is only blamed when something else has gone wrong.
        finite = jnp.append(outcome.all() | _finite(info.episodes), outcome)
        stepped = new._replace(frozen=None), optax.tree.add(totals, info.metrics)
        return *optax.tree.where(outcome.all(), stepped, (old, totals)), finite

    return lax.while_loop(
        lambda loop: (loop[0].step < until) & loop[2].all(), step, (start, totals, jnp.ones(len(CAUSES), bool))
    )


def _finite(tree: Tree) -> Array:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.array([jnp.isfinite(leaf).all() for leaf in floats], bool).all()
