"""A multi-layer perceptron."""

from collections.abc import Callable, Sequence

import flax.linen as nn
from jax import Array
from jax.nn.initializers import Initializer

from metajax.core.batches import as_inputs


class MLP(nn.Module):
    """Dense layers over the flattened input. The default is the 40-40 network of MAML's sinusoids.

    Attributes:
        outputs: the width of the linear `head`; None leaves it off, which gives an embedding.
        hidden: the width of each hidden layer.
        batch_norm: normalise before each activation, with a shift and, if `norm_scale`, a scale.
        head_init: the head's initialiser, if it is not `kernel_init`.
    """

    outputs: int | None = 1
    hidden: Sequence[int] = (40, 40)
    activation: Callable[[Array], Array] = nn.relu
    batch_norm: bool = False
    norm_scale: bool = True
    epsilon: float = 1e-5
    kernel_init: Initializer = nn.initializers.lecun_normal()
    head_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x = as_inputs(x).reshape(len(x), -1)
        for i, width in enumerate(self.hidden):
            x = nn.Dense(width, use_bias=not self.batch_norm, kernel_init=self.kernel_init, name=f"dense{i}")(x)
            if self.batch_norm:
                x = nn.BatchNorm(not train, epsilon=self.epsilon, use_scale=self.norm_scale, name=f"norm{i}")(x)
            x = self.activation(x)
        if self.outputs is None:
            return x
        return nn.Dense(self.outputs, kernel_init=self.head_init or self.kernel_init, name="head")(x)
