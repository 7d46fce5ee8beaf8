"""What holds for every learner. A new method adds one line to LEARNERS."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.core.learner import given
from metajax.training import audit
from tests.helpers import (
    KEY,
    assert_close,
    assert_identical,
    assert_matches_finite_differences,
    blobs,
    padded,
    random_episode,
    smooth_net,
    stack,
)
from tests.methods.tiny_language_model import Synonyms, prompted


class Case(NamedTuple):
    make: object
    exact: bool = True  # whether its meta-gradient is the derivative of its loss
    optimizer: object = optax.adam(1e-2)
    shape: tuple = (6,)  # of an example
    data: object = functools.partial(blobs, classes=100)
    steps: int = 400
    tasks_per_step: int = 8
    tasks: object = None  # a source with fixed labels, in place of the classes of `data`

    def episode(self, seed=0):
        if self.tasks:
            return jax.jit(self.tasks.sample)(jax.random.key(seed))
        return random_episode(self.shape, seed=seed)._replace(classes=jnp.array([4, 0, 2]))


class Lines:
    def sample(self, key):
        x, slope = jnp.split(jax.random.normal(key, (13, 2), jnp.float32), [12])
        y = 3 + x @ slope.T
        return mj.Episode(mj.Batch(x[:6], y[:6]), mj.Batch(x[6:], y[6:]))


class Ciphers:
    """Each token of six stands for the one that follows it by the task's own shift."""

    def sample(self, key):
        x = jax.random.randint(key, (13, 4), 0, 6, jnp.int32)
        y = (x + x[12, 0]) % 6
        return mj.Episode(mj.Batch(x[:6], y[:6]), mj.Batch(x[6:12], y[6:12]))


def class_weighted(logits, y):
    weights = jnp.array([1.0, 2.0, 3.0])[y]
    return (weights * optax.softmax_cross_entropy_with_integer_labels(logits, y)).sum() / weights.sum()


def blob_pictures():
    classes = blobs(classes=100).all
    return mj.data.from_arrays(np.tile(classes.x[:, None, None], (1, 3, 3, 1)), classes.labels)


def dashes(classes=60, examples=8):
    """A class is a pattern of level dashes, among upright ones that are noise: there are parts to ignore."""
    random, x = np.random.default_rng(0), np.zeros((classes, examples, 24, 24, 1), "float32")
    for drawings in x:
        for row, column in random.integers(2, 18, (3, 2)):
            drawings[:, row + 2, column : column + 5] = 1
        for drawing in drawings:
            for row, column in random.integers(0, 17, (8, 2)):
                drawing[row : row + 8, column + 3] = 1
    return mj.data.from_arrays(np.concatenate(x), np.arange(classes).repeat(examples))


def jitter(key, x):
    return x + 0.1 * jax.random.normal(key, x.shape, jnp.float32)


