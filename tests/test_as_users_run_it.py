"""The other tests switch XLA's optimisations off, to compile sooner. This one runs as a user's program does."""

import os
from pathlib import Path

from tests.helpers import python

PROGRAM = """
import flax.linen as nn, jax, optax, metajax as mj
mj.use_all_cores()
from tests.helpers import KEY, assert_close, maml_by_hand, random_episode
assert not any(jax.config.values[name] for name in ("jax_disable_most_optimizations", "jax_default_matmul_precision"))

class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(2):
            x = nn.max_pool(nn.tanh(nn.BatchNorm(not train)(nn.Conv(32, (3, 3))(x))), (2, 2), (2, 2))
        return nn.Dense(3)(x.mean((1, 2)))

def flax(weights, x):
    return Net().apply({"params": weights}, x, True, mutable=["batch_stats"])[0]

episodes = [random_episode((28, 28, 3), shots=10, seed=seed) for seed in range(2)]
learner = mj.maml(Net(), inner=optax.sgd(0.1), steps=2, norm="transductive")
params = jax.jit(learner.init)(KEY, episodes[0])
each = [maml_by_hand(flax, mj.losses.cross_entropy, params, episode, steps=2)[1] for episode in episodes]
expected = jax.tree.map(lambda p, *grads: p - sum(grads) / 2, params, *each)
tolerance = 1e-4 if jax.default_backend() == "cpu" else 1e-2
assert_close(mj.train(learner, episodes, optax.sgd(1.0), 1, 2, params=params).params, expected, 0, tolerance)
"""


def test_a_training_step_is_plain_flaxs_with_every_optimisation_on():
    env = {name: os.environ[name] for name in os.environ.keys() - {"JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"}}
    python("-c", PROGRAM, env=env, cwd=Path(__file__).parents[1])
