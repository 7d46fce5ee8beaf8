"""A convolution whose derivatives of every order keep a fast lowering on the CPU.

⟨conv(input, kernel), output⟩ is linear in each of its three arguments. Given two of them, its gradient
in the third is the convolution, its input gradient or its kernel gradient, and each one's derivatives are
again those three. So one primitive, told which argument is `unknown`, is closed under differentiation,
and XLA never sees the grouped and transposed convolutions at which its CPU backend is slow.

Layouts: input [batch, *space, in], kernel [*window, in, out], output [batch, *space, out].
"""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metajax.models.ops import banded, winograd

ROLES = ("input", "kernel", "output")
FEW_CHANNELS = 8  # below this, XLA's kernel wastes its vector lanes
MANY_TAPS = 49  # above this, slicing out patches costs more than it saves
WINOGRAD_CHANNELS, WINOGRAD_PRODUCTS = 32, 5e7  # below either, it saves too little to be worth compiling
WINOGRAD_POSITIONS = 32  # for each channel. With fewer, transforming the kernel costs more than is saved
BANDED_TAPS, BANDED_WIDTH, BANDED_CHANNELS = 25, 32, 16  # at least, at most and at most
PART_ROWS, MOST_PARTS = 2_000, 64
CHUNK_BYTES = 1 << 20


class Geometry(NamedTuple):
    """One entry per spatial axis."""

    space: tuple[int, ...]  # of the input
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    @property
    def output_space(self) -> tuple[int, ...]:
        return tuple(
            max(0, (size + low + high - (taps - 1) * gap - 1) // stride + 1)
            for size, taps, stride, (low, high), gap in zip(*self, strict=True)
        )


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def conv(x: Array, kernel: Array, geometry: Geometry, precision: str | None = None) -> Array:
    """The same values as `lax.conv_general_dilated` in a channels-last layout."""
    return conv_p.bind(x, kernel, unknown="output", geometry=geometry, precision=precision)


def patches(x: Array, geometry: Geometry) -> Array:
    """`[batch, *output space, taps * in]`: the inputs under the window at each position."""
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *((*pad, 0) for pad in geometry.padding), (0, 0, 0)])
    if on_cpu():
        x = lax.optimization_barrier(x)  # or XLA repeats the bounds checks of the padding in every slice
    along_each_axis = [
        [slice(tap * gap, tap * gap + (size - 1) * stride + 1, stride) for tap in range(taps)]
        for taps, gap, size, stride in zip(
            geometry.window, geometry.dilation, geometry.output_space, geometry.strides, strict=True
        )
    ]
    return jnp.concatenate([x[:, *tap] for tap in itertools.product(*along_each_axis)], -1)


