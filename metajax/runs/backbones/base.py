"""What every pretrained network has, whether it takes pictures or texts."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np
from jax import Array

from metajax.core import adapters
from metajax.core.errors import InputError
from metajax.core.types import Network, Tree
from metajax.data.classes import Classes
from metajax.models.wrappers import starting_from
from metajax.training.devices import map_tasks, plan

Takes = Literal["pictures", "texts"]
Factors = dict[str, np.ndarray]  # of low-rank adapters: a weight's path with "/a" or "/b" after it


@dataclass(frozen=True, eq=False)
class Backbone:
    """What `load` returns. Its pre-training has probably seen examples of any everyday class."""

    takes: ClassVar[Takes]

    name: str  # on the hub, or an absolute path
    revision: str  # the hub's commit, or a digest of the folder's files
    module: Any
    weights: Tree = field(repr=False)
    captions: Callable[[], "Backbone"] | None = None  # loads the network that embeds words among its pictures
    variant: str = ""  # a digest of the adapters that are merged into the weights

    @cached_property
    def model(self) -> Network:
        """An embedding for any learner, which starts from the pretrained weights."""
        return starting_from(self.module, self.weights)

    @property
    def preprocessing(self) -> Any:
        return self.module.preprocessing

    @property
    def width(self) -> int:
        """Of an embedding."""
        return self.module.width

    @property
    def knows_names(self) -> bool:
        """Whether `embed_names` works."""
        return self.takes == "texts" or self.captions is not None

    def embed(self, inputs: Any) -> np.ndarray:
        """`float[n, width]` from a list of strings, or from `uint8` pictures of any sizes."""
        raise NotImplementedError

    def embed_prepared(self, x: Any) -> np.ndarray:
        """`embed` for what `preprocessing` has made: tokens, or cropped pictures."""
        raise NotImplementedError

    def embed_names(self, descriptions: list[str]) -> np.ndarray:
        """Embeddings that lie near those of the inputs that the words describe."""
        return self.embed(descriptions)

    def embedded(self, classes: Classes) -> Classes:
        """The classes with embeddings for examples, to learn from by way of `PIXELS` or a small model."""
        raise NotImplementedError

    def with_factors(self, factors: Factors) -> Self:
        """With low-rank adapters merged into its weights."""
        leaves, tree = jax.tree.flatten(self.weights)
        weights = dict(zip(adapters.paths(self.weights), leaves, strict=True))
        digest = hashlib.sha256()
        for path in sorted({name.rpartition("/")[0] for name in factors}):
            a, b = factors[f"{path}/a"], factors[f"{path}/b"]
            if path not in weights or weights[path].size != len(a) * b.shape[1]:
                raise InputError(f"The adapter on {path} does not fit {self.name}.")
            weights[path] = weights[path] + (a @ b).reshape(weights[path].shape)
            digest.update(path.encode() + a.tobytes() + b.tobytes())
        return replace(self, weights=jax.tree.unflatten(tree, weights.values()), variant=digest.hexdigest()[:16])

    @cached_property
    def forward(self) -> Callable[[Tree], Array]:
        """The model's outputs for prepared rows, which are shared out among the devices. Nothing is cached."""
        weights = plan(jax.local_device_count(), None, jax.local_devices()).replicate(self.weights)

        def one(weights: Tree, row: Tree) -> Array:
            return self.model.apply(weights, jax.tree.map(lambda a: a[None], row))[0][0]

        @jax.jit
        def run(weights: Tree, x: Tree) -> Array:
            return map_tasks(one, weights, x, plan(len(jax.tree.leaves(x)[0]), None, jax.local_devices()))

        return lambda x: run(weights, x)
