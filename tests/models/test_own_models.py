"""A wrapped model computes what it computes without metajax, or is refused by the layer's name."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metajax as mj
from tests.helpers import KEY, assert_close, distance, head_of, maml_by_hand, meta_gradient, padded, random_episode

EPISODE = random_episode((4,))
X = EPISODE.support.x


def linen(function):
    """A module from a function of `(module, x, train)`."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return function(self, x, train)

    return Net()


def answers(model, x=X, support=EPISODE.support, **options):
    """With no inner step, so that only the statistics come from the support set."""
    learner, support = mj.maml(model, steps=0, **options), mj.Batch(*support)
    params = learner.init(KEY, mj.Episode(support, support))
    state = learner.init_state and learner.init_state(params, mj.Episode(support, support))
    return learner.predict(learner.adapt(params, support, KEY, state=state), x)


def standardised(h):
    return (h - h.mean(0)) / np.sqrt(h.var(0) + 1e-5)


class Twice(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(jnp.exp(self.norm(x)))


def test_a_norm_that_is_called_twice_has_statistics_for_each_call():
    assert_close(answers(Twice(), X[:2]), standardised(np.exp(standardised(X)))[:2])


def test_a_norm_shared_by_the_steps_of_a_recurrence_has_statistics_for_each_step():
    def recurrence(module, x, train):
        def step(norm, h, _):
            return jnp.exp(norm(h) / 2), None

        scan = nn.scan(
            step, variable_broadcast="params", variable_carry="batch_stats", split_rngs={"params": False}, length=3
        )
        return scan(nn.BatchNorm(not train), x, None)[0]

    expected = X
    for _ in range(3):
        expected = np.exp(standardised(expected) / 2)
    assert_close(answers(linen(recurrence), X[:2]), expected[:2])


class Stack(nnx.Module):
    def __init__(self, remat):
        self.remat = remat
        self.layers = nnx.vmap(lambda key: nnx.BatchNorm(4, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))

    def __call__(self, x):
        def step(h, layer):
            return jnp.exp(layer(h) / 2)

        return nnx.scan(nnx.remat(step) if self.remat else step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, self.layers
        )


@pytest.mark.parametrize("remat", [False, True])
def test_nnx_norms_under_scan_and_remat(remat):
    assert_close(answers(Stack(remat), X[:2]), Stack(remat)(X)[:2])
    assert_close(answers(Stack(remat), X[:2], padded(EPISODE.support)), Stack(remat)(X)[:2])


class Masked(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x, mask=x < 1)


class LinenMasked(nn.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x, False, mask=x < 1)


@pytest.mark.parametrize("model", [Masked(4, rngs=nnx.Rngs(0)), LinenMasked()], ids=["nnx", "linen"])
def test_a_subclass_of_batch_norm_keeps_its_own_code_and_mask(model):
    expected = 2 * (X - X.mean(0, where=X < 1)) / np.sqrt(X.var(0, where=X < 1) + 1e-5)
    assert_close(answers(model, X[:2]), expected[:2])


def test_a_norm_over_a_mapped_batch_axis():
    mapped = nn.vmap(nn.BatchNorm, {"params": None, "batch_stats": None}, {"params": False}, axis_name="rows")
    model = linen(lambda module, x, train: mapped(not train, axis_name="rows")(x))
    assert_close(answers(model, X[:2], padded(EPISODE.support)), standardised(X)[:2])


def test_padding_is_refused_where_a_norm_cannot_tell_the_rows_apart():
    folded = linen(lambda module, x, train: nn.BatchNorm(not train)(x.reshape(-1, 2)).reshape(-1, 4))
    assert_close(answers(folded, X, padded(EPISODE.support)), standardised(X.reshape(-1, 2)).reshape(-1, 4))
    towers = linen(lambda module, x, train: nn.BatchNorm(not train, name="both")(jnp.vstack([x, -x]))[: len(x)])
    with pytest.raises(mj.InputError, match="batch norm both does not have the examples along its first axis"):
        answers(towers, X, padded(EPISODE.support))


def test_a_norm_in_a_branch_is_refused_by_name():
    def branching(module, x, train):
        norm = nn.BatchNorm(not train, name="maybe")
        return nn.cond(x.sum() > 0, lambda norm, x: norm(x), lambda norm, x: -norm(x), norm, x)

    with pytest.raises(mj.InputError, match="maybe is inside a cond"):
        answers(linen(branching))


@pytest.mark.parametrize("stream", ["dropout", "noise"])
@pytest.mark.parametrize("lift", ["scan", "vmap"])
def test_lifted_dropout_has_a_mask_for_each_step(lift, stream):
    def drop(module, carry, x):
        return carry, nn.Dropout(0.5, rng_collection=stream, deterministic=False)(x)

    def lifted(module, x, train):
        options = {"split_rngs": {stream: True, "params": False}, "variable_axes": {}}
        return getattr(nn, lift)(drop, **options)(module, jnp.zeros(2), jnp.stack([x, x]))[1]

    first, second = mj.as_network(linen(lifted)).apply({}, X, key=KEY)[0]
    assert distance(first, second) > 1


class Noisy(nnx.Module):
    def __init__(self):
        self.dropout, self.deterministic = nnx.Dropout(0.5), False

    def __call__(self, x, rngs):
        return self.dropout(x, rngs=rngs) + (0 if self.deterministic else jax.random.normal(rngs.noise(), x.shape))


class LinenNoisy(nn.Module):
    deterministic: bool = False

    def __call__(self, x):
        return x if self.deterministic else x + jax.random.normal(self.make_rng("noise"), x.shape)


@pytest.mark.parametrize("model", [Noisy(), LinenNoisy()], ids=["nnx", "linen"])
def test_a_models_own_noise_is_on_in_training_only(model):
    apply = mj.as_network(model).apply
    assert_close(apply({}, X)[0], X)
    assert distance(apply({}, X, key=KEY)[0], apply({}, X, key=jax.random.key(1))[0]) > 1


def test_running_statistics_start_from_those_that_the_model_came_with():
    module = Twice()
    for _ in range(30):
        module(3 * X + 1)
    module.eval()
    assert_close(answers(module, norm="running"), module(X))
    model = linen(lambda module, x, train: nn.BatchNorm(not train)(x))
    variables = {**model.init(KEY, X), "batch_stats": {"BatchNorm_0": {"mean": jnp.ones(4), "var": jnp.full(4, 9.0)}}}
    assert_close(answers(model.bind(variables), norm="running"), (X - 1) / 3)
    learner = mj.protonet(mj.models.tempered(model.bind(variables)), norm="running")
    params = learner.init(KEY, EPISODE)
    assert_close(learner.embed(params, X, learner.init_state(params, EPISODE)), (X - 1) / 3 / 4**0.25)


class OwnNorm(nnx.Module):
    """As PyTorch's, with a count of the batches."""

    def __init__(self):
        self.mean, self.var, self.count = (
            nnx.BatchStat(jnp.zeros(4)),
            nnx.BatchStat(jnp.ones(4)),
            nnx.Variable(jnp.int32(0)),
        )
        self.training = True

    def __call__(self, x):
        if not self.training:
            return (x - self.mean[...]) / jnp.sqrt(self.var[...] + 1e-5)
        self.count[...] += 1
        self.mean[...], self.var[...] = optax.incremental_update(
            (x.mean(0), x.var(0)), (self.mean[...], self.var[...]), 0.01
        )
        return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)


