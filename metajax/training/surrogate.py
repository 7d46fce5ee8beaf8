"""What a trust-region optimizer asks of a step's samples, as means over its tasks."""

from collections.abc import Callable
from functools import partial

import jax
import optax
from jax import Array

from metajax.core.adapters import fill
from metajax.core.batches import leading_size
from metajax.core.errors import InputError
from metajax.core.learner import Surrogate
from metajax.core.types import Tree
from metajax.training.devices import Devices, plan, reduce_tasks, vmap_tasks
from metajax.training.meta_grad import share_of_mean

Functions = dict[str, Callable[[Tree], Tree]]
# With these, an optimizer's program can be traced apart from any learner's.
STAND_INS: Functions = {"surrogate_fn": lambda learned: (optax.tree.norm(learned),) * 2, "curvature_fn": lambda v: v}


def surrogate_functions(
    surrogate: Surrogate | None, learned: Tree, frozen: Tree, samples: Tree, devices: Devices, micro_batch: int | None
) -> Functions:
    """The optimizer's extra arguments, for a step at the parameters `learned`.

    `surrogate_fn(other parameters)` is the loss and the divergence there. `curvature_fn(v)` is the
    divergence's Hessian times `v`.
    """
    if surrogate is None:
        return {}
    if not jax.tree.leaves(samples):
        raise InputError("The loss of a learner with a surrogate must return what it drew, as Aux(samples=...).")

    count = leading_size(samples, "Every array of the samples needs the same leading task axis.")
    layout = plan(count, (learned, frozen, jax.tree.map(lambda a: a[0], samples)), devices, micro_batch)

    def mean(function: Callable[..., Tree], *shared: Tree) -> Tree:
        def share(shared: Tree, samples: Tree, indices: Array) -> tuple[Tree, None]:
            each = vmap_tasks(partial(function, *shared), samples)
            return jax.tree.map(lambda a: share_of_mean(a, indices, count), each), None

        return reduce_tasks(share, shared, samples, layout)[0]

    def measured(learned: Tree, frozen: Tree, samples: Tree) -> tuple[Array, Array]:
        loss, outputs = surrogate.replay(fill(learned, frozen), samples)
        return loss, surrogate.divergence(outputs, samples)

    def curvature(learned: Tree, frozen: Tree, v: Tree, samples: Tree) -> Tree:
        # The divergence has no slope here, so its Hessian is JᵀMJ, which needs no second derivative of the outputs.
        outputs, forward = jax.linearize(lambda learned: surrogate.replay(fill(learned, frozen), samples)[1], learned)
        _, bent = jax.jvp(jax.grad(lambda outputs: surrogate.divergence(outputs, samples)), [outputs], [forward(v)])
        return jax.linear_transpose(forward, learned)(bent)[0]

    return {
        "surrogate_fn": lambda other: mean(measured, other, frozen),
        "curvature_fn": partial(mean, curvature, learned, frozen),
    }
