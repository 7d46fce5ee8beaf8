"""Few-shot learning by prompting (Brown et al. 2020), and meta-training for it (Min et al. 2022).

    logitₖ(x) = log p(the name of class k | the list of names, the examples, x)

The examples are read once, and every query and name attends to that memory. A model's answer depends on their order,
so they are put in an arbitrary one that their contents fix. A support set's own order then changes nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from metajax.core import adapters, batches, losses
from metajax.core.errors import InputError
from metajax.core.learner import Learner
from metajax.core.metrics import ACCURACY
from metajax.core.types import Aux, Batch, Episode, Model, Tree
from metajax.methods.language.prompts import Named
from metajax.methods.metric.heads import label_matrix
from metajax.models.backbones.tokens import PADDING
from metajax.models.network import as_network
from metajax.models.wrappers import pretrained_with_low_rank


class Prompt(NamedTuple):
    """A language model that has read one task."""

    params: Tree
    memories: Tree
    real: Array  # bool[tokens]
    names: Array  # int[ways, size]; all padding for an absent class


class _Passage(NamedTuple):
    tokens: Array
    positions: Array
    visible: Array
    memories: Tree = ()


def prompted(
    model: Any,
    *,
    rank: int = 8,
    opening: str = "Classes:\n",
    before_text: str = "\nText:",
    before_name: str = "\nClass:",
) -> Learner:
    """A causal language model from `backbones.load`, as a learner for `named_episodes`. It takes no soft labels.

    Its `params` are the frozen model and low-rank adapters, which start by changing nothing.

    Args:
        opening: begins the prompt, and the classes' names follow it, each on a line.
        before_text, before_name: what precedes each example's text, and the name of its class.
    """
    if not getattr(getattr(model, "module", None), "causal", False):
        raise InputError("Prompting takes a causal language model, such as backbones.load('distilbert/distilgpt2').")
    module = model.module
    reader = Model(
        lambda key, x: model.weights, lambda weights, x: module.apply({"params": weights}, *x, method="read")
    )
    network = pretrained_with_low_rank(as_network(reader), rank, module.ADAPTED)
    start, asking, answering = (
        (row := model.preprocessing([words], marked=marked)[0])[row != PADDING]
        for words, marked in ((opening, True), (before_text, False), (before_name, False))
    )
    if not len(answering):
        raise InputError("before_name must have a token, from which the name's first is predicted.")

    def questions(texts: Array) -> Array:
        return jnp.hstack([np.tile(asking, (len(texts), 1)), texts, np.tile(answering, (len(texts), 1))])

    def init(key: Array, episode: Episode) -> Tree:
        two = jnp.zeros((1, 2), int)
        return network.init(key, _Passage(two, two, jnp.ones((1, 2, 2), bool)))

    def adapt(params: Tree, support: Batch, key: Array) -> Prompt:
        (texts, names), labels = _checked(support := batches.checked(support)), label_matrix(support, None)
        shown = labels.any(1) & (texts != PADDING).any(1)
        examples = jnp.where(shown[:, None], jnp.hstack([questions(texts), names]), PADDING)
        names = jnp.where(labels.any(0)[:, None], jnp.asarray(names)[labels.argmax(0)], PADDING)
        tokens = jnp.concatenate([start, _shuffled(names).ravel(), _shuffled(examples).ravel()])
        real = tokens != PADDING
        passage = _Passage(tokens[None], real.cumsum()[None] - 1, (jnp.tri(len(real), dtype=bool) & real)[None])
        return Prompt(params, network.apply(params, passage)[0][1], real, names)

    def predict(prompt: Prompt, x: Named) -> Array:
        params, memories, earlier, names = prompt
        asked, (ways, size) = questions(_checked(Batch(x, None)).text), names.shape
        count, length = asked.shape
        if (needed := len(earlier) + length + size) > module.context:
            raise InputError(
                f"A prompt may have {needed} tokens, and this model takes {module.context}. Show fewer examples, or "
                "cut the texts with size=."
            )
        # A row has the question and then every name, but for its last token. A name sees no other.
        tokens = jnp.hstack([asked, jnp.tile(names[:, :-1].ravel(), (count, 1))])
        part = np.append(np.zeros(length, int), np.arange(1, ways + 1).repeat(size - 1))
        own = np.tri(len(part), dtype=bool) & ((part[:, None] == part) | (part == 0)) & (tokens != PADDING)[:, None]
        visible = jnp.concatenate([jnp.broadcast_to(earlier, (*tokens.shape, len(earlier))), own], -1)
        (states, _), _ = network.apply(params, _Passage(tokens, visible.sum(-1) - 1, visible, memories))
        scores = module.apply({"params": params["base"].weights}, states[:, length - 1 :], method="logits")
        first = jax.nn.log_softmax(scores[:, 0])[:, names[:, 0]]
        rest = -optax.softmax_cross_entropy_with_integer_labels(
            scores[:, 1:], jnp.tile(names[:, 1:].ravel().clip(0), (count, 1))
        )
        rest = jnp.where(names[:, 1:] != PADDING, rest.reshape(count, ways, size - 1), 0).sum(-1)
        return losses.hide_absent(first + rest, names[:, 0] != PADDING)

    def loss(params: Tree, episode: Episode, key: Array) -> tuple[Array, Aux]:
        support, query, _ = batches.checked_episode(episode)
        logits = predict(adapt(params, support, key), query.x)
        return losses.cross_entropy(logits, query.y, query.mask), Aux(ACCURACY(logits, query))

    return Learner(init, adapt, predict, loss, frozen=lambda params, _: adapters.pretrained(params), score=ACCURACY)


def _checked(batch: Batch) -> Named:
    if not isinstance(batch.x, Named):
        raise InputError("This learner's inputs come from metajax.named_episodes, or from metajax.named.")
    if batch.y is not None and jnp.ndim(batch.y) != 1:
        raise InputError("A prompt gives each example one name, so it takes no soft labels.")
    return batch.x


def _shuffled(rows: Array) -> Array:
    """In the order of a hash of their tokens, which padding does not change."""
    real = rows != PADDING
    mixed = (rows + 1).astype(jnp.uint32) * np.uint32(0x9E3779B1) + real.cumsum(1).astype(jnp.uint32)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    return rows[jnp.argsort(jnp.where(real, mixed ^ (mixed >> 13), 0).sum(1, dtype=jnp.uint32))]