NET, EMBEDDING = smooth_net(batch_norm=True), smooth_net(None, batch_norm=True)
SGD = optax.sgd(0.5)
CONVOLUTIONAL = nn.Sequential([nn.Conv(8, (2, 2)), nn.BatchNorm(False), nn.tanh, lambda x: x.mean((1, 2)), nn.Dense(3)])
LEARNERS = {
    "maml": Case(lambda: mj.maml(NET, inner=SGD, steps=2)),
    "maml, mini-batches": Case(lambda: mj.maml(NET, inner=optax.sgd(0.3, momentum=0.5), steps=3, batch_size=4)),
    "maml, running": Case(lambda: mj.maml(NET, inner=SGD, steps=2, norm="running")),
    "maml, transductive": Case(lambda: mj.maml(NET, inner=SGD, steps=2, norm="transductive")),
    "fomaml": Case(lambda: mj.fomaml(NET, inner=SGD, steps=2), exact=False),
    "reptile": Case(
        lambda: mj.reptile(NET, inner=optax.adam(0.03, b1=0.0), steps=8, batch_size=4, carry_inner_state=True),
        exact=False,
        optimizer=optax.sgd(0.5),
    ),
    "meta-sgd": Case(lambda: mj.meta_sgd(NET, rate=0.5)),
    "meta-curvature": Case(lambda: mj.meta_curvature(NET, inner=SGD, steps=2)),
    "cavia": Case(lambda: mj.cavia(mj.models.MLP(3, ()), inner=SGD, steps=2, context=16, features=EMBEDDING)),
    "anil": Case(lambda: mj.anil(NET, inner=SGD, steps=3)),
    "boil": Case(lambda: mj.boil(NET, inner=SGD, steps=3)),
    "low-rank": Case(lambda: mj.maml(NET, inner=SGD, steps=3, adapt=mj.adapters.low_rank(2))),
    "maml-plus-plus": Case(lambda: mj.maml_plus_plus(NET, rate=0.5, steps=2, anneal_steps=50)),
    "imaml": Case(lambda: mj.imaml(NET, inner=optax.sgd(0.3), steps=8, proximal=1.0), exact=False),
    "meta-lstm": Case(lambda: mj.meta_lstm(NET, rate=0.5, steps=2, hidden=3), exact=False),
    "protonet": Case(lambda: mj.protonet(EMBEDDING, ways=3)),
    "protonet, transductive": Case(lambda: mj.protonet(EMBEDDING, ways=3, norm="transductive")),
    "matching": Case(lambda: mj.matching(EMBEDDING, ways=3, norm="running", fine_tune=optax.sgd(0.01))),
    "matching, full context": Case(lambda: mj.matching(EMBEDDING, ways=3, full_context=True)),
    "siamese": Case(lambda: mj.siamese(EMBEDDING, ways=3)),
    "siamese, contrastive": Case(lambda: mj.siamese(EMBEDDING, "contrastive", ways=3)),
    "siamese, triplet": Case(lambda: mj.siamese(EMBEDDING, "triplet", ways=3)),
    "ridge": Case(lambda: mj.ridge(EMBEDDING, ways=3)),
    "svm": Case(lambda: mj.svm(EMBEDDING, ways=3)),
    "relation": Case(lambda: mj.relation(EMBEDDING, smooth_net(1, batch_norm=True), ways=3)),
    "relation, transductive": Case(
        lambda: mj.relation(EMBEDDING, smooth_net(1, batch_norm=True), ways=3, norm="transductive")
    ),
    "alpha-tim": Case(lambda: mj.alpha_tim(EMBEDDING, 2, optax.sgd(0.02), 3, ways=3)),
    "proto-maml": Case(lambda: mj.proto_maml(EMBEDDING, steps=2, ways=3), exact=False),
    "meta-transfer": Case(lambda: mj.meta_transfer(EMBEDDING, 3, SGD, 3)),
    "simple-shot": Case(lambda: mj.simple_shot(EMBEDDING, 100, ways=3)),
    "baseline-plus-plus": Case(lambda: mj.baseline_plus_plus(EMBEDDING, 100, steps=3, ways=3)),
    "fine-tune": Case(lambda: mj.fine_tune(EMBEDDING, 100, 3, SGD, 10)),
    "multi-task": Case(lambda: mj.multi_task(EMBEDDING, 100, 3, SGD, 10)),
    "in-context": Case(
        lambda: mj.in_context(EMBEDDING, ways=3, layers=2, width=16, heads=2), optimizer=optax.adam(5e-3)
    ),
    "prompted": Case(prompted, tasks=Synonyms(), steps=150),
    "parts": Case(
        lambda: mj.parts(4, ways=3),
        optimizer=optax.adam(0.05),
        shape=(24, 24, 1),
        data=dashes,
        steps=100,
        tasks_per_step=1,
    ),
    "maml, regression": Case(
        lambda: mj.maml(smooth_net(1, batch_norm=True), mj.losses.mse, optax.sgd(0.05), 2), tasks=Lines()
    ),
    "maml, tokens": Case(
        lambda: mj.maml(nn.Sequential([nn.Embed(6, 8), nn.Dense(6)]), inner=SGD, steps=2), tasks=Ciphers()
    ),
    "maml, class weights": Case(lambda: mj.maml(NET, class_weighted, SGD, 2)),
    "maml, convolutional": Case(
        lambda: mj.maml(CONVOLUTIONAL, inner=SGD, steps=2), shape=(3, 3, 6), data=blob_pictures
    ),
    "protonet, enlarged": Case(lambda: mj.augment.enlarged(mj.protonet(EMBEDDING, ways=3, norm="running"), jitter, 2)),
}

pytestmark = pytest.mark.parametrize("name", LEARNERS)


class Built(NamedTuple):
    learner: mj.Learner
    params: object
    state: object
    gradient: object  # (episode, key) -> (grads, aux)
    predict: object  # (support, x) -> outputs


@functools.cache
def built(name):
    learner = LEARNERS[name].make()
    params = jax.jit(learner.init)(KEY, LEARNERS[name].episode())
    gradient = jax.jit(lambda episode, key: jax.grad(learner.loss, has_aux=True)(params, episode, key))
    state = learner.init_state and jax.jit(learner.init_state)(params, LEARNERS[name].episode())
    predict = jax.jit(lambda support, x: learner.predict(learner.adapt(params, support, KEY, **given(state=state)), x))
    return Built(learner, params, state, gradient, predict)


