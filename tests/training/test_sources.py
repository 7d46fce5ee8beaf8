"""Every source gives the episodes that it appears to give, through any wrapper."""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, assert_identical, blobs, random_episode, smooth_net

# With SGD at rate 1, its parameter adds up each step's mean task.
ADDING = mj.Learner(
    init=lambda key, task: 0.0,
    loss=lambda params, task, key: (-params * task["value"], mj.Aux({})),
    test=lambda params, task, key: {"value": task["value"]},
    score=mj.Metric("value", higher_is_better=True),
)
VALUES = [{"value": np.float32(i * i)} for i in range(7)]


def total(tasks, steps, **options):
    return mj.train(ADDING, tasks, optax.sgd(1.0), steps, 2, log_every=3, **options)


def data_loader(items):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    return torch.utils.data.DataLoader(items, batch_size=None)


def tf_data(items):
    tf = pytest.importorskip("tensorflow", reason="needs TensorFlow")
    return tf.data.Dataset.from_tensor_slices(jax.tree.map(lambda *leaves: np.stack(leaves), *items))


def grain_data(items):
    return pytest.importorskip("grain", reason="needs Grain").MapDataset.source(items).to_iter_dataset()


@pytest.mark.parametrize("kind", [list, data_loader, tf_data, grain_data])
def test_an_iterable_is_gone_through_in_order_again_and_again_and_resumes(kind, tmp_path):
    total(kind(VALUES), 4, folder=tmp_path)
    expected = sum((i % 7) ** 2 for i in range(2 * 9)) / 2
    assert total(kind(VALUES), 9, folder=tmp_path).params == expected
    assert mj.evaluate(ADDING, 0.0, kind(VALUES)).values.tolist() == [i * i for i in range(7)]

    episodes = [jax.device_get(random_episode(ways=2, seed=seed)) for seed in range(3)]
    learner = mj.maml(smooth_net(5))  # it needs the episodes' own ways to hide its spare outputs
    params = learner.init(KEY, episodes[0])
    assert_close(*(mj.evaluate(learner, params, tasks).values for tasks in (kind(episodes), mj.data.Listed(episodes))))


def test_a_generator_is_read_no_further_than_needed_and_validates_on_the_same_episodes():
    numbers = ({"value": np.float32(i)} for i in itertools.count())
    run = total(
        numbers,
        100,
        validation=({"value": float(i)} for i in itertools.count()),
        validate_every=40,
        validation_episodes=5,
    )
    assert (run.last.params, next(numbers)["value"]) == (sum(range(200)) / 2, 200)
    assert [line["val_value"] for line in run.history if "val_value" in line] == [2, 2, 2]
    assert mj.evaluate(ADDING, 0.0, numbers, 230).values.tolist() == list(range(201, 431))


def test_a_generator_that_ends_or_fails_loses_nothing(tmp_path):
    with pytest.warns(UserWarning, match="ran out after 3 of 9 steps"):
        assert total(iter(VALUES), 9).params == sum(i * i for i in range(6)) / 2

    def failing():
        yield from VALUES[:5]
        raise OSError("the loader's disk")

    with pytest.raises(OSError, match="the loader's disk"):
        total(failing(), 9, folder=tmp_path)
    assert total(VALUES, 0, folder=tmp_path).step == 2


def test_episodes_of_different_sizes_are_named_and_can_be_padded():
    episodes, learner = [random_episode(shots=shots) for shots in (1, 2)], mj.maml(smooth_net(batch_norm=True))
    params = learner.init(KEY, episodes[0])
    with pytest.raises(mj.InputError, match=r"number 2 has .*float32\[6, 6\].*padded"):
        mj.evaluate(learner, params, episodes)
    together = mj.evaluate(learner, params, [mj.data.padded(episode, 8, 7) for episode in episodes])
    assert_close(together.values.tolist(), [mj.evaluate(learner, params, [episode]).mean for episode in episodes])


RANDOM, LOADER = np.random.default_rng(0), itertools.cycle(VALUES)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda key: {"value": RANDOM.normal()}, "ignores its key"),
        (lambda key: next(LOADER), "ignores its key"),
        (lambda key: {"value": RANDOM.normal() + jax.random.normal(key)}, "also draws in Python"),
        (lambda key: {"value": jax.random.choice(key, RANDOM.normal(size=3))}, "also draws in Python"),
        (lambda key: VALUES[int(jax.random.randint(key, (), 0, 7))], "cannot be compiled"),
    ],
)
def test_a_sample_that_would_be_drawn_once_is_refused(sample, message):
    tasks = SimpleNamespace(sample=sample)
    for use in (
        lambda: total(tasks, 1),
        lambda: mj.evaluate(ADDING, 0.0, tasks),
        lambda: mj.audit(ADDING, tasks),
        lambda: mj.data.mixture([tasks]),
    ):
        with pytest.raises(mj.InputError, match=f"{message}.*iterable"):
            use()


def test_a_sources_own_attributes_mean_nothing():
    tasks = SimpleNamespace(
        sample=lambda key: {"value": jax.random.uniform(key)}, dtype=float, count=2, episode=1, pool=3, stream=4
    )
    assert len(set(mj.evaluate(ADDING, 0.0, tasks, 5).values)) == 5
    assert total(tasks, 2).step == 2
    assert [finding.check for finding in mj.audit(ADDING, tasks).findings if finding.passed is not None] == [
        "meta-gradient"
    ]


def test_wrappers_keep_what_their_source_does():
    learner, plain = mj.protonet(smooth_net(None)), mj.data.episodes(blobs().train, 3)
    hard = mj.data.hard_tasks(plain, 1, 1)

    def unchanged(tasks):
        return mj.augment.tasks(tasks, lambda key, x: x)

    runs = [mj.train(learner, tasks, optax.sgd(0.1), 4, 2, devices=1) for tasks in (hard, unchanged(unchanged(hard)))]
    assert_close(*((run.params, run.last.sampler) for run in runs))
    for wrapped in (hard, unchanged(hard)):
        with pytest.raises(mj.InputError, match="cannot be mixed"):
            mj.data.mixture([wrapped])

    sums = mj.Learner(test=lambda params, episode, key: {"sum": episode.query.x.sum()})
    episodes = [random_episode(seed=seed) for seed in range(3)]
    for tasks in (episodes, iter(episodes), mj.data.Listed(episodes)):
        doubled = mj.evaluate(sums, None, mj.augment.tasks(tasks, lambda key, x: 2 * x)).values
        assert_close(doubled, np.array([2 * episode.query.x.sum() for episode in episodes]))


def test_the_audit_reads_an_iterable():
    tasks = mj.data.episodes(blobs(classes=100).train, 3, 2, 2)
    episodes = list(map(jax.jit(tasks.sample), jax.random.split(KEY, 100)))
    leaky = (episode._replace(query=episode.support) for episode in episodes)
    assert [mj.audit(mj.protonet(smooth_net(None)), each).failed for each in (episodes, leaky)] == [
        [],
        ["support and query"],
    ]


def test_a_source_subclass_that_learns():
    class Rising(mj.Source):
        def init_state(self):
            return 1.0

        def sample(self, key, state):
            return {"value": state}

        def update(self, state, episodes, metrics):
            return state + episodes["value"].sum()

    assert_identical(total(Rising(), 3).params, jnp.float32(1 + 3 + 9))
