"""What a run's learner and optimizer compute, so that its folder notices others on resuming."""

import math

import jax
import msgspec
import numpy as np
import optax

from metajax.core import tracing
from metajax.core.learner import given
from metajax.core.rules import optimizer_update
from metajax.core.sources import episode_shapes
from metajax.core.types import Tree
from metajax.training.surrogate import STAND_INS
from metajax.training.trainer import Progress, Trainer


class Program(msgspec.Struct, frozen=True):
    """Digests of traced programs. Those from other versions or another backend cannot be compared."""

    traced_with: str
    learner: str
    optimizer: str
    start: float | None  # the size of the first parameters, if the learner drew them

    def differences(self, stored: "Program") -> list[str]:
        found = []
        if self.traced_with == stored.traced_with:
            found += ["the learner computes something else"] * (self.learner != stored.learner)
            found += ["the optimizer or its schedule is another"] * (self.optimizer != stored.optimizer)
            both = self.start is not None and stored.start is not None
            if both and not math.isclose(self.start or 0, stored.start or 0, rel_tol=1e-4):
                found.append("the learner starts from other weights")
        return found

    def continuing(self, stored: "Program | None") -> "Program":
        return msgspec.structs.replace(self, start=stored.start) if stored and self.start is None else self


def program_of(trainer: Trainer, first: Progress, versions: dict[str, str], drawn: bool) -> Program:
    """`first` is the progress at step 0, whose parameters the learner has `drawn`, or the user has given."""
    carry = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), first.carry)

    def loss(params: Tree, episode: Tree, key: jax.Array, extras: Tree) -> Tree:
        return trainer.learner.loss(params, episode, key, **extras)

    def update(learned: Tree, opt_state: Tree, value: jax.Array) -> Tree:
        more = STAND_INS if trainer.learner.surrogate else {}
        return optimizer_update(trainer.optimizer, learned, opt_state, learned, value, optax.tree.norm, **more)

    task = episode_shapes(trainer.source), first.key, given(state=first.state, carry=carry)
    leaves = (np.abs(np.asarray(leaf, float)).sum() for leaf in jax.tree.leaves(jax.device_get(first.params)))
    return Program(
        " ".join([*versions.values(), jax.default_backend()]),
        tracing.digest(loss, first.params, *task),
        tracing.digest(update, first.learned, first.opt_state, np.float32(0)),
        float(sum(leaves)) if drawn else None,
    )
