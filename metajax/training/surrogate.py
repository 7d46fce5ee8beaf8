"""What a trust-region optimizer asks of a step's samples, as means over its tasks."""

from collections.abc import Callable

import jax
import optax
from jax import Array

from metajax.core.adapters import fill
from metajax.core.errors import InputError
from metajax.core.learner import Surrogate
from metajax.core.types import Tree
from metajax.training.devices import Devices, plan, reduce_tasks, vmap_tasks
from metajax.training.meta_grad import _share_of_mean

Functions = dict[str, Callable[[Tree], Tree]]
# With these, an optimizer's program can be traced apart from any learner's.
STAND_INS: Functions = {"surrogate_fn": lambda learned: (optax.tree.norm(learned),) * 2, "curvature_fn": lambda v: v}


def surrogate_functions(
    surrogate: Surrogate | None, learned: Tree, frozen: Tree, samples: Tree, devices: Devices, micro_batch: int | None
) -> Functions:
    """`surrogate_fn(learned) -> (loss, divergence)`, and `curvature_fn(v)`: the divergence's Hessian times `v`."""
    if surrogate is None:
        return {}
    if not jax.tree.leaves(samples):
        raise InputError("The loss of a learner with a surrogate must return what it drew, as Aux(samples=...).")
    count = len(jax.tree.leaves(samples)[0])
    layout = plan(count, (learned, frozen, jax.tree.map(lambda a: a[0], samples)), devices, micro_batch)

    def replayed(learned: Tree, frozen: Tree, samples: Tree, indices: Array) -> tuple[Array, Tree]:
        losses, outputs = vmap_tasks(lambda own: surrogate.replay(fill(learned, frozen), own), samples)
        return _share_of_mean(losses, indices, count), outputs

    def divergence(outputs: Tree, samples: Tree, indices: Array) -> Array:
        return _share_of_mean(vmap_tasks(surrogate.divergence, outputs, samples), indices, count)

    def measured(shared: Tree, samples: Tree, indices: Array) -> tuple[Tree, None]:
        loss, outputs = replayed(*shared, samples, indices)
        return (loss, divergence(outputs, samples, indices)), None

    def curvature(shared: Tree, samples: Tree, indices: Array) -> tuple[Tree, None]:
        # The divergence has no slope here, so its Hessian is JᵀMJ, which needs no second derivative of the outputs.
        learned, frozen, v = shared
        outputs, forward = jax.linearize(lambda learned: replayed(learned, frozen, samples, indices)[1], learned)
        _, bent = jax.jvp(jax.grad(lambda outputs: divergence(outputs, samples, indices)), [outputs], [forward(v)])
        return jax.linear_transpose(forward, learned)(bent)[0], None

    return {
        "surrogate_fn": lambda moved: reduce_tasks(measured, (moved, frozen), samples, layout)[0],
        "curvature_fn": lambda v: reduce_tasks(curvature, (learned, frozen, v), samples, layout)[0],
    }