def test_a_home_made_norm_takes_the_support_sets_statistics_and_trains_with_running_ones():
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), OwnNorm())
    assert_close(answers(model, X[:2]), nnx.clone(model)(X)[:2])
    with pytest.raises(mj.InputError, match="padding, which would change layers/1/mean"):
        answers(model, X, padded(EPISODE.support))
    run = mj.train(mj.maml(model, norm="running"), [EPISODE], optax.sgd(0.0), 100, 1, devices=1)
    assert_close(run.state["statistics"]["own state"]["layers/1/mean"], model.layers[0](X).mean(0), atol=1e-3)


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_spectral_norm_has_converged(framework):
    models = {
        "linen": lambda: linen(lambda _, x, train: nn.SpectralNorm(nn.Dense(4, False))(x, update_stats=train)),
        "nnx": lambda: nnx.SpectralNorm(nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)),
        "equinox": lambda: eqx.nn.SpectralNorm(eqx.nn.Linear(4, 4, False, key=KEY), "weight", key=KEY),
    }
    assert np.linalg.norm(answers(models[framework](), jnp.eye(4)), 2) == pytest.approx(1, abs=1e-3)


def test_state_that_cannot_be_held_still_or_kept_is_refused_by_name():
    def centred(module, x, train):
        mean = module.variable("batch_stats", "centre", jnp.zeros, 4)
        mean.value = x.mean(0)
        return x - mean.value

    def random_features(module, x, train):
        return x @ module.variable(
            "constants", "features", lambda: jax.random.normal(module.make_rng(), (4, 3))
        ).value + module.param("b", nn.initializers.zeros, 3)

    with pytest.raises(mj.InputError, match="batch_stats/centre changes with every batch"):
        mj.as_network(linen(centred)).apply({}, X)
    with pytest.raises(mj.InputError, match=r"constants/features is random.*bind"):
        answers(model := linen(random_features))
    variables = model.init(jax.random.key(5), X)
    assert_close(answers(model.bind(variables)), model.apply(variables, X))


