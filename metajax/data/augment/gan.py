"""A conditional GAN that draws another example of a class from one image, after DAGAN (Antoniou et al. 2017).

The critic C tells (x, another real image of its class) from (x, G(x, z)). It never sees a label, so G also
applies to unseen classes. With the R1 penalty (Mescheder et al. 2018) both can step at once:

    C minimises  softplus(−C(x, x′)) + softplus(C(x, G(x, z))) + γ/2·‖∇C(x, x′)‖²
    G minimises  softplus(−C(x, G(x, z)))
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core import batches
from metajax.core.errors import InputError, require_at_least
from metajax.core.types import Aux, Episode, Tree
from metajax.data.augment.apply import Transform
from metajax.data.augment.generator import Generator, pairs
from metajax.data.augment.transforms import as_image
from metajax.models.network import as_network


def conditional_gan(*, width: int = 16, noise: int = 32, penalty: float = 0.1) -> Generator:
    """A generator of small images. Train it with `optax.adam(1e-3, b1=0.0, b2=0.99)` or the like.

    Args:
        width: the channels of the networks' first layers.
        noise: the width of z.
        penalty: γ.
    """
    from metajax.data.augment.gan_networks import Artist, Critic

    require_at_least(1, width=width, noise=noise)
    if not penalty >= 0:
        raise InputError(f"penalty must be at least 0, not {penalty}.")
    artist, critic = as_network(Artist(width)), as_network(Critic(width))

    def draw(params: Tree, key: Array, given: Array) -> Array:
        return artist.apply(params["artist"], (given, jax.random.normal(key, (len(given), noise))))[0]

    def judge(weights: Tree, given: Array, other: Array) -> Array:
        return critic.apply(weights, jnp.concatenate([given, other], -1))[0]

    def init(key: Array, episode: Episode) -> Tree:
        x, (first, second) = as_image(pairs(episode).x[0])[None], jax.random.split(key)
        return {
            "artist": artist.init(first, (x, jnp.zeros((1, noise)))),
            "critic": critic.init(second, jnp.concatenate([x, x], -1)),
        }

    def loss(params: Tree, episode: Episode, key: Array) -> tuple[Array, Aux]:
        """Its gradient is each player's own: neither loss reaches the other's weights."""
        given, other, real = pairs(episode)
        drawn, weights = draw(params, key, given), params["critic"]
        of_real, pull_back = jax.vjp(lambda other: judge(weights, given, other), other)
        steepness = jnp.square(pull_back(jnp.ones_like(of_real))[0]).sum((1, 2, 3))
        of_drawn = judge(weights, given, lax.stop_gradient(drawn))
        each = {
            "critic_loss": jax.nn.softplus(-of_real) + jax.nn.softplus(of_drawn) + penalty / 2 * steepness,
            "artist_loss": jax.nn.softplus(-judge(lax.stop_gradient(weights), given, drawn)),
        }
        metrics = {name: batches.masked_mean(values, real) for name, values in each.items()}
        return metrics["critic_loss"] + metrics["artist_loss"], Aux(metrics)

    def transform(params: Tree) -> Transform:
        return lambda key, x: draw(params, key, as_image(x)[None])[0]

    return Generator(init, loss, transform)
