"""Fine-tuning a backbone on a few labelled examples, through low-rank adapters.

The loss of an example x of class y is −log softmaxₖ(s · cos(f(x), cₖ))[y]: it is drawn to its own class and pushed from
all others (Movshovitz-Attias et al. 2017). Each cₖ starts at its class's mean, and is learned with the adapters. So a
small batch is contrasted with every class, and no pair of examples has to be embedded.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from metajax.core import adapters, losses, storage
from metajax.core.learner import Learner
from metajax.core.types import Aux, Tree
from metajax.methods.metric.heads import unit
from metajax.models.backbones import tokens
from metajax.models.wrappers import pretrained_with_low_rank
from metajax.runs.backbones.base import Backbone, Factors
from metajax.runs.backbones.texts import ROW
from metajax.training.callbacks import Event
from metajax.training.train import train

# Chosen on validation texts.
RANK, RATE, SHARPNESS = 8, 2e-3, 20
PASSES_WITHOUT, PASSES_WITH = 4, 2  # over the examples, before and after those that are held out join them
FEWEST_STEPS, MOST_STEPS = 10, 300  # for each pass
TASKS, TOKENS, PICTURES = 2, 256, 4  # a step has so many tasks, each of so many tokens or pictures
Part = tuple[Any, Any]  # inputs, and the label of each output or −1


def fine_tuned(backbone: Backbone, x: np.ndarray, y: np.ndarray, held: np.ndarray) -> tuple[Factors, Factors]:
    """The adapters before they have seen the examples where `held` is true, and at the end. `x` is prepared."""
    network, random = pretrained_with_low_rank(backbone.model, RANK, backbone.module.ADAPTED), np.random.default_rng(0)
    centres = np.eye(y.max() + 1)[y[~held]].T @ unit(jnp.asarray(backbone.embed_prepared(x[~held])))

    def loss(params: Tree, part: Part, key: Array) -> tuple[Array, Aux]:
        inputs, labels = part
        z, _ = network.apply(params["network"], inputs)
        logits = SHARPNESS * unit(z.reshape(labels.size, -1)) @ unit(params["centres"]).T
        return losses.cross_entropy(logits, labels.ravel().clip(0), labels.ravel() >= 0), Aux({})

    one_pass = list(_one_pass(backbone, x, y, np.arange(len(y)), random))
    steps = int(np.clip(len(one_pass) // TASKS, FEWEST_STEPS, MOST_STEPS))
    first, total = PASSES_WITHOUT * steps, (PASSES_WITHOUT + PASSES_WITH) * steps

    def parts(chosen: np.ndarray, count: int) -> Iterator[Part]:
        passes = (_one_pass(backbone, x, y, chosen, random) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(passes), count * TASKS)

    found: dict[int, Factors] = {}

    def keep(event: Event) -> None:
        found[event.step] = storage.to_arrays(event.progress.learned["network"]["adapters"])

    shapes = jax.eval_shape(network.init, jax.random.key(0), one_pass[0][0])
    start = jax.jit(lambda key: network.init(key, one_pass[0][0])["adapters"])(jax.random.key(0))
    weights = adapters.with_pretrained({**shapes, "adapters": start}, backbone.weights)
    train(
        Learner(loss=loss, frozen=lambda params, _: adapters.pretrained(params)),
        itertools.chain(parts(np.flatnonzero(~held), first), parts(np.arange(len(y)), total - first)),
        optax.adam(optax.warmup_cosine_decay_schedule(0, RATE, steps // 2, total, RATE / 10)),
        total,
        TASKS,
        params={"network": weights, "centres": unit(jnp.asarray(centres, jnp.float32))},
        log_every=steps,
        callbacks=[keep],
    )
    return found[first], found[total]


def _one_pass(
    backbone: Backbone, x: np.ndarray, y: np.ndarray, chosen: np.ndarray, random: np.random.Generator
) -> Iterator[Part]:
    """The chosen examples in a random order, in parts of one shape."""
    order = random.permutation(chosen)
    if backbone.takes == "pictures":
        for at in range(0, len(order), PICTURES):
            rows = np.resize(order[at : at + PICTURES], PICTURES)
            yield x[rows], y[rows]
        return
    lengths = tokens.lengths_of(x)
    size = tokens.bucket(lengths.max(), ROW)
    packed = [order[texts] for _, texts in tokens.packed_rows(lengths[order], size)]
    packed, count = [packed[i] for i in random.permutation(len(packed))], max(1, TOKENS // size)
    for at in range(0, len(packed), count):
        inputs, owners = tokens.packed(x, packed[at : at + count], count, size)
        yield inputs, np.where(owners >= 0, y[owners], -1)
