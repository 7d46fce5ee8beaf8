"""Texts as rows of tokens, and short ones packed side by side so that little is spent on padding."""

import bisect
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from metajax.core.errors import InputError, first_line
from metajax.core.tabulate import counted

FILE = "tokenizer.json"
PADDING = -1
LONGEST = 512  # tokens, unless a size is chosen
LONGEST_TOKEN = 100  # characters. Far more of a text than can be kept is not even read
FEWEST_OF_A_TEXT = 4  # a packed row has room for a text every so many tokens
AT_ONCE = 4_096  # texts
log = logging.getLogger(__name__)


class PackedTexts(NamedTuple):
    """Rows that each hold several texts."""

    tokens: Any  # int[rows, size]
    slots: Any  # int[rows, size]: which of its row's texts each token belongs to, or −1


@dataclass(frozen=True, eq=False)
class Tokeniser:
    """A checkpoint's own. A user's text that spells a special token, such as [SEP], stays ordinary text."""

    settings: dict[str, Any]
    size: int  # the most tokens of a text
    lower_case: bool = False

    def __call__(self, texts: Sequence[str], size: int | None = None, *, marked: bool = True) -> np.ndarray:
        """`int32[texts, size]`, padded with −1. `marked` adds the model's marks of a beginning and an end."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InputError("This backbone takes a list of strings.")
        size = size or self.size
        if (room := size - marked * self._tokenizer.num_special_tokens_to_add(False)) < 1:
            raise InputError(f"A size of {size} tokens leaves no room for a text.")
        tokens, cut = np.full((len(texts), size), PADDING, np.int32), 0
        for first in range(0, len(texts), AT_ONCE):
            part = [text[: LONGEST_TOKEN * size] for text in texts[first : first + AT_ONCE]]
            part = [text.lower() for text in part] if self.lower_case else part
            for i, encoding in enumerate(self._tokenizer.encode_batch_fast(part, add_special_tokens=False), first):
                cut += len(encoding) > room or len(texts[i]) > LONGEST_TOKEN * size
                encoding.truncate(room)
                ids = self._tokenizer.post_process(encoding, add_special_tokens=marked).ids
                tokens[i, : len(ids)] = ids
        if cut:
            log.warning("cut: %s, after the first %d tokens", counted(cut, "text"), size)
        return tokens

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self.settings | {"truncation": None, "padding": None}))
        except Exception as error:  # it has no class of its own
            raise InputError(f"The backbone's {FILE} is damaged: {first_line(error)}") from error
        tokenizer.encode_special_tokens = True
        return tokenizer


def size_within(limit: int, usual: int, chosen: int | None) -> int:
    if chosen and chosen > limit:
        raise InputError(f"This backbone takes at most {limit} tokens, not {chosen}.")
    return chosen or min(limit, usual)


def lengths_of(tokens: np.ndarray) -> np.ndarray:
    return np.count_nonzero(tokens != PADDING, -1)


def trimmed(tokens: np.ndarray) -> np.ndarray:
    """Without the columns that are all padding."""
    return tokens[:, : max(1, lengths_of(tokens).max(initial=0))]


def bucket(length: int, shortest: int) -> int:
    """One of few lengths, so that few programs are compiled."""
    return max(shortest, 1 << (int(length) - 1).bit_length())


def packed_rows(lengths: np.ndarray, shortest: int) -> Iterator[tuple[int, list[int]]]:
    """Each row's length and texts, the longest rows first. A row takes the longest text that still fits."""
    waiting = defaultdict(list)
    for text, length in enumerate(lengths.clip(FEWEST_OF_A_TEXT).tolist()):
        waiting[length].append(text)
    left = sorted(waiting)
    while left:
        texts, room = [], (size := bucket(left[-1], shortest))
        while fitting := bisect.bisect_right(left, room):
            length = left[fitting - 1]
            texts.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                left.remove(length)
        yield size, texts


def packed(tokens: np.ndarray, rows: Sequence[Any], count: int, size: int) -> tuple[PackedTexts, np.ndarray]:
    """`count` rows of that `size`, and the number of the text in each slot of each row, or −1."""
    together, slots = np.full((2, count, size), PADDING, np.int32)
    owners = np.full((count, size // FEWEST_OF_A_TEXT), PADDING, np.int32)
    for row, texts in enumerate(rows):
        own = tokens[list(texts), :size]
        slot, _ = real = np.nonzero(own != PADDING)
        together[row, : len(slot)], slots[row, : len(slot)], owners[row, : len(texts)] = own[real], slot, texts
    return PackedTexts(together, slots), owners
