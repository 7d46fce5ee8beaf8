import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from jax import lax

import metajax as mj
from metajax.core.tracing import primitives
from metajax.models.ops import conv
from tests.helpers import KEY, LINEAR, assert_close, blobs, random_episode, smooth_net, stack


def normal(*shapes):
    random = np.random.default_rng(0)
    return tuple(jnp.asarray(random.normal(size=shape)) for shape in shapes)


def derivatives(function, arguments):
    """The value, and the first and second derivatives of a non-linear function of it."""
    gradient = jax.grad(lambda arguments: jnp.sin(function(*arguments)).sum())
    second = jax.grad(lambda arguments: optax.tree.norm(gradient(arguments), squared=True))
    return jax.jit(lambda a: (function(*a), gradient(a), second(a), jax.jvp(gradient, (a,), (a,))[1]))(arguments)


def assert_same_when_tuned(function, arguments, gone):
    assert gone not in primitives(mj.tuned(function), *arguments)
    assert_close(derivatives(mj.tuned(function), arguments), derivatives(function, arguments), 1e-8, 1e-8)


def between(low, high):
    return st.integers(low, high)


AXIS = st.tuples(between(4, 9), between(1, 4), between(1, 3), st.tuples(between(-1, 3), between(0, 3)), between(1, 2))


@settings(max_examples=40)
@given(st.lists(AXIS, min_size=1, max_size=2), between(1, 3), st.sampled_from([1, 3, 9]), st.sampled_from([2, 10]))
def test_convolution_matches_xla(axes, batch, inputs, outputs):
    geometry = conv.Geometry(*zip(*axes, strict=True))
    assume(min(geometry.output_space) > 0)

    def function(x, kernel):  # channels first, which is not the primitive's own layout
        return lax.conv_general_dilated(x, kernel, geometry.strides, geometry.padding, None, geometry.dilation)

    with jax.enable_x64():
        arguments = normal((batch, inputs, *geometry.space), (outputs, inputs, *geometry.window))
        assert_same_when_tuned(function, arguments, "conv_general_dilated")


def same_conv(x, kernel):
    space = "DHW"[5 - x.ndim :]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(x, kernel, (1,) * len(space), "SAME", dimension_numbers=layout)


@pytest.mark.parametrize(
    "shapes",
    [((7, 30, 30, 8), (3, 3, 8, 4)), ((2, 9, 9, 2), (8, 8, 2, 3)), ((2, 4, 4, 4, 2), (2, 3, 2, 2, 3))],
    ids=["chunked", "many taps", "three axes"],
)
def test_other_lowerings(shapes, float64):
    assert_same_when_tuned(same_conv, normal(*shapes), "conv_general_dilated")


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (2, 0)])
def test_vmap(axes, float64):
    shapes = [[2, 5, 5, 3], [3, 3, 3, 4]]
    for shape, axis in zip(shapes, axes, strict=True):
        if axis is not None:
            shape.insert(axis, 3)
    arguments = normal(*shapes)
    ours, theirs = (jax.vmap(lambda *a, f=f: derivatives(f, a), axes) for f in (mj.tuned(same_conv), same_conv))
    assert_close(ours(*arguments), theirs(*arguments), 1e-8, 1e-8)


@example((5, 7), (2, 2), (2, 2), True)
@example((8, 7), (2, 3), (2, 3), False)
@given(st.tuples(between(4, 9), between(4, 9)), *[st.tuples(between(1, 3), between(1, 3))] * 2, st.booleans())
def test_pooling_matches_xla_even_on_ties(space, window, strides, same):
    def function(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, *window, 1), (1, *strides, 1), "SAME" if same else "VALID")

    x = jnp.round(*normal((2, *space, 3)))
    assert "reduce_window_max" not in primitives(mj.tuned(function), x)
    ours, theirs = (jax.value_and_grad(lambda x, f=f: jnp.sin(f(x)).sum()) for f in (mj.tuned(function), function))
    assert_close(jax.jit(ours)(x), jax.jit(theirs)(x))


def test_rewrites_inside_control_flow_and_runs_eagerly(float64):
    def function(x, kernel):
        block = jax.checkpoint(lambda x: lax.cond(x.sum() > 0, same_conv, lambda x, k: -same_conv(x, k), x, kernel))
        return lax.scan(lambda x, _: (jax.jit(block)(x) / 9, None), x, length=2)[0]

    arguments = normal((2, 4, 4, 3), (3, 3, 3, 3))
    assert_same_when_tuned(function, arguments, "conv_general_dilated")
    with jax.disable_jit():
        assert_close(mj.tuned(same_conv)(*arguments), same_conv(*arguments))


