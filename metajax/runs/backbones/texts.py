"""A pretrained network for texts."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import jax
import numpy as np

from metajax.core.errors import InputError
from metajax.core.types import Model, Network, Tree
from metajax.data.classes import Classes
from metajax.models.backbones.tokens import PADDING, bucket, lengths_of, packed, packed_rows, trimmed
from metajax.models.network import as_network
from metajax.models.ops.conv import on_cpu
from metajax.runs.backbones.base import Backbone

ROW, SHORTEST_ROW = 64, 16  # tokens. In a longer row, attention between unrelated texts would cost more than padding
CPU_TOKENS, ACCELERATOR_TOKENS = 512, 16_384  # on each device at once
USUAL_SHARE = 0.99  # of a data set's texts, which are not cut for its episodes


class TextBackbone(Backbone):
    """A text's embedding depends on the other texts of a call by rounding alone."""

    takes = "texts"

    @cached_property
    def language_model(self) -> Network:
        """A causal model's logits for the token after each of `[n, size]`, starting from the pretrained weights."""
        if not self.module.causal:
            raise InputError(f"{self.name} is an encoder, and no causal language model.")

        def apply(weights: Tree, tokens: Tree) -> Tree:
            return self.module.apply({"params": weights}, tokens, method="next_tokens")

        return as_network(Model(self.model.init, apply))

    def tokenise(self, texts: Sequence[str]) -> np.ndarray:
        """`int32[n, longest]` for `model`, padded with −1. A text that is too long is cut, with a notice."""
        return trimmed(self.preprocessing(texts))

    def tokenised(self, classes: Classes, size: int | None = None) -> Classes:
        """The classes with tokens for examples. All have one `size`, by default the least that cuts 1% or fewer."""
        texts = _texts_of(classes)
        return replace(classes, x=self.preprocessing(texts, size or self.usual_size(texts)), origin=classes.fingerprint)

    def usual_size(self, texts: Sequence[str]) -> int:
        return max(4, int(np.quantile(lengths_of(self.preprocessing(texts)), USUAL_SHARE, method="higher")))

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        return self.embed_prepared(self.tokenise(texts))

    def embedded(self, classes: Classes) -> Classes:
        return replace(classes, x=self.embed(_texts_of(classes)), origin=classes.fingerprint)

    def embed_prepared(self, tokens: np.ndarray) -> np.ndarray:
        # Sorted and without copies, so that their order changes no bit of the result.
        tokens, places = np.unique(trimmed(tokens), axis=0, return_inverse=True)
        if self.module.filler is not None:  # it must see its padding
            count = self._rows_at_once(len(tokens), self.module.context)
            parts = (
                np.resize(tokens[at : at + count], (count, tokens.shape[1])) for at in range(0, len(tokens), count)
            )
            return np.concatenate([self.forward(part) for part in parts])[places]
        z, lengths = np.zeros((len(tokens), self.width), np.float32), lengths_of(tokens)
        shortest = min(ROW, bucket(lengths.sum() // jax.local_device_count(), SHORTEST_ROW))
        for size, group in itertools.groupby(packed_rows(lengths, shortest), lambda row: row[0]):
            rows = [texts for _, texts in group]
            count = self._rows_at_once(len(rows), size)
            for at in range(0, len(rows), count):
                x, owners = packed(tokens, rows[at : at + count], count, size)
                z[owners[owners != PADDING]] = np.asarray(self.forward(x))[owners != PADDING]
        return z[places]

    def _rows_at_once(self, rows: int, size: int) -> int:
        """A few rows go one to a device, and any more in full batches."""
        devices, full = jax.local_device_count(), max(1, (CPU_TOKENS if on_cpu() else ACCELERATOR_TOKENS) // size)
        return devices * (1 if rows <= 4 * devices else full)


def _texts_of(classes: Classes) -> list[str]:
    if not classes.is_text:
        raise InputError(f"This backbone takes texts, and these examples are {classes.x.dtype}{classes.x.shape[1:]}.")
    return classes.x.tolist()