def test_the_meta_gradient_is_finite_and_replays(name):
    _, params, _, gradient, _ = built(name)
    grads, aux = gradient(LEARNERS[name].episode(), KEY)
    assert jax.tree.map(jnp.shape, grads) == jax.tree.map(jnp.shape, params)
    assert 0 < optax.tree.norm(grads) < np.inf
    assert 0 <= aux.metrics["mse"] < np.inf if "regression" in name else 0 <= aux.metrics["accuracy"] <= 1
    (assert_identical if jax.default_backend() == "cpu" else assert_close)(
        gradient(LEARNERS[name].episode(), KEY), (grads, aux)
    )


def test_an_exact_meta_gradient_matches_finite_differences_and_no_other_does(name):
    (learner, params, *_), case = built(name), LEARNERS[name]
    assert learner.exact == case.exact
    assert audit.exact_gradient(learner._replace(exact=True), params, case.episode(), None, 1e-6).passed == case.exact
    # The audit needs one direction to agree. These networks are smooth, so all must; frozen weights have no slope.
    if case.exact and name != "meta-transfer":
        with jax.enable_x64():
            assert_matches_finite_differences(case.make(), case.episode())


def test_queries_inform_each_other_only_if_transductive(name):
    learner, params, state, _, predict = built(name)
    finding = audit.independent_queries(learner._replace(transductive=False), params, LEARNERS[name].episode(), state)
    assert finding.passed != learner.transductive
    if not learner.transductive:
        support, query, _ = LEARNERS[name].episode()
        assert_close(predict(support, query.x[:1])[0], predict(support, query.x)[0], atol=1e-4)


def test_adapting_leaves_no_trace(name):
    learner, params, state, *_ = built(name)
    assert audit.stateless_evaluation(learner, params, LEARNERS[name].episode(), state).passed


def test_padding_changes_nothing(name):
    *_, gradient, predict = built(name)
    support, query, _ = episode = LEARNERS[name].episode()
    with_padding = episode._replace(support=padded(support), query=padded(query))
    assert_close(gradient(with_padding, KEY), gradient(episode, KEY), 1e-3, 1e-4)
    assert_close(predict(padded(support), query.x), predict(support, query.x), atol=1e-4)


def test_a_class_is_hidden_if_it_is_absent_from_an_episode_that_owns_its_labels(name):
    support, query, _ = LEARNERS[name].episode()
    if support.ways is None:
        assert built(name).predict(support._replace(mask=jnp.arange(6) == 0), query.x).min() > -1e6
        return
    outputs = built(name).predict(support._replace(mask=support.y != 1), query.x)
    assert_identical(jax.nn.softmax(outputs)[:, 1], jnp.zeros(len(query.x)))


def test_devices_and_micro_batches_agree_with_a_plain_loop(name):
    learner, params, _, gradient, _ = built(name)
    episodes = [LEARNERS[name].episode(seed=seed) for seed in range(5)]
    each = [gradient(episode, jax.random.fold_in(KEY, i)) for i, episode in enumerate(episodes)]
    expected, expected_aux = jax.tree.map(lambda a: a.mean(0), stack(each))
    for layout in ({"devices": 1, "micro_batch": 2}, {"devices": min(4, jax.device_count())}):
        grads, aux = mj.meta_grad(learner, **layout)(params, stack(episodes), KEY)
        assert_close((grads, aux.state), (expected, expected_aux.state), 1e-3, 1e-4)
        assert_close({name: aux.metrics[name] for name in expected_aux.metrics}, expected_aux.metrics, 1e-3, 1e-4)


def test_learns(name):
    learner, data = built(name).learner, (case := LEARNERS[name]).data()
    train, test = (case.tasks or mj.data.episodes(split, 3, 2, 4) for split in (data.train, data.test))
    run = mj.train(learner, train, case.optimizer, case.steps, case.tasks_per_step, devices=1)
    untrained = mj.evaluate(learner, built(name).params, test, 200, state=run.state, devices=1)
    before = jax.tree.map(np.array, (run.params, run.state))
    score = mj.evaluate(learner, run.params, test, episodes=200, state=run.state, devices=1)
    if score.higher_is_better:
        assert score.mean > max(0.6, untrained.mean + 0.05)  # chance is 1/3 or less
    else:
        assert score.mean < untrained.mean / 2
    assert score.transductive == learner.transductive
    assert_identical((run.params, run.state), before)
