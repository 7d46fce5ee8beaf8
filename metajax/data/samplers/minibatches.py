"""Mini-batches of one data set, as the tasks of a bilevel problem."""

import hashlib
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.batches import leading_size
from metajax.core.errors import require_at_least
from metajax.core.sources import STATIC, Source, pytree
from metajax.core.types import Tree

ROWS = "Every array of the examples needs one row for each."


@pytree
@dataclass(frozen=True, eq=False)
class Minibatches(Source):
    examples: Tree
    size: int = field(metadata=STATIC)
    fingerprint: str = field(metadata=STATIC, default="")

    def sample(self, key: Array, state: Tree = None) -> Tree:
        rows = jax.random.randint(key, (self.size,), 0, leading_size(self.examples, ROWS))
        return jax.tree.map(lambda a: jnp.asarray(a)[rows], self.examples)


def minibatches(examples: Tree, size: int) -> Source:
    """Tasks that are each `size` rows of a `Batch`, or of any tree of arrays, drawn with replacement."""
    require_at_least(1, size=size, examples=leading_size(examples, ROWS))
    digest = hashlib.sha256()
    for array in jax.tree.leaves(examples):
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return Minibatches(examples, size, digest.hexdigest()[:16])
