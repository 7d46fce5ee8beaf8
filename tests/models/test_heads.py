"""The head is the layer that makes the outputs, or an error asks for it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, head_of
from tests.models.test_own_models import EPISODE, X


def layers(*shapes):
    return lambda key, x: {name: jax.random.normal(key, shape) for name, shape in zip("cba", shapes, strict=False)}


def plain(w, x):
    return jnp.tanh(x @ w["c"]) @ w["b"] + w["a"]


START = layers((4, 5), (5, 3), (3,))
HEADS = {
    "checkpoint": (mj.Model(START, lambda w, x: jax.checkpoint(plain)(w, x)), {"a", "b"}),
    "cast": (mj.Model(START, lambda w, x: plain(optax.tree.cast(w, jnp.bfloat16), x)), {"a", "b"}),
    "bfloat16": (mj.models.in_bfloat16(mj.Model(START, plain)), {"a", "b"}),
    "adapters": (
        mj.models.with_adapters(mj.Model(START, plain), mj.adapters.low_rank(1)),
        {"base/a", "base/b", "adapters/b/a", "adapters/b/b"},
    ),
    "distances": (
        mj.Model(layers((4, 5), (3, 5)), lambda w, x: -jnp.square((x @ w["c"])[:, None] - w["b"]).sum(-1)),
        {"b"},
    ),
    "two heads": (
        mj.Model(layers((4, 4), (4, 1), (4, 1)), lambda w, x: (x @ w["c"] @ w["b"], x @ w["c"] @ w["a"])),
        {"a", "b"},
    ),
    "unused last": (
        mj.Model(layers((4, 4), (4, 3), (3, 3)), lambda w, x: [h := x @ w["c"] @ w["b"], h @ w["a"]][0]),
        {"b"},
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_head_is_the_layer_that_makes_the_outputs(name):
    model, head = HEADS[name]
    assert head_of(model, X) == head


@pytest.mark.parametrize(
    "model",
    [
        mj.Model(layers((4, 5), (4,)), lambda w, x: jnp.tanh(x @ w["c"]) @ w["c"].T + w["b"]),
        mj.Model(layers((2, 4, 4)), lambda w, x: jax.lax.scan(lambda h, w: (h @ w, None), x, w["c"])[0]),
    ],
    ids=["tied", "stacked"],
)
def test_a_head_that_is_no_layer_of_its_own_is_asked_for(model):
    with pytest.raises(mj.InputError, match="Name the weights by their paths"):
        mj.anil(model).init(KEY, EPISODE)


def test_select_takes_a_function_of_the_weights_alone():
    assert mj.adapters.select("body", START(KEY, X), lambda w: plain(w, X)) == {"a": False, "b": False, "c": True}