def chunk_count(examples: int, example_bytes: int, kernel_bytes: int = 0) -> int:
    """The fewest equal chunks that each stay in a core's cache, or else one for each example."""
    most = max(CHUNK_BYTES, 4 * kernel_bytes)  # a wide kernel is read anew for every chunk
    fitting = (n for n in range(1, examples) if examples % n == 0 and examples // n * example_bytes <= most)
    return next(fitting, examples)


def _native(x: Array, kernel: Array, geometry: Geometry) -> Array:
    space = tuple(range(1, x.ndim - 1))
    channels_last = (0, x.ndim - 1, *space)
    layout = lax.ConvDimensionNumbers(channels_last, (x.ndim - 1, x.ndim - 2, *range(len(space))), channels_last)
    return lax.conv_general_dilated(x, kernel, geometry.strides, geometry.padding, None, geometry.dilation, layout)


def in_parts(rows: Array) -> Array:
    """`[parts, rows, width]`. A sum over all the rows at once is so long and narrow that a GPU stands idle."""
    divisors = [parts for parts in range(1, MOST_PARTS + 1) if len(rows) % parts == 0]
    parts = next((parts for parts in divisors if len(rows) <= parts * PART_ROWS), divisors[-1])
    return rows.reshape(parts, -1, rows.shape[-1])


def times_kernel(rows: Array, kernel: Array) -> Array:
    """`rows @ kernel`. On a GPU each part has its own copy of the kernel, whose gradient is then many short sums."""
    if not on_gpu():
        return rows @ kernel
    parts = in_parts(rows)
    return (parts @ jnp.broadcast_to(kernel, (len(parts), *kernel.shape))).reshape(len(rows), -1)


def _by_patches(x: Array, kernel: Array, geometry: Geometry) -> Array:
    rows = patches(x, geometry)
    product = times_kernel(rows.reshape(-1, rows.shape[-1]), kernel.reshape(-1, kernel.shape[-1]))
    return product.reshape(*rows.shape[:-1], -1)


def _solved(convolve: Callable[..., Array], a: Array, b: Array, *, unknown: str, geometry: Geometry) -> Array:
    """Any of the three, from a way to compute the output."""
    wanted = jax.ShapeDtypeStruct(_shape(a, b, unknown, geometry), a.dtype)
    if unknown == "output":
        return convolve(a, b, geometry)
    if unknown == "input":
        return jax.linear_transpose(lambda x: convolve(x, a, geometry), wanted)(b)[0]
    return jax.linear_transpose(lambda kernel: convolve(a, kernel, geometry), wanted)(b)[0]


_by_xla = partial(_solved, _native)


def _suits_winograd(x: Array, outputs: int, geometry: Geometry) -> bool:
    plain = geometry.window == (3, 3) and {*geometry.strides, *geometry.dilation} == {1} and x.dtype.itemsize >= 4
    narrow, wide = sorted((x.shape[-1], outputs))
    large = 9 * x.size * outputs >= WINOGRAD_PRODUCTS and math.prod(x.shape[:-1]) >= WINOGRAD_POSITIONS * wide
    return plain and narrow >= WINOGRAD_CHANNELS and large


def _suits_bands(a: Array, b: Array, unknown: str, geometry: Geometry) -> bool:
    kernel = _shape(a, b, unknown, geometry) if unknown == "kernel" else (a if unknown == "input" else b).shape
    narrow, wide = sorted(kernel[-2:])
    plain = len(geometry.window) == 2 and {*geometry.strides, *geometry.dilation} == {1}
    small = narrow < FEW_CHANNELS and wide <= BANDED_CHANNELS and geometry.space[-1] <= BANDED_WIDTH
    return plain and small and math.prod(geometry.window) >= BANDED_TAPS


def _in_chunks(x: Array, geometry: Geometry, copies: int, *others: Array) -> list[Array]:
    """With a leading axis over chunks that stay in cache when each position is copied `copies` times."""
    position = x.shape[-1] * x.dtype.itemsize
    kernel_bytes = math.prod(geometry.window) * x.shape[-1] * position  # about as many outputs as inputs
    count = chunk_count(len(x), copies * math.prod(geometry.output_space) * position, kernel_bytes)
    return [a.reshape(count, -1, *a.shape[1:]) for a in (x, *others)]


def _output(x: Array, kernel: Array, geometry: Geometry) -> Array:
    if _suits_winograd(x, kernel.shape[-1], geometry):
        convolve = partial(winograd.convolve, kernel=winograd.transformed(kernel), padding=geometry.padding)
        return lax.map(convolve, *_in_chunks(x, geometry, winograd.COPIES)).reshape(
            _shape(x, kernel, "output", geometry)
        )
    if x.shape[-1] < FEW_CHANNELS and math.prod(geometry.window) < MANY_TAPS:
        return _by_patches(x, kernel, geometry)
    # The barrier keeps XLA from folding a transpose into the convolution, which leaves its fast kernel.
    return _native(x, lax.optimization_barrier(kernel), geometry)


def _input(kernel: Array, g: Array, geometry: Geometry) -> Array:
    if max(geometry.strides) > 1:  # XLA would multiply by the zeros between the strides
        rows = g.reshape(-1, g.shape[-1]) @ kernel.reshape(-1, g.shape[-1]).T
        x = jax.ShapeDtypeStruct(_shape(kernel, g, "input", geometry), g.dtype)
        return jax.linear_transpose(lambda x: patches(x, geometry), x)(rows.reshape(*g.shape[:-1], -1))[0]
    padding = tuple(
        ((taps - 1) * gap - low, (taps - 1) * gap - high)
        for _, taps, _, (low, high), gap in zip(*geometry, strict=True)
    )
    flipped = jnp.flip(kernel, range(kernel.ndim - 2)).swapaxes(-1, -2)
    return _output(g, flipped, geometry._replace(space=geometry.output_space, padding=padding))


def _kernel(x: Array, g: Array, geometry: Geometry) -> Array:
    kernel = jax.ShapeDtypeStruct(_shape(x, g, "kernel", geometry), x.dtype)

    def summed(product: Callable[[Array, Array], Any], copies: int) -> Any:
        def add(total: Any, chunk: list[Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, product(*chunk)), None

        chunks = _in_chunks(x, geometry, copies, g)
        if len(chunks[0]) == 1:
            return product(x, g)
        return lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(product, x, g)), chunks)[0]

    def by_patches(x: Array, g: Array) -> Array:
        rows = patches(x, geometry)
        rows, g = rows.reshape(-1, rows.shape[-1]), g.reshape(-1, g.shape[-1])
        # The product is fastest with the narrower operand transposed.
        return rows.T @ g if rows.shape[1] < g.shape[1] else lax.optimization_barrier(g.T @ rows).T

    def by_winograd(x: Array, g: Array) -> Any:
        convolve = partial(winograd.convolve, x, padding=geometry.padding)
        return jax.linear_transpose(convolve, jax.eval_shape(winograd.transformed, kernel))(g)[0]

    if _suits_winograd(x, g.shape[-1], geometry):
        return jax.linear_transpose(winograd.transformed, kernel)(summed(by_winograd, winograd.COPIES))[0]
    return summed(by_patches, math.prod(geometry.window)).reshape(kernel.shape)