class TwoInputs(nn.Module):
    @nn.compact
    def __call__(self, left, right, train=False):
        h = nn.tanh(nn.Dense(4, name="hidden")(left - 2 * right))
        return {"logits": nn.Dense(3, name="last")(h), "features": h}


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"right": b, "left": a}], ids=["tuple", "dict"])
def test_several_inputs_and_outputs(pack):
    def loss(outputs, y):
        return mj.losses.cross_entropy(outputs["logits"], y) + jnp.square(outputs["features"]).mean()

    episode = mj.Episode(*(batch._replace(x=pack(batch.x, batch.x**2)) for batch in EPISODE[:2]))
    learner = mj.maml(TwoInputs(), loss, optax.sgd(0.1), batch_size=6)
    params = learner.init(KEY, episode)
    _, expected = maml_by_hand(lambda w, x: TwoInputs().apply({"params": w}, x, x**2), loss, params, EPISODE)
    assert_close(meta_gradient(learner, params, episode), expected)
    assert head_of(TwoInputs(), episode.support.x) == {"last/kernel", "last/bias"}
    assert not mj.audit(learner, [episode]).failed
    for mistake, message in [(mj.maml(TwoInputs()), "several outputs"), (mj.protonet(TwoInputs()), "with_output")]:
        with pytest.raises(mj.InputError, match=message):
            mistake.loss(mistake.init(KEY, episode), episode, KEY)
    with pytest.raises(mj.InputError, match="arguments left, right"):
        learner.init(KEY, EPISODE)


def precisions(function, *arguments):
    lowered = jax.jit(function).lower(*arguments).as_text().splitlines()
    return {"HIGHEST" in line for line in lowered if "dot_general" in line or "stablehlo.convolution" in line}


def test_a_convolution_keeps_its_precision_in_every_derivative():
    episode = random_episode((5, 5, 8))
    for precision, expected in (("highest", True), (None, False)):
        learner = mj.maml(nn.Sequential([nn.Conv(3, (3, 3), precision=precision), lambda x: x.mean((1, 2))]))
        with jax.default_matmul_precision(None):
            assert precisions(jax.grad(learner.loss, has_aux=True), learner.init(KEY, episode), episode, KEY) == {
                expected
            }


@pytest.mark.parametrize("method", [mj.protonet, mj.ridge, mj.matching, mj.siamese, mj.proto_maml])
def test_distances_and_solves_name_their_precision(method):
    learner = method(mj.PIXELS)
    with jax.default_matmul_precision(None):
        found = precisions(
            lambda p, s: learner.predict(learner.adapt(p, s, KEY), X), learner.init(KEY, EPISODE), EPISODE.support
        )
    assert found == {True}


def test_a_convolution_in_the_models_own_shard_map():
    def convolve(w, x):
        return jax.lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")).mean(1)

    mesh, episode = jax.sharding.Mesh(jax.devices()[:2], ("rows",)), random_episode((5, 2))
    sharded = jax.shard_map(convolve, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    params = jax.random.normal(KEY, (3, 2, 3))
    _, expected = maml_by_hand(convolve, mj.losses.cross_entropy, params, episode)
    assert_close(meta_gradient(mj.maml(mj.Model(None, lambda w, x: sharded(w, x))), params, episode), expected)
