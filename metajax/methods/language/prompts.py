"""Episodes of texts whose support sets say what each class is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.errors import InputError, require_at_least
from metajax.core.sources import STATIC, Source, Wrapper, pytree
from metajax.core.types import Episode
from metajax.data.classes import Classes
from metajax.data.inputs.texts import spoken
from metajax.data.samplers.sampling import episodes
from metajax.models.backbones.tokens import PADDING, lengths_of, trimmed


class Named(NamedTuple):
    """The inputs of `prompted`, as tokens that are padded with −1."""

    text: Any  # int[n, size]. An example without a text only names its class
    name: Any  # int[n, size of a name]: of the example's class, with the end of its line. A query's is all padding


def named(model: Any, texts: Sequence[str], names: Sequence[str] | None = None) -> Named:
    """Texts for `prompted` over the language `model`: with their classes' `names` to adapt, or without to predict."""
    tokens = _in_a_line(model, texts, None)
    if names is not None and len(names) != len(texts):
        raise InputError(f"Expected a name for each of the {len(texts)} texts, not {len(names)}.")
    return Named(
        trimmed(tokens), np.full((len(texts), 1), PADDING, np.int32) if names is None else _lines(model, names)
    )


def named_episodes(
    model: Any,
    classes: Classes,
    ways: int = 5,
    shots: int = 1,
    queries: int = 1,
    *,
    shown: int | None = None,
    descriptions: Mapping[str, str] | None = None,
    size: int | None = None,
) -> Source:
    """`data.episodes` of a split of texts, for `prompted` over the language `model`.

    Args:
        shown: keep only so many of the `shots`, down to none. The queries stay the same, so scores can be paired.
        descriptions: words to use in place of some classes' names.
        size: the most tokens of a text. The default is the least that cuts 1% of them or fewer.
    """
    require_at_least(0, shots=shots, shown=shown)
    if not classes.is_text or (shown or 0) > shots:
        raise InputError("Named episodes come from a split of texts, and show no more examples than their shots.")
    texts = classes.x.tolist()
    x = _in_a_line(model, texts, size or model.usual_size(texts))
    lines = _lines(model, [(descriptions or {}).get(name) or spoken(name) for name in classes.names])
    names = np.full((classes.ids.max() + 1, lines.shape[1]), PADDING, np.int32)
    names[classes.ids] = lines
    source = episodes(replace(classes, x=x, origin=classes.fingerprint), ways, max(1, shots), queries)
    return _WithNames(
        source, jnp.asarray(names), shots if shown is None else shown, hash(tuple(names.ravel().tolist()))
    )


@pytree
@dataclass(frozen=True, eq=False)
class _WithNames(Wrapper):
    names: Array  # by the class's id
    shown: int = field(metadata=STATIC)
    digest: int = field(metadata=STATIC)

    fingerprint = property(lambda self: [self.source.fingerprint, self.shown, self.digest])

    def transform(self, episode: Episode, key: Array) -> Episode:
        support, query, classes = episode
        by_class = jnp.argsort(support.y, stable=True).reshape(len(classes), -1)
        support = jax.tree.map(lambda a: a[by_class[:, : max(1, self.shown)].ravel()], support)
        texts = support.x if self.shown else jnp.full_like(support.x, PADDING)
        blank = jnp.full((len(query.y), self.names.shape[1]), PADDING, self.names.dtype)
        x = Named(texts, self.names[classes[support.y]])
        return Episode(support._replace(x=x), query._replace(x=Named(query.x, blank)), classes)


def _in_a_line(model: Any, texts: Sequence[str], size: int | None) -> np.ndarray:
    """After a space, and without breaks of their own, which could pass for the prompt's."""
    return model.preprocessing(
        [f" {' '.join(text.split())}" if text.strip() else "" for text in texts], size, marked=False
    )


def _lines(model: Any, names: Sequence[str]) -> np.ndarray:
    """The end is scored too, or a name would always beat a longer one that begins with it."""
    tokens, (end,) = trimmed(_in_a_line(model, names, None)), model.preprocessing(["\n"], marked=False)
    lengths, end = lengths_of(tokens), end[end != PADDING]
    if not lengths.all():
        raise InputError("A class's name is blank.")
    tokens = np.pad(tokens, ((0, 0), (0, len(end))), constant_values=PADDING)
    tokens[np.arange(len(tokens))[:, None], lengths[:, None] + np.arange(len(end))] = end
    return tokens
