"""Meta-training as two pure functions, `init` and `step`. `train` is a loop over them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import adapters
from metajax.core.errors import require_at_least
from metajax.core.gradients import only_derivative
from metajax.core.inner_loop import strongly_typed
from metajax.core.learner import Learner, as_learner
from metajax.core.rules import optimizer_update
from metajax.core.sources import STATIC, Source, Tasks, as_source, draw, example, task_keys
from metajax.core.types import Aux, Metrics, Tree
from metajax.training.devices import Devices, Layout, map_tasks, plan
from metajax.training.meta_grad import meta_grad
from metajax.training.surrogate import Functions, surrogate_functions


class Progress(NamedTuple):
    """All that the next step depends on."""

    step: Array
    key: Array
    learned: Tree  # the parameters, with an empty array in place of each frozen one
    frozen: Tree  # the frozen ones, with None in place of the others
    opt_state: Tree
    state: Tree
    carry: Tree
    sampler: Tree  # the state of a source that learns

    @property
    def params(self) -> Tree:
        return adapters.fill(self.learned, self.frozen)


class Info(NamedTuple):
    """What a step shows, and the next does not need."""

    metrics: Metrics  # means over the tasks, with the `loss`
    grads: Tree
    episodes: Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Trainer:
    """What `trainer` returns. It is a pytree: pass it to a compiled function, and its data is no constant there."""

    source: Source
    learner: Learner = field(metadata=STATIC)
    optimizer: optax.GradientTransformationExtraArgs = field(metadata=STATIC)
    layout: Layout = field(metadata=STATIC)
    gradient: Callable[..., tuple[Tree, Aux]] = field(metadata=STATIC)
    surrogate: Callable[[Tree, Tree, Tree], Functions] = field(metadata=STATIC)

    def init(self, key: Array, params: Tree = None) -> Progress:
        """The progress at step 0, from `params` if they are given."""
        learner, sampler = self.learner, self.source.init_state()
        init_key, step_key, _ = jax.random.split(key, 3)  # the last is validation's
        sample_key, init_key, carry_key = jax.random.split(init_key, 3)
        episode = example(self.source, sample_key)
        if params is None:
            learner.require("Training without params=", "init")
            params = learner.init(init_key, episode)
        params = jax.tree.map(strongly_typed, params)
        state = learner.init_state and learner.init_state(params, episode)
        carry = None
        if learner.init_carry:
            keys = jax.random.split(carry_key, self.layout.tasks)
            episodes = self._episodes(sample_key, sampler, 0, self.stand_ins())
            carry = jax.vmap(learner.init_carry, (None, 0, 0))(params, episodes, keys)
        flags = learner.frozen(params, episode) if learner.frozen else jax.tree.map(lambda _: False, params)
        # An empty array keeps the tree's shape, for which an optimizer's masks and labels were written.
        learned = jax.tree.map(lambda flag, p: jnp.zeros(0, p.dtype) if flag else p, flags, params)
        rest = jax.tree.map(strongly_typed, (self.optimizer.init(learned), state, carry, sampler))
        return Progress(jnp.int32(0), step_key, learned, adapters.keep(flags, params), *rest)

    def step(self, progress: Progress, episodes: Tree = None) -> tuple[Progress, Info]:
        """One update. Step `n` draws tasks `n * tasks_per_step` onwards, unless it is given stacked `episodes`."""
        episodes, gradient = self.objective(progress, episodes)
        grads, aux = gradient(progress.learned)
        metrics = self.logged(aux)

        def loss_at(learned: Tree) -> Array:
            grads, aux = gradient(lax.stop_gradient(learned))
            return aux.metrics["loss"].mean() + only_derivative(grads, learned)

        loss = aux.metrics["loss"].mean()
        replays = self.surrogate(progress.learned, progress.frozen, aux.samples)
        updates, opt_state = optimizer_update(
            self.optimizer, grads, progress.opt_state, progress.learned, loss, loss_at, **replays
        )
        new = progress._replace(
            step=progress.step + 1,
            learned=optax.apply_updates(progress.learned, updates),
            opt_state=opt_state,
            state=None if progress.state is None else aux.state,
            carry=aux.carry,
            sampler=self.source.update(progress.sampler, episodes, aux.metrics),
        )
        return new, Info(metrics, grads, episodes)

    def objective(self, progress: Progress, episodes: Tree = None) -> tuple[Tree, Callable[[Tree], tuple[Tree, Aux]]]:
        """The next step's episodes, and their meta-gradient as a function of the learned parameters."""
        episodes = self._episodes(progress.key, progress.sampler, progress.step, episodes)
        others = task_keys(progress.key, progress.step)[1], progress.state, progress.carry, progress.frozen
        return episodes, lambda learned: self.gradient(learned, episodes, *others)

    def logged(self, aux: Aux) -> Metrics:
        kept = {name: values for name, values in aux.metrics.items() if name not in self.source.watched}
        return {name: values.mean(dtype=jnp.float32) for name, values in kept.items()}

    def stand_ins(self) -> Tree:
        """For an iterable: its first episode in every slot of a step."""
        stream = self.source.stream
        return stream and jax.tree.map(lambda a: jnp.broadcast_to(a, (self.layout.tasks, *a.shape)), stream.first)

    def _episodes(self, key: Array, sampler: Tree, step: Array | int, given: Tree) -> Tree:
        def one(shared: Tree, task: Tree) -> Tree:
            (source, key, sampler), (index, episode) = shared, task
            sample_key = task_keys(key, index)[0]
            return draw(source, sample_key, sampler) if episode is None else source.finish(episode, sample_key)

        indices = step * self.layout.tasks + jnp.arange(self.layout.tasks)
        return map_tasks(one, (self.source, key, sampler), (indices, given), self.layout)


def trainer(
    learner: Learner,
    tasks: Tasks,
    optimizer: optax.GradientTransformation,
    tasks_per_step: int = 32,
    *,
    devices: Devices = None,
    micro_batch: int | None = None,
) -> Trainer:
    """The pure `init(key)` and `step(progress)` of `train`, for a loop of your own. The arguments are `train`'s."""
    require_at_least(1, tasks_per_step=tasks_per_step)
    learner, source = as_learner(learner), as_source(tasks)
    return Trainer(
        source,
        learner,
        optax.with_extra_args_support(optimizer),
        plan(tasks_per_step, None, devices).all_at_once(),
        meta_grad(source.watch(learner), devices=devices, micro_batch=micro_batch, per_task=True),
        partial(surrogate_functions, learner.surrogate, devices=devices, micro_batch=micro_batch),
    )
