import tracemalloc

import jax
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.data import cache, disk
from metajax.data.benchmarks.official import Record
from tests.helpers import KEY, assert_close, assert_identical


@pytest.fixture
def both(monkeypatch):
    """The same classes in memory and on disk."""
    resident = mj.data.load("glyphs", rotations=True).val
    monkeypatch.setenv("METAJAX_RESIDENT_GB", "0")
    return resident, mj.data.load("glyphs", rotations=True).val


@pytest.mark.parametrize("sampler", [mj.data.episodes, lambda classes: mj.data.variable_episodes(classes, max_ways=6)])
def test_episodes_from_disk_are_those_from_the_device(sampler, both):
    resident, mapped = map(sampler, both)
    assert (resident.pool.on_disk, mapped.pool.on_disk) == (False, True)
    assert resident.fingerprint == mapped.fingerprint
    keys = jax.random.split(KEY, 3)
    assert_identical(*(jax.jit(jax.vmap(tasks.sample))(keys) for tasks in (resident, mapped)))


def test_training_from_disk_is_the_same_and_reads_only_what_it_has_prefetched(both, monkeypatch):
    learner, ahead, late = mj.protonet(mj.models.MLP(None, (8,))), set(), []
    resident, mapped = (mj.data.episodes(classes, 3) for classes in both)
    prefetch, read = disk.OnDisk.prefetch, disk.OnDisk.__getitem__

    def watched_read(self, index):
        late.extend(set(np.ravel(index).tolist()) - ahead if ahead else ())
        return read(self, index)

    monkeypatch.setattr(disk.OnDisk, "prefetch", lambda self, rows: ahead.update(rows.flat) or prefetch(self, rows))
    monkeypatch.setattr(disk.OnDisk, "__getitem__", watched_read)
    runs = [mj.train(learner, tasks, optax.sgd(0.1), 20, 4) for tasks in (resident, mapped)]
    assert_close(runs[0].params, runs[1].params)
    assert 0 < len(ahead) < len(both[1].x)
    assert not late


def test_preparing_and_splitting_a_set_holds_little_of_it_in_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("METAJAX_RESIDENT_GB", "0.001")
    monkeypatch.setattr(disk, "BLOCK_BYTES", 2**20)
    tracemalloc.start()
    records = (
        Record("train", f"c{i % 20}", np.full((128, 128, 3), [i % 20, i // 20, 0], np.uint8)) for i in range(1_000)
    )
    classes, _ = cache.decoded("large", None, lambda: records)
    again = mj.data.from_arrays(classes.x, classes.labels)
    episode = mj.data.episodes(again.train, 5, 2).sample(KEY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < classes.x.nbytes / 4
    shades = [int(classes.names[i][1:]) for i in episode.classes[episode.support.y]]
    assert_close(255 * episode.support.x[:, 0, 0, 0], np.array(shades))
