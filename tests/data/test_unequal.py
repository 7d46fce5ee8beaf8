import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metajax as mj
from tests.data.test_sampling import assert_uniform, many, numbered
from tests.helpers import metajax

CLASSES = numbered([80] * 8).all


def counts(episodes, ways):
    return (episodes.query.y[..., None] == np.arange(ways)).sum(1)


@settings(max_examples=5)
@given(st.integers(2, 5), st.integers(1, 3), st.integers(1, 4), st.sampled_from([1e-3, 2, math.inf]), st.data())
def test_every_query_is_a_new_example_of_its_class(ways, shots, queries, concentration, data):
    absent = data.draw(st.integers(0, ways - 1))
    tasks = mj.data.unequal_episodes(CLASSES, ways, shots, queries, concentration=concentration, absent=absent)
    support, query, classes = episodes = many(tasks, 50)
    assert query.y.shape == (50, ways * queries) and query.mask is None
    assert ((counts(episodes, ways) == 0).sum(1) >= absent).all()
    assert (np.sort(support.y) == np.arange(ways).repeat(shots)).all()
    x, y = np.concatenate([support.x, query.x], 1), np.concatenate([support.y, query.y], 1)
    assert (x[..., 0] == np.take_along_axis(classes, y, 1)).all()
    assert (np.diff(np.sort(x[..., 1])) > 0).all()


def test_shares_have_the_moments_of_the_dirichlet():
    shares = counts(many(mj.data.unequal_episodes(CLASSES, 5, 1, 15, concentration=2), 2_000), 5) / 75
    np.testing.assert_allclose(shares.mean(0), 1 / 5, atol=0.012)
    np.testing.assert_allclose(shares.var(), 1 / 5 * 4 / 5 / (5 * 2 + 1), rtol=0.06)


def test_neither_a_label_nor_a_place_tells_which_classes_are_asked():
    episodes = many(mj.data.unequal_episodes(CLASSES, 4, 1, 2, concentration=math.inf, absent=1), 1_000)
    assert (np.sort(counts(episodes, 4)) == [0, 2, 3, 3]).all()
    assert_uniform(counts(episodes, 4), 12)
    assert_uniform(episodes.query.y[:, 0], 4)


def test_groups_stay_on_one_side():
    rows = np.arange(240)
    classes = mj.data.from_arrays(np.stack([rows, rows // 24], 1), rows % 6, groups=rows // 24).all
    support, query, _ = many(mj.data.unequal_episodes(classes, 3, 1, 3), 50)
    shared = query.x[:, :, None, 1] == support.x[:, None, :, 1]
    assert query.mask.mean() > 0.9 and not (shared & query.mask[..., None] & support.mask[:, None]).any()


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"queries": 16}, "all 5 × 16"), ({"absent": 5}, "from 0 to 4"), ({"concentration": math.nan}, "above 0")],
)
def test_bad_settings_are_refused(setting, message):
    with pytest.raises(mj.InputError, match=message):
        mj.data.unequal_episodes(CLASSES, **setting)


def test_hard_tasks_need_equal_queries():
    with pytest.raises(mj.InputError, match=r"from data\.episodes"):
        mj.data.hard_tasks(mj.data.unequal_episodes(CLASSES))


def test_a_run_is_scored_on_them(tmp_path):
    mj.recipes.train(tmp_path, "protonet", "glyphs", model="mlp", width=8, steps=1, validation_episodes=2)
    run = mj.recipes.open_run(tmp_path)
    tasks = mj.data.unequal_episodes(mj.data.load("glyphs").test, 5, 1, 3, concentration=0.5, absent=1)
    printed = metajax(f"eval {tmp_path} --concentration 0.5 --absent 1 --episodes 20 --json").stdout
    assert json.loads(printed)["accuracy"] == mj.evaluate(run.learner, run.params, tasks, 20, state=run.state).mean
    with pytest.raises(mj.InputError, match="regression"):
        run._replace(spec=mj.recipes.resolve("maml", "sinusoid")).tasks(absent=1)