def _on_cpu(a: Array, b: Array, *, unknown: str, geometry: Geometry) -> Array:
    if math.prod(geometry.window) > MANY_TAPS or 0 in (a.size, b.size, *geometry.output_space):
        return _by_xla(a, b, unknown=unknown, geometry=geometry)
    if _suits_bands(a, b, unknown, geometry):
        return _solved(
            lambda x, k, _: banded.convolve(x, k, geometry.padding), a, b, unknown=unknown, geometry=geometry
        )
    return {"input": _input, "kernel": _kernel, "output": _output}[unknown](a, b, geometry)


def _shape(a: Any, b: Any, unknown: str, geometry: Geometry) -> tuple[int, ...]:
    if unknown == "output":
        return (a.shape[0], *geometry.output_space, b.shape[-1])
    if unknown == "input":
        return (b.shape[0], *geometry.space, a.shape[-2])
    return (*geometry.window, a.shape[-1], b.shape[-1])


def _transpose(operand: int, cotangent: Array, *operands: Array, unknown: str, **params: Any) -> Array:
    known = [role for role in ROLES if role != unknown]
    values = {unknown: cotangent, known[1 - operand]: operands[1 - operand]}
    arguments = [values[role] for role in ROLES if role in values]
    return conv_p.bind(*arguments, unknown=known[operand], **params)


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    bind = partial(conv_p.bind, **params)
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def with_operands(values: dict[int, Array]) -> Array:
        return bind(*(values.get(i, operands[i]) for i in range(2)))

    examples = {"output": 0, "input": 1}.get(params["unknown"])
    if list(mapped) == [examples]:  # one kernel for all: the tasks are only a larger batch
        (stacked,) = mapped.values()
        result = with_operands({i: a.reshape(-1, *a.shape[2:]) for i, a in mapped.items()})
        return result.reshape(*stacked.shape[:2], *result.shape[1:]), 0
    if on_cpu():
        return lax.map(with_operands, mapped), 0
    # On a GPU, one batched matrix product beats both a grouped convolution and a loop over the tasks.
    convolve = _by_patches if on_gpu() else _native
    return jax.vmap(partial(_at_precision(partial(_solved, convolve)), **params), axes)(*operands), 0


def _at_precision(lowering: Callable[..., Array]) -> Callable[..., Array]:
    """Every product that stands in for a convolution has the precision that the model named."""

    def lower(a: Array, b: Array, *, precision: str | None, **params: Any) -> Array:
        with jax.default_matmul_precision(precision) if precision else nullcontext():
            return lowering(a, b, **params)

    return lower


conv_p = Primitive("metajax_conv")
conv_p.def_impl(_at_precision(_on_cpu))
conv_p.def_abstract_eval(lambda a, b, precision, **params: a.update(shape=_shape(a, b, **params), weak_type=False))
ad.defbilinear(conv_p, partial(_transpose, 0), partial(_transpose, 1))
batching.primitive_batchers[conv_p] = _batch
mlir.register_lowering(conv_p, mlir.lower_fun(_at_precision(_by_xla), multiple_results=False))
mlir.register_lowering(conv_p, mlir.lower_fun(_at_precision(_on_cpu), multiple_results=False), platform="cpu")
