import importlib
import operator
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.core import storage
from tests.helpers import KEY, assert_close, assert_identical, python


@pytest.mark.parametrize("name", ["losses", "recipes", "optimizers.problems", "learners.parts"])
def test_a_public_module_is_imported_by_its_public_name(name):
    module = importlib.import_module(f"metajax.{name}")
    assert module is operator.attrgetter(name)(mj) is sys.modules[module.__name__]


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import metajax as mj
mj.maml, mj.train, mj.evaluate, mj.meta_grad, mj.data.load, mj.data.episodes
assert not {"flax", "tensorflow_datasets", "tensorflow"} & set(sys.modules)
[getattr(mj, name) for name in mj.__all__], mj.models.Conv4
assert {name: jax.config.values[name] for name in before} == before
mj.use_all_cores()  # which fails once a backend has started
"""
    python("-c", script)


def test_help_needs_no_jax():
    python("-c", "import sys, metajax.apps.cli; assert 'jax' not in sys.modules")


def test_the_inner_loop_needs_no_labels():
    loop = mj.InnerLoop(lambda w, batch, key: (w - 3) ** 2, optax.sgd(0.25), steps=2)
    end = loop.run(1.0, None, KEY)
    assert_close((end.weights, end.losses), (2.5, np.array([4.0, 1.0])))


def test_a_rule_can_read_the_loss():
    def polyak(params, state, weights, grads, loss):
        return weights - loss / grads**2 * grads, state

    for inner in (mj.Rule(lambda params, weights: (), polyak), optax.polyak_sgd()):
        assert_close(mj.InnerLoop(lambda w, batch, key: w**2, inner, steps=3).run(8.0, None, KEY).weights, 1.0)


def test_stored_trees_come_back_whole(tmp_path):
    tree = {
        "turned": np.arange(6.0).reshape(2, 3).T,
        "half": jnp.ones(2, jnp.bfloat16),
        "count": np.int32(3),
        "none": np.ones(0),
    }
    storage.save(tmp_path / "file", {**tree, "key": KEY}, note="é")
    arrays, details = storage.load(tmp_path / "file")
    back = storage.from_arrays(arrays, {**tree, "key": KEY}, tmp_path)
    assert back.pop("key") == KEY
    assert back["half"].dtype == jnp.bfloat16
    assert_identical(*(optax.tree.cast(each, np.float32) for each in (back, tree)))
    assert details == {"format": storage.FORMAT, "note": "é"}


def test_a_later_format_is_refused(tmp_path):
    storage.save(tmp_path / "file", {"a": np.ones(1)}, format=storage.FORMAT + 1)
    with pytest.raises(mj.InputError, match="Upgrade"):
        storage.load(tmp_path / "file")


@pytest.mark.parametrize("kind", ["rbg", "threefry2x32"])
def test_a_stored_key_keeps_its_generator(kind, tmp_path):
    key = jax.random.key(3, impl=kind)
    storage.save(tmp_path / "file", {"key": key})
    back = storage.from_arrays(storage.load(tmp_path / "file")[0], jax.eval_shape(lambda: {"key": key}), tmp_path)
    assert jax.random.uniform(back["key"]) == jax.random.uniform(key)
