"""Many outer steps in one compiled call, sampling included."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from metajax.core.errors import DivergenceError, InputError
from metajax.core.sources import Source
from metajax.core.types import Metrics, Tree
from metajax.models.ops.stored import stored
from metajax.training.devices import Devices, listed, map_tasks, plan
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
Outcome = tuple[Progress, Metrics, DivergenceError | None]


class Stepper:
    """How steps are grouped into calls changes nothing. `totals` are sums of the metrics, which each step adds to."""

    def __init__(self, trainer: Trainer) -> None:
        self.layout = trainer.layout
        self.trainer = self.layout.replicate(trainer)
        self._advance = jax.jit(_steps_of_one, out_shardings=self.layout.everywhere)
        self._read_up_to = 0  # the step whose examples are the first that have not been asked for

    def start(self, key: Array, params: Tree = None) -> tuple[Progress, Metrics]:
        """The progress at step 0, from `params` if they are given, and totals of zero."""
        key, params = self.layout.replicate((key, params))
        progress = jax.jit(Trainer.init, out_shardings=self.layout.everywhere)(self.trainer, key, params)
        # With the very arguments of a step, which then reuses this trace.
        names = _metrics_of_step.eval_shape(self.trainer, progress)
        if taken := RESERVED & names.keys():
            raise InputError(f"The log has a column {taken.pop()!r} of its own. Give that metric another name.")
        return progress, dict.fromkeys(names, np.float32(0))  # type: ignore[arg-type]

    def advance(self, progress: Progress, totals: Metrics, until: int) -> Outcome:
        """Step up to `until`, or stop before the first step that is not finite."""
        return self.advance_all([(progress, totals)], int(progress.step), [until])[0]

    def advance_all(
        self, runs: Sequence[tuple[Progress, Metrics]], first: int, ends: Sequence[int], block: Tree = None
    ) -> list[Outcome]:
        """`advance` for each run. `block` has the episodes from step `first` on, if an iterable gives them."""
        runs, block = self.layout.replicate((runs, block))
        self._read_ahead([progress.key for progress, _ in runs], first, max(ends))
        # Frozen weights go in apart, so that they are not copied out again.
        starts = [(p._replace(frozen=None), p.frozen, totals, end) for (p, totals), end in zip(runs, ends, strict=True)]
        return [
            (moving._replace(frozen=progress.frozen), totals, _failure(moving, finite))
            for (progress, _), (moving, totals, finite) in zip(
                runs, self._advance(self.trainer, starts, first, block), strict=True
            )
        ]

    def _read_ahead(self, keys: Sequence[Array], step: int, until: int) -> None:
        """Have the examples of these steps, and of as many after them, read from disk in the background."""
        tasks = self.trainer.layout.tasks
        first, self._read_up_to = max(self._read_up_to, step), max(self._read_up_to, 2 * until - step)
        for key in keys if jax.process_count() == 1 else ():
            self.trainer.source.read_ahead(key, range(first * tasks, self._read_up_to * tasks))


class JointStepper(Stepper):
    """Maps one compiled step over several runs. `trainer_at(rate, source, devices)` is that of a run."""

    def __init__(
        self,
        trainer: Trainer,
        trainer_at: Callable[[Array, Source, Devices], Trainer],
        rates: Sequence[float],
        devices: Devices,
    ) -> None:
        super().__init__(trainer)
        available = listed(devices)
        # Devices that have whole runs to themselves need not wait for each other at every step.
        whole = len(rates) % len(available) == 0 and jax.process_count() == 1
        for_runs, for_tasks = (available, available[:1]) if whole else (available[:1], devices)
        if whole:
            self.layout = plan(len(rates), None, available)
            self.trainer = self.layout.replicate(trainer)

        def of_one(shared: Tree, run: Tree) -> Tree:
            (source, first, block), (rate, start) = shared, run
            try:
                return _steps(trainer_at(rate, source, for_tasks), start, first, block)
            except jax.errors.ConcretizationTypeError as error:
                raise InputError(
                    "The runs of a sweep share one compiled step, so the rate must serve only in arithmetic. Here its "
                    "value decides what is computed: train those runs one by one."
                ) from error

        def of_all(trainer: Trainer, starts: Tree, first: int, block: Tree) -> Tree:
            stacked = jnp.array(rates), jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
            layout = plan(len(rates), starts[0], for_runs)
            ends = map_tasks(of_one, (trainer.source, first, block), stacked, layout)
            return [jax.tree.map(itemgetter(i), ends) for i in range(len(rates))]

        self._advance = jax.jit(of_all, out_shardings=self.layout.everywhere)


def _failure(progress: Progress, finite: Array) -> DivergenceError | None:
    causes = [cause for ok, cause in zip(jax.device_get(finite), CAUSES, strict=True) if not ok]
    return DivergenceError(f"Training stopped at step {int(progress.step) + 1}. {causes[0]}") if causes else None


@jax.jit
def _metrics_of_step(trainer: Trainer, progress: Progress) -> Metrics:
    _, gradient = trainer.objective(progress, trainer.stand_ins())
    return trainer.logged(gradient(progress.learned)[1])


def _steps_of_one(trainer: Trainer, starts: Tree, first: int, block: Tree) -> Tree:
    return [_steps(trainer, starts[0], first, block)]


def _steps(trainer: Trainer, run: tuple[Progress, Tree, Metrics, int], first: int, block: Tree) -> Tree:
    start, frozen, totals, until = run

    def step(loop: Tree) -> Tree:
        old, totals, _ = loop
        episodes = jax.tree.map(lambda a: a[old.step - first], block)
        new, info = trainer.step(old._replace(frozen=frozen), episodes)
        outcome = jnp.stack([_finite(info.metrics["loss"]), _finite(info.grads), _finite((new.learned, new.state))])
        outcome = stored(outcome)  # or each array's update repeats every check, and compiling takes quadratic time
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
