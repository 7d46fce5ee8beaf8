"""Models put together at random from stock and home-made layers, against plain Flax and a hand-written MAML."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from hypothesis import example, given, settings
from hypothesis import strategies as st

import metajax as mj
from tests.helpers import KEY, assert_close, head_of, maml_by_hand, random_episode

WIDTH = 4


class OwnNorm(nn.Module):
    @nn.compact
    def __call__(self, h, train):
        running = [
            self.variable("batch_stats", name, fill, WIDTH) for name, fill in (("m", jnp.zeros), ("v", jnp.ones))
        ]
        moments = (h.mean((0, 1)), h.var((0, 1))) if train else [variable.value for variable in running]
        if train and not self.is_initializing():
            for variable, moment in zip(running, moments, strict=True):
                variable.value = 0.9 * variable.value + 0.1 * moment
        return (h - moments[0]) / jnp.sqrt(moments[1] + 1e-3)


class Gate(nn.Module):
    @nn.compact
    def __call__(self, h):
        offsets = self.variable("constants", "offsets", jnp.linspace, 0, 1, WIDTH).value
        self.sow("intermediates", "gated", h)
        return h * nn.sigmoid(self.param("gain", nn.initializers.normal(1.0), (WIDTH,)) + offsets)


LAYERS = {
    "dense": lambda h, train: nn.Dense(WIDTH)(h),
    "conv": lambda h, train: nn.Conv(WIDTH, (3,))(h),
    "batch norm": lambda h, train: nn.BatchNorm(not train, epsilon=1e-3)(h),
    "masked norm": lambda h, train: nn.BatchNorm(epsilon=1e-3)(h, not train, mask=jnp.arange(3)[:, None] < 2),
    "own norm": lambda h, train: OwnNorm()(h, train),
    "layer norm": lambda h, train: nn.LayerNorm(1e-3)(h),
    "attention": lambda h, train: nn.MultiHeadDotProductAttention(2)(h),
    "weight norm": lambda h, train: nn.WeightNorm(nn.Dense(WIDTH))(h),
    "gate": lambda h, train: Gate()(h),
}
COLLECTIONS = dict.fromkeys(("params", "batch_stats", "constants"), 0)


class Block(nn.Module):
    layer: str
    train: bool

    @nn.compact
    def __call__(self, h, _=None):
        return h + nn.tanh(LAYERS[self.layer](h, self.train)), None


def shared(block, h):
    return block(block(h)[0])[0]


LIFTS = {
    "plain": lambda kind, h: Block(*kind)(h)[0],
    "remat": lambda kind, h: nn.remat(Block)(*kind)(h)[0],
    "jit": lambda kind, h: nn.jit(Block)(*kind)(h)[0],
    "scan": lambda kind, h: nn.scan(Block, COLLECTIONS, split_rngs={"params": True}, length=2)(*kind)(h, None)[0],
    "vmap": lambda kind, h: nn.vmap(Block, COLLECTIONS, {"params": True}, None, axis_size=2)(*kind)(h)[0].mean(0),
    "shared": lambda kind, h: shared(Block(*kind), h),
    "shared remat": lambda kind, h: shared(nn.remat(Block)(*kind), h),
}


class Composed(nn.Module):
    blocks: tuple

    @nn.compact
    def __call__(self, h, train):
        last = nn.Dense(3, name="a_last")  # neither last to be made, nor last in the alphabet
        for layer, lift in self.blocks:
            h = LIFTS[lift]((layer, train), h)
        return last(nn.tanh(nn.Dense(WIDTH)(h)).mean(1))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(list(LAYERS)), st.sampled_from(list(LIFTS))), min_size=1, max_size=2))
@example([("batch norm", "shared remat"), ("masked norm", "scan")])
@example([("own norm", "scan"), ("batch norm", "vmap")])
@example([("batch norm", "jit"), ("batch norm", "jit")])
def test_outputs_head_and_meta_gradient_are_plain_flaxs(blocks):
    model, episode = Composed(tuple(blocks)), random_episode((3, WIDTH))
    x, variables = episode.support.x, jax.jit(model.init, static_argnums=2)(KEY, episode.support.x, False)
    params, learner = variables["params"], mj.maml(model, inner=optax.sgd(0.1), norm="transductive")
    assert_close(jax.jit(learner.init)(KEY, episode), params)
    assert head_of(model, x) == {"a_last/kernel", "a_last/bias"}

    def flax(weights, x):
        return model.apply({**variables, "params": weights}, x, True, mutable=["batch_stats"])[0]

    expected = maml_by_hand(flax, mj.losses.cross_entropy, params, episode)
    (value, _), grads = jax.jit(jax.value_and_grad(learner.loss, has_aux=True))(params, episode, KEY)
    assert_close((value, grads), expected, 1e-3, 1e-4)

    if not any(layer == "own norm" and "shared" in lift for layer, lift in blocks):  # whose calls share one state
        inductive = mj.maml(model, steps=0)
        alone = jax.jit(lambda: inductive.predict(inductive.adapt(params, episode.support, KEY), x[:2]))()
        assert_close(alone, jax.jit(flax)(params, x)[:2], 1e-3, 1e-4)
