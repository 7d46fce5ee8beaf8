"""A pretrained network for pictures, with a cache of its embeddings."""

import hashlib
import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from metajax.core import storage
from metajax.core.cache_folder import cache_folder, trim
from metajax.core.errors import InputError
from metajax.data.classes import Classes
from metajax.data.inputs import images
from metajax.models.ops.conv import on_cpu
from metajax.runs.backbones.base import Backbone

ACCELERATOR_BATCH = 64
MOST_CACHED_BYTES = 2**28  # of embeddings
CAPTION = "a photo of a {}."


class PictureBackbone(Backbone):
    """Each picture's embedding is computed once, and then read from disk."""

    takes = "pictures"

    def embed(self, pictures: Iterable[np.ndarray]) -> np.ndarray:
        return self.embed_prepared(self.preprocessing.cropped(images.in_memory(picture)) for picture in pictures)

    def embed_names(self, descriptions: list[str]) -> np.ndarray:
        if not self.captions:
            raise InputError(f"{self.name} knows no words. A SigLIP does, such as google/siglip-base-patch16-224.")
        return self.captions().embed([CAPTION.format(each) for each in descriptions])

    def embedded(self, classes: Classes) -> Classes:
        if classes.is_text:
            raise InputError(f"{self.name} is a backbone for pictures, and these are texts.")
        if classes.rotations > 1:
            raise InputError("Embeddings cannot be rotated. Load the data with rotations=False.")
        z = self.embed(tqdm(classes.x, "embedding", disable=None, leave=False))
        return replace(classes, x=z, origin=classes.fingerprint)

    def embed_prepared(self, pictures: Iterable[np.ndarray]) -> np.ndarray:
        folder = cache_folder() / "embeddings-2" / f"{self.revision}{self.variant}"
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
        return jax.local_device_count() * (self.module.cpu_batch if on_cpu() else ACCELERATOR_BATCH)