def test_grouped_convolutions_keep_xla():
    def grouped(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", feature_group_count=2)

    assert "conv_general_dilated" in primitives(mj.tuned(grouped), *normal((1, 4, 5), (4, 2, 3)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_training_step_lowers_for_accelerators(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    learner = mj.maml(mj.models.in_bfloat16(mj.models.Conv4(2, 8)), steps=2)
    tasks = mj.data.episodes(
        mj.data.from_arrays(np.arange(4, dtype=np.uint8).repeat(256).reshape(4, 16, 16, 1), [0, 0, 1, 1]).all, 2
    )
    trainer = mj.trainer(learner, tasks, optax.adam(1e-3), 2, devices=1, micro_batch=2)
    step = jax.export.export(jax.jit(lambda: trainer.step(trainer.init(KEY))[0].params), platforms=[platform])
    module = step().mlir_module()
    assert "bf16" in module
    groups = set(re.findall(r"(?:feature|batch)_group_count = (\d+)", module))
    assert (groups <= {"1"}) == (platform == "cuda")  # a GPU is slow at grouped convolutions


@pytest.mark.parametrize(("accelerator", "height"), [("gpu", 9), ("gpu", 8), ("tpu", 8)])
def test_the_accelerators_way_gives_the_same_meta_gradient(accelerator, height, monkeypatch):
    monkeypatch.setattr(conv, "PART_ROWS", 10)
    episodes = stack([random_episode((height, 8, 2), 3, 1, 1, seed) for seed in range(2)])

    def gradient(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        learner = mj.maml(mj.models.Conv4(3, (8, 4)), steps=2)
        params = jax.jit(learner.init)(KEY, jax.tree.map(lambda a: a[0], episodes))
        return mj.meta_grad(learner, devices=1, micro_batch=2)(params, episodes, KEY)[0]

    assert_close(gradient(accelerator), gradient("cpu"), 1e-3, 1e-4)


def test_bfloat16_rounds_only_the_products_and_learns_as_well():
    (x, w), scores = normal((5, 300), (300,)), []
    rounded = [np.asarray(a.astype(jnp.bfloat16), np.float64) for a in (x, w)]
    with jax.default_matmul_precision(None):
        assert_close(mj.models.in_bfloat16(LINEAR).apply(w, x)[0], rounded[0] @ rounded[1])
    train, test = (mj.data.episodes(split, 3, 2, 4) for split in (blobs(100).train, blobs(100).test))
    for model in (smooth_net(), mj.models.in_bfloat16(smooth_net())):
        run = mj.train(learner := mj.maml(model, inner=optax.sgd(0.5)), train, optax.adam(1e-2), 300, 8, devices=1)
        assert {leaf.dtype for leaf in jax.tree.leaves(run.params)} == {np.dtype("float32")}
        scores.append(mj.evaluate(learner, run.params, test, 300, devices=1).mean)
    assert scores[0] > 0.7
    assert abs(scores[0] - scores[1]) < 0.02


def test_inside_a_users_own_shard_map():
    x, kernel = normal((4, 5, 5, 3), (3, 3, 3, 2))
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    gradient = jax.grad(lambda kernel, x: jnp.sin(mj.tuned(same_conv)(x, kernel)).sum())
    sharded = jax.shard_map(gradient, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    assert_close(jax.jit(sharded)(kernel, x), gradient(kernel, x), atol=1e-4)


@pytest.mark.parametrize(("space", "padding"), [((6, 7), "SAME"), ((5, 8), "VALID"), ((7, 4), ((3, 0), (-1, 2)))])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators keep their own kernels")
def test_winograd_matches_xla(space, padding, float64, monkeypatch):
    always = {"WINOGRAD_CHANNELS": 1, "WINOGRAD_PRODUCTS": 1, "WINOGRAD_POSITIONS": 0}
    for name, value in (always | {"CHUNK_BYTES": 2 * 42 * 4 * 3 * 8}).items():
        monkeypatch.setattr(conv, name, value)

    def function(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def with_gradients(function):
        return jax.jit(jax.value_and_grad(lambda arguments: jnp.sin(function(*arguments)).sum()))

    arguments = normal((4, *space, 3), (3, 3, 3, 2))
    assert with_gradients(mj.tuned(function)).lower(arguments).as_text().count("dot_general") == 3 * 16
    assert_close(with_gradients(mj.tuned(function))(arguments), with_gradients(function)(arguments), 1e-9, 1e-9)
