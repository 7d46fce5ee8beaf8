"""A pretrained network, with the preprocessing that it expects and a cache of its embeddings."""

import hashlib
import io
import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image
from tqdm import tqdm

from metajax import storage
from metajax.batches import as_inputs
from metajax.data import images
from metajax.data.archives import cache_folder
from metajax.data.classes import Classes
from metajax.errors import InputError
from metajax.models.wrappers import starting_from
from metajax.ops.conv import on_cpu
from metajax.training.devices import map_tasks, plan
from metajax.types import Network, Tree

ACCELERATOR_BATCH = 64
LONGEST_STRIP = 100  # times as long as wide; resizing the short side of a longer one could fill the memory


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    arrays: dict[str, np.ndarray]
    json: Callable[[str], dict[str, Any]]  # reads another of its files


class Preprocessing(NamedTuple):
    """Resize the short side, crop the centre, and normalise each channel, exactly as the makers do."""

    short_side: int
    size: int
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    round_crop: bool = False  # torchvision rounds the crop's corner, and transformers rounds it down

    def cropped(self, picture: np.ndarray) -> np.ndarray:
        """`uint8[size, size, 3]` from a `uint8[height, width, 3]` picture."""
        sides = picture.shape[1::-1]
        if max(sides) > LONGEST_STRIP * min(sides):
            raise InputError(f"A picture of {sides[0]} by {sides[1]} is over {LONGEST_STRIP} times as long as wide.")
        width, height = (self.short_side * side // min(sides) for side in sides)
        resized = Image.fromarray(picture).resize((width, height), self.resample)
        left, top = ((round if self.round_crop else int)((side - self.size) / 2) for side in (width, height))
        return np.asarray(resized.crop((left, top, left + self.size, top + self.size)))

    def normalised(self, x: Array) -> Array:
        """The network's input, from square pictures. Those of another size are resized first."""
        if x.ndim != 4 or x.shape[-1] not in (1, 3):
            raise InputError(f"A backbone takes [n, height, width, 1 or 3] pictures, not an array of shape {x.shape}.")
        x = jax.image.resize(as_inputs(x), (len(x), self.size, self.size, x.shape[-1]), "cubic")
        return (x - jnp.array(self.mean)) / jnp.array(self.std)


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
        return replace(classes, x=self.embed(tqdm(classes.x, "embedding", disable=None, leave=False)))

    def embed_cropped(self, pictures: Iterable[np.ndarray]) -> np.ndarray:
        """`embed` for pictures that `preprocessing.cropped` has prepared."""
        folder = cache_folder() / "embeddings-1" / self.revision
        folder.mkdir(parents=True, exist_ok=True)
        files: list[Path] = []
        known: dict[Path, Any] = {}

        def missing() -> Iterable[tuple[Path, np.ndarray]]:
            for picture in pictures:
                files.append(file := folder / f"{hashlib.sha256(picture.tobytes()).hexdigest()[:32]}.npy")
                with suppress(OSError, ValueError, EOFError):  # absent or damaged
                    known[file] = np.load(file)
                if file not in known:
                    known[file] = None
                    yield file, picture

        def keep(batch: list[tuple[Path, np.ndarray]], embeddings: Any) -> None:
            for (file, _), z in zip(batch, np.asarray(embeddings), strict=False):
                known[file] = z
                np.save(content := io.BytesIO(), z)
                storage.write_bytes(file, content.getvalue())

        queue, running = iter(missing()), None
        while batch := list(itertools.islice(queue, self.batch_size)):
            # One shape for every call: a single compilation, and no picture's result depends on its company.
            started = batch, self.forward(np.resize([x for _, x in batch], (self.batch_size, *batch[0][1].shape)))
            if running:
                keep(*running)  # while the next batch is computed
            running = started
        if running:
            keep(*running)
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
