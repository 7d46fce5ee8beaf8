"""The real download code, against a server on loopback."""

import gzip
import http.server
import os
import sys
import threading

import numpy as np
import pytest
from PIL import Image

import metajax as mj
from metajax.data.benchmarks import official as sources
from metajax.data.benchmarks import splits
from tests.helpers import assert_identical, python

IMAGES, LABELS = (
    np.random.default_rng(0).integers(0, 256, (20, 28, 28, 1), np.uint8),
    np.arange(20, dtype=np.uint8) % 10,
)
TRAIN_IMAGES = "train-images-idx3-ubyte.gz"


def idx(array, header):
    return gzip.compress(bytes(header) + array.tobytes())


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A look-alike MNIST, as the files that the server offers. A pair is (content, claimed length)."""
    files = {}
    for prefix, split in (("train", "train"), ("t10k", "test")):
        files |= {f"{prefix}-images-idx3-ubyte.gz": idx(IMAGES, 16), f"{prefix}-labels-idx1-ubyte.gz": idx(LABELS, 8)}
        records = [sources.Record(split, str(label), image) for label, image in zip(LABELS, IMAGES, strict=True)]
        monkeypatch.setitem(sources.FINGERPRINTS, f"{prefix}-images-idx3-ubyte.gz", sources.fingerprint(records))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            entry = files.get(self.path[1:])
            if entry is None:
                return self.send_error(404)
            content, length = entry if isinstance(entry, tuple) else (entry, len(entry))
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(length - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{length - 1}/{length}")
            self.end_headers()
            return self.wfile.write(content[start:])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(sources, "MNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
        monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1000)
        monkeypatch.delenv("METAJAX_ARCHIVES", raising=False)
        yield files
        server.shutdown()


def test_downloads_once_and_then_needs_neither_network_nor_tfds(served, capsys):
    x, y, _ = mj.data.examples("mnist", "test")
    assert sorted(
        (int(label), image.tobytes()) for label, image in zip(y, np.uint8(x * 255 + 0.5), strict=True)
    ) == sorted((int(label), image.tobytes()) for label, image in zip(LABELS, IMAGES, strict=True))
    assert capsys.readouterr().out == ""
    served.clear()
    python("-c", "import sys; sys.modules['tensorflow_datasets'] = None; import metajax; metajax.data.load('mnist')")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><title>Quota exceeded</title>", "HTML page"),
        (b"", "empty"),
        (idx(IMAGES, 16)[:5000], "truncated"),
        (idx(IMAGES // 2, 16), "not the official"),
        (None, "404"),
    ],
    ids=["html", "empty", "short file", "other pixels", "missing"],
)
def test_a_bad_download_is_named_and_not_cached(served, content, cause):
    good, served[TRAIN_IMAGES] = served[TRAIN_IMAGES], content
    with pytest.raises(mj.InputError, match=f"{TRAIN_IMAGES}.*{cause}"):
        mj.data.load("mnist")
    served[TRAIN_IMAGES] = good
    assert len(mj.data.load("mnist").all.x) == 40


def test_a_dropped_download_goes_on_from_where_it_stopped(served):
    good = served[TRAIN_IMAGES]
    served[TRAIN_IMAGES] = good[:5000], len(good)
    with pytest.raises(mj.InputError, match=f"Could not download .*{TRAIN_IMAGES}"):
        mj.data.load("mnist")
    served[TRAIN_IMAGES] = bytes(5000) + good[5000:]  # of use only to a client that has the start
    assert len(mj.data.load("mnist").all.x) == 40


def test_a_benchmark_needs_no_package_that_only_linux_has(served, tmp_path, monkeypatch):
    for name in ("array_record", "tensorflow_datasets", "tensorflow"):
        monkeypatch.setitem(sys.modules, name, None)
    assert mj.data.load("mnist", size=14).test.x.shape == (20, 14, 14, 1)


def test_local_archives_in_another_order_give_the_same_data(served, tmp_path, monkeypatch):
    downloaded = mj.data.load("mnist").all
    for name in served:
        (tmp_path / name).write_bytes(idx(IMAGES[::-1], 16) if "images" in name else idx(LABELS[::-1], 8))
    served.clear()
    monkeypatch.setenv("METAJAX_ARCHIVES", str(tmp_path))
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / "other"))
    assert_identical(mj.data.load("mnist").all.x, downloaded.x)


def test_mini_imagenet_from_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("METAJAX_ARCHIVES", str(tmp_path))
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "MINI_IMAGENET_PER_CLASS", 1)
    with pytest.raises(mj.InputError, match="named mini-imagenet"):
        mj.data.load("mini-imagenet")
    (folder := tmp_path / "mini-imagenet" / "images").mkdir(parents=True)
    for wnid in splits.MINI_IMAGENET_TRAIN + splits.MINI_IMAGENET_VAL + splits.MINI_IMAGENET_TEST:
        Image.new("L", (100, 90), 128).save(last := folder / f"{wnid}0001.JPG")
    good = last.read_bytes()
    os.truncate(last, 200)
    with pytest.raises(mj.InputError, match=last.name):
        mj.data.load("mini-imagenet")
    last.write_bytes(good)
    data = mj.data.load("mini-imagenet")
    assert [split.x.shape for split in (data.train, data.val, data.test)] == [(n, 84, 84, 3) for n in (64, 16, 20)]


def test_mini_imagenet_as_links_to_named_folders_of_png_but_not_as_pickles(tmp_path, monkeypatch):
    monkeypatch.setenv("METAJAX_ARCHIVES", str(tmp_path))
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "MINI_IMAGENET_PER_CLASS", 1)
    (tmp_path / "mini-imagenet").mkdir()
    (tmp_path / "mini-imagenet" / "mini-imagenet-cache-train.pkl").touch()
    with pytest.raises(mj.InputError, match="can run any code"):
        mj.data.load("mini-imagenet")
    for wnid in splits.MINI_IMAGENET_TRAIN + splits.MINI_IMAGENET_VAL + splits.MINI_IMAGENET_TEST:
        (tmp_path / wnid).mkdir()
        Image.new("L", (9, 9)).save(tmp_path / wnid / "1.png")
        (tmp_path / "mini-imagenet" / f"{wnid}_finch").symlink_to(tmp_path / wnid)
    assert mj.data.load("mini-imagenet").test.names == tuple(splits.MINI_IMAGENET_TEST)


@pytest.mark.parametrize("name", ["omnigolt", "tfds:no_such_set", "tfds:someone:else"])
def test_unknown_names(name):
    with pytest.raises(mj.InputError, match=name.removeprefix("tfds:")):
        mj.data.load(name)
