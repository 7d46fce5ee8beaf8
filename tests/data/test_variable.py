import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import metajax as mj
from tests.data.test_sampling import assert_uniform, many, numbered
from tests.helpers import KEY, assert_close


def tallies(batch, ways):
    return (np.eye(ways, dtype=int)[batch.y] * batch.mask[..., None]).sum(1)


@given(st.lists(st.integers(2, 40), min_size=5, max_size=12), st.integers(5, 9), st.integers(9, 60), st.integers(1, 10))
def test_the_samplers_bounds(counts, max_ways, max_support, max_queries):
    tasks = mj.data.variable_episodes(numbered(counts).all, 5, max_ways, max_support, max_queries)
    support, query, classes = many(tasks, 30)
    for i, (shots, queries) in enumerate(zip(tallies(support, max_ways), tallies(query, max_ways), strict=True)):
        present = classes[i] >= 0
        sizes = np.array(counts)[classes[i, present]]
        assert 5 <= len(set(classes[i, present])) == present.sum() <= min(max_ways, len(counts))
        assert (queries == present * min(max_queries, sizes.min() // 2)).all()
        assert ((shots > 0) == present).all()
        assert shots.sum() <= max_support
        x, y = (np.concatenate([batch[part][i][batch.mask[i]] for batch in (support, query)]) for part in (0, 1))
        assert len(set(x[:, 1])) == len(x)
        assert (x[:, 0] == classes[i, y]).all()


def test_shots_follow_the_papers_distribution():
    counts, random = np.array([30, 60, 150, 400, 25, 90]), np.random.default_rng(0)
    expected = []
    for _ in range(4_000):
        n = counts[random.permutation(6)[: random.integers(5, 7)]]
        budget = min(200, np.floor(random.uniform() * np.minimum(100, n - 10) + 1).sum())
        share = n * np.exp(random.uniform(np.log(0.5), np.log(2), len(n)))
        shots = np.minimum(np.floor(share / share.sum() * (budget - len(n))) + 1, n - 10)
        expected.append([shots.sum(), shots.max(), (shots > 0).sum()])
    support, _, _ = many(mj.data.variable_episodes(numbered(counts).all, max_ways=8, max_support=200), 1_500)
    shots = tallies(support, 8)
    drawn = np.stack([shots.sum(1), shots.max(1), (shots > 0).sum(1)], 1)
    assert_close((drawn.mean(0), drawn.std(0)), (np.mean(expected, 0), np.std(expected, 0)), rtol=0.06)


def test_variable_episodes_compile_once_and_equal_their_unpadded_selves():
    classes = mj.data.from_arrays(np.random.default_rng(0).normal(size=(80, 3)), np.arange(80) % 8).all
    tasks, learner, traces = (mj.data.variable_episodes(classes, 2, 6, 20, 3), mj.matching(mj.PIXELS, ways=6), [])
    params = learner.init(KEY, tasks.sample(KEY))
    loss = jax.jit(lambda episode: traces.append(1) or learner.loss(params, episode, KEY)[0])
    for key in jax.random.split(KEY, 3):
        episode = tasks.sample(key)
        bare = mj.Episode(*(mj.Batch(batch.x[batch.mask], batch.y[batch.mask]) for batch in episode[:2]))
        assert_close(loss(episode), learner.loss(params, bare, KEY)[0])
    assert len(traces) == 1


@pytest.mark.parametrize("sampler", [mj.data.episodes, mj.data.variable_episodes])
def test_a_within_alphabet_episode_has_one_alphabet(sampler):
    names = [f"{alphabet}/{i:02}" for alphabet, size in {"a": 5, "b": 15}.items() for i in range(size)]
    classes = mj.data.from_arrays(np.arange(40)[:, None], names * 2).all
    ids = many(sampler(classes, within=classes.families()), 200).classes
    in_b = [set(row[row >= 0] >= 5) for row in ids]
    assert {len(alphabets) for alphabets in in_b} == {1}
    assert_uniform([alphabets.pop() for alphabets in in_b], 2)
    with pytest.raises(mj.InputError, match="one has 5"):
        sampler(classes, 6, within=classes.families())


@pytest.mark.parametrize(
    "sampler", [lambda c: mj.data.episodes(c, 3, 2, 2), lambda c: mj.data.variable_episodes(c, 2, 3, 9, 2)]
)
def test_no_group_is_on_both_sides(sampler):
    y, groups = np.arange(60) % 5, np.random.default_rng(0).integers(0, 25, 60)  # groups cut across classes
    support, query, _ = many(sampler(mj.data.from_arrays(groups[:, None], y, groups).all), 300)
    for i in range(300):
        assert not set(support.x[i, support.mask[i], 0]) & set(query.x[i, query.mask[i], 0])
        assert set(query.y[i, query.mask[i]]) == set(support.y[i, support.mask[i]])
    with pytest.raises(mj.InputError, match="largest group"):
        sampler(mj.data.from_arrays(groups[:, None], y, y).all)


def test_a_mixture_draws_whole_episodes_from_each_source_equally():
    sources = [
        mj.data.episodes(mj.data.from_arrays(np.c_[np.full(2 * n, i), np.arange(2 * n)], np.arange(2 * n) // 2).all)
        for i, n in enumerate((5, 50))
    ]
    support, _, classes = many(mj.data.mixture(sources), 400)
    assert (support.x[..., 0] == classes % 2).all()
    assert_uniform(classes % 2, 2)
    with pytest.raises(mj.InputError, match="one shape"):
        mj.data.mixture([sources[0], mj.data.sinusoids()])


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Writes a source's description where downloads are looked for, and a folder whose pixels number its classes."""
    monkeypatch.setenv("METAJAX_ARCHIVES", str(tmp_path))
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / "cache"))

    def write(source, spec, folders):
        (tmp_path / f"{source}_dataset_spec.json").write_text(json.dumps(spec))
        for shade, name in enumerate(folders):
            (tmp_path / "images" / name).mkdir(parents=True)
            for i in range(2):
                picture = Image.new("L", (4, 4), shade)
                picture.putpixel((3, 3), 100 + i)  # or the two would be copies
                picture.save(tmp_path / "images" / name / f"{i}.png")
        return tmp_path / "images"

    return write


def shades(tasks):
    support, _, _ = many(tasks, 60)
    return {
        frozenset(np.round(255 * x[mask, 0, 0, 0]).astype(int).tolist())
        for x, mask in zip(support.x, support.mask, strict=True)
    }


def test_a_published_split_finds_its_classes_however_they_are_spelt(stand_in):
    names = ["007.rose", "001.iris", "012.colt's foot", "003.F/A-18", "004.lily", "005.daisy"]
    spec = {"classes_per_split": {"TRAIN": 1, "VALID": 1, "TEST": 4}, "class_names": dict(enumerate(names))}
    folder = stand_in("vgg_flower", spec, ["iris", "Colts_Foot", "F-A-18", "00004", "005.daisy"])
    assert shades(
        mj.data.meta_dataset("vgg_flower", "test", folder, size=4, min_ways=4, max_ways=4, max_support=8)
    ) == {frozenset({1, 2, 3, 4})}
    with pytest.raises(mj.InputError, match="rose"):
        mj.data.meta_dataset("vgg_flower", "train", folder, size=4)


def test_fungis_folders_are_matched_by_their_words_and_not_their_numbers(stand_in):
    names = ["0002.Abortiporus biennis", "0001.Agaricus arvensis", "0000.Cortinarius malicorius"]
    spec = {"classes_per_split": {"TRAIN": 1, "VALID": 0, "TEST": 2}, "class_names": dict(enumerate(names))}
    folder = stand_in(
        "fungi", spec, ["10000_Abortiporus_biennis", "10052_Agaricus_arvensis", "2_Cortinarius_malicorius"]
    )
    tasks = mj.data.meta_dataset("fungi", "test", folder, size=4, min_ways=2, max_ways=2, max_support=8)
    assert shades(tasks) == {frozenset({1, 2})}


def test_imagenet_episodes_span_one_node_of_the_hierarchy(stand_in):
    children = {"root": ["a", "b", "lone"], "a": ["n0", "n1", "n2"], "b": ["n2", "n3"], "lone": ["n4"]}
    children |= {f"n{i}": [] for i in range(5)}
    spec = {"split_subgraphs": {"TEST": [{"wn_id": node, "children_ids": below} for node, below in children.items()]}}
    folder = stand_in("ilsvrc_2012", spec, [f"n{i}" for i in range(6)])
    tasks = mj.data.meta_dataset("ilsvrc_2012", "test", folder, size=4, min_ways=2, max_ways=6, max_support=8)
    assert shades(tasks) == set(map(frozenset, [range(5), range(3), (2, 3)]))
