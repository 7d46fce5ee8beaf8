"""A pretrained network, with the preprocessing that it expects and a cache of its embeddings."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from metajax.core import storage
from metajax.core.cache_folder import cache_folder, trim
from metajax.core.errors import InputError
from metajax.core.types import Network, Tree
from metajax.data.classes import Classes
from metajax.data.inputs import images
from metajax.models.backbones.checkpoint import Preprocessing
from metajax.models.backbones.hub import DEFAULT, Packed, converted, read_backbone
from metajax.models.ops.conv import on_cpu
from metajax.models.wrappers import starting_from
from metajax.training.devices import map_tasks, plan

__all__ = ["DEFAULT", "Backbone", "load"]

ACCELERATOR_BATCH = 64
MOST_CACHED_BYTES = 2**28  # of embeddings


@dataclass(frozen=True, eq=False)
class Backbone:
    """What `load` returns. Its pre-training has probably seen pictures of any everyday class."""

    name: str  # on the hub, or an absolute path
    revision: str  # the hub's commit, or a digest of the folder's files
    module: Any
    weights: Tree

    @cached_property
    def model(self) -> Network:
        """An embedding for any learner, which starts from the pretrained weights."""
        return starting_from(self.module, self.weights)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.module.preprocessing

    def embed(self, pictures: Iterable[np.ndarray]) -> np.ndarray:
        """`float[n, width]` from `uint8` pictures of any sizes. Each is computed once, and then read from disk."""
        return self.embed_cropped(self.preprocessing.cropped(images.in_memory(picture)) for picture in pictures)

    def embedded(self, classes: Classes) -> Classes:
        """The classes with embeddings for examples, to learn from by way of `PIXELS` or a small model."""
        if classes.rotations > 1:
            raise InputError("Embeddings cannot be rotated. Load the data with rotations=False.")
        z = self.embed(tqdm(classes.x, "embedding", disable=None, leave=False))
        return replace(classes, x=z, origin=classes.fingerprint)

    def embed_cropped(self, pictures: Iterable[np.ndarray]) -> np.ndarray:
        """`embed` for pictures that `preprocessing.cropped` has prepared."""
        folder = cache_folder() / "embeddings-2" / self.revision
        folder.mkdir(parents=True, exist_ok=True)
        files: list[Path] = []
        known: dict[Path, Any] = {}

        def missing() -> Iterable[tuple[Path, np.ndarray]]:
            for picture in pictures:
                files.append(file := folder / f"{hashlib.sha256(picture.tobytes()).hexdigest()[:32]}.safetensors")
                with suppress(InputError):  # absent or damaged
                    known[file] = storage.load(file)[0]["z"]
                if file not in known:
                    known[file] = None
                    yield file, picture

        def keep(batch: list[tuple[Path, np.ndarray]], embeddings: Any) -> None:
            for (file, _), z in zip(batch, np.asarray(embeddings), strict=False):
                known[file] = z
                storage.save(file, {"z": z})

        queue, running = iter(missing()), None
        while batch := list(itertools.islice(queue, self.batch_size)):
            # One shape for every call: a single compilation, and no picture's result depends on its company.
            started = batch, self.forward(np.resize([x for _, x in batch], (self.batch_size, *batch[0][1].shape)))
            if running:
                keep(*running)  # while the next batch is computed
            running = started
        if running:
            keep(*running)
            trim(folder.parent.glob("*/*"), MOST_CACHED_BYTES)
        return np.array([known[file] for file in files])

    @cached_property
    def batch_size(self) -> int:
        return jax.local_device_count() * (self.module.CPU_BATCH if on_cpu() else ACCELERATOR_BATCH)

    @cached_property
    def forward(self) -> Callable[[np.ndarray], Array]:
        """The embeddings of `batch_size` cropped pictures, on every device and without the cache."""
        layout = plan(self.batch_size, None, jax.local_devices())
        weights = layout.replicate(self.weights)

        @jax.jit
        def run(weights: Tree, x: Array) -> Array:
            return map_tasks(
                lambda weights, picture: self.model.apply(weights, picture[None])[0][0], weights, x, layout
            )

        return lambda x: run(weights, x)


def load(name: str | PathLike[str] = DEFAULT, revision: str | None = None) -> Backbone:
    """A DINOv2 of any size, or timm's ResNet-18 or ResNet-34. PyTorch is not needed.

    Args:
        name: on Hugging Face, or a folder with the same files.
        revision: a commit on the hub. For a folder, a `Backbone.revision` that it must still have.
    """
    name, revision, packed = read_backbone(name, revision)
    return Backbone(name, revision, *converted(name, packed))


class Source(NamedTuple):
    """Where to find a backbone again, or else its very files."""

    name: str
    revision: str
    files: Packed | None = None

    def load(self) -> Backbone:
        if self.files is None:
            return load(self.name, self.revision)
        # Embeddings are cached by revision, so that of a stranger's file is not taken on trust.
        return Backbone(self.name, self.files.digest(), *converted(self.name, self.files))

    def packed(self) -> "Source":
        return self if self.files else Source(*read_backbone(self.name, self.revision))
