"""`prompted` over a random language model, with its inputs in one array, as the contract suite has them."""

import json

import jax
import jax.numpy as jnp

import metajax as mj
from metajax.methods.language.prompts import Named
from metajax.models.backbones.text import TextTransformer
from metajax.models.backbones.tokens import Tokeniser
from metajax.models.backbones.transformer import Shape
from tests.helpers import KEY
from tests.tiny_checkpoints import WORDS, tiny_tokenizer


class Synonyms:
    """A row is a text of two tokens, of which the first gives the class, and then a name of two."""

    def sample(self, key):
        classes, y = jax.random.permutation(key, 6)[:3].astype(jnp.int32), jnp.tile(jnp.arange(3, dtype=jnp.int32), 4)
        noise = jax.random.randint(key, (12,), 16, 20, jnp.int32)
        x = jnp.stack([10 + classes[y], noise, 4 + classes[y], jnp.full_like(y, WORDS.index("\n"))], 1)
        return mj.Episode(mj.Batch(x[:6], y[:6], ways=3), mj.Batch(x[6:].at[:, 2:].set(-1), y[6:], ways=3))


def prompted():
    tokeniser = Tokeniser(json.loads(tiny_tokenizer(marked=False).to_str()), 8)
    module = TextTransformer(tokeniser, Shape(16, 1, 2, 16, 1e-5), len(WORDS), 200, causal=True)
    weights = jax.jit(module.init)(KEY, jnp.zeros((1, 2), int))["params"]
    learner = mj.prompted(mj.backbones.TextBackbone("", "", module, weights | {"words": 25 * weights["words"]}), rank=4)

    def named(x):
        return Named(x[:, :2], x[:, 2:])

    def loss(params, episode, key):
        return learner.loss(params, mj.Episode(*(batch._replace(x=named(batch.x)) for batch in episode[:2])), key)

    return learner._replace(
        adapt=lambda params, support, key: learner.adapt(params, support._replace(x=named(support.x)), key),
        predict=lambda prompt, x: learner.predict(prompt, named(x)),
        loss=loss,
    )
