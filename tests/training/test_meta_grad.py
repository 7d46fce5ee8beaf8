import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.training.devices import plan
from tests.helpers import KEY, assert_close, meta_gradient, python, random_episode, stack


def adapts_to_its_task(params, task, key, state, carry):
    """Inside shard_map, a careless inner gradient would be summed over the devices."""
    adapted = params - 0.25 * jax.grad(lambda w: (w - task) ** 2)(params)
    state = {"count": state["count"] + 1, "mean": task}
    return adapted**2, mj.Aux({"adapted": adapted, "draw": jax.random.uniform(key)}, state, carry + task)


@given(st.integers(1, 9), st.integers(1, jax.device_count()), st.none() | st.integers(1, 4))
def test_any_layout_gives_the_closed_form(count, devices, micro_batch):
    learner, tasks = mj.Learner(loss=adapts_to_its_task), np.arange(count, dtype="float32")
    gradient = mj.meta_grad(learner, devices=devices, micro_batch=micro_batch, per_task=True)
    grads, aux = gradient(1.0, tasks, KEY, {"count": 2**24}, 10 * tasks)
    assert_close((grads, aux.metrics["adapted"]), ((1 + tasks.mean()) / 2, (1 + tasks) / 2))
    assert_close((aux.state["mean"], aux.carry), (tasks.mean(), 11 * tasks))
    assert aux.state["count"] == 2**24 + 1
    assert_close(aux.metrics["draw"], np.array([jax.random.uniform(jax.random.fold_in(KEY, i)) for i in range(count)]))


@pytest.mark.parametrize("layout", [{}, {"devices": 1, "micro_batch": 1}])
def test_convolutions_agree_across_layouts(layout):
    learner = mj.maml(mj.models.Conv4(3, (8, 8)), steps=2)
    episodes = [random_episode((8, 8, 1), seed=seed) for seed in range(6)]
    params = jax.jit(learner.init)(KEY, episodes[0])
    expected = jax.tree.map(
        lambda a: a.mean(0), jax.lax.map(lambda e: meta_gradient(learner, params, e), stack(episodes))
    )
    assert_close(jax.jit(mj.meta_grad(learner, **layout))(params, stack(episodes), KEY)[0], expected)


def test_mistakes_are_named():
    learner = mj.Learner(loss=adapts_to_its_task)
    with pytest.raises(mj.InputError, match="leading task axis"):
        mj.meta_grad(learner)(1.0, (jnp.ones(2), jnp.ones(3)), KEY)
    with pytest.raises(mj.InputError, match="99 devices"):
        mj.meta_grad(learner, devices=99)(1.0, jnp.ones(2), KEY)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators have memories of their own")
def test_cpu_devices_share_one_copy_of_the_data():
    shards = plan(4, None).replicate(jnp.arange(2**21)).addressable_shards
    assert len(shards) > len({shard.data.unsafe_buffer_pointer() for shard in shards}) == 1


def test_no_device_is_used_that_would_have_no_task():
    assert [len(plan(tasks, None).devices) for tasks in (1, 2, 9)] == [1, 2, min(9, jax.device_count())]


def test_a_containers_quota_limits_the_devices():
    program = (
        "import os, jax, metajax; os.cpu_count = lambda: 64; metajax.use_all_cores(); print(jax.device_count('cpu'))"
    )
    assert python("-c", program, env=os.environ | {"LOKY_MAX_CPU_COUNT": "1"}).stdout.strip() == "1"
