"""tensorflow-datasets' own builder of Caltech's birds, on small archives in the makers' layout."""

import functools
import http.server
import importlib.util
import json
import os
import shutil
import threading

import pytest
from PIL import Image

from tests.helpers import python

BIRDS = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "003.Sooty_Albatross", "004.Groove_billed_Ani"]
PROGRAM = """
import sys, numpy as np, metajax as mj
from tensorflow_datasets.image_classification import caltech_birds as birds
urls = {"images_url": sys.argv[1] + "/CUB_200_2011.tar.gz", "segmentations_url": sys.argv[1] + "/segmentations.tar.gz"}
birds.CaltechBirds2011._caltech_birds_info = birds.CaltechBirdsInfo2011(name="caltech_birds2011", **urls)
tasks = mj.data.meta_dataset("cu_birds", "test", size=4, min_ways=2, max_ways=2, max_support=4)
one_split = mj.data.load("tfds:caltech_birds2011@train").all
print(np.round(np.asarray(tasks.pool.x)[:, 0, 0, 0] / 50).tolist(), len(one_split.x))
"""


def write_archives(root):
    """A bird's pictures are about 50 times as light as its number."""
    files = [(f"{bird}/{bird[4:]}_{i}", 50 * int(bird[:3]) + 5 * i, i % 2) for bird in BIRDS for i in range(2)]
    for name, shade, _ in files:
        for file in (root / f"CUB_200_2011/images/{name}.jpg", root / f"segmentations/{name}.png"):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), (shade,) * 3).save(file)
    lists = {"images": "{0}.jpg", "train_test_split": "{2}", "bounding_boxes": "1.0 1.0 4.0 4.0"}
    for name, line in lists.items():
        text = "".join(f"{number} {line.format(*file)}\n" for number, file in enumerate(files, 1))
        (root / f"CUB_200_2011/{name}.txt").write_text(text)
    for name in ("CUB_200_2011", "segmentations"):
        shutil.make_archive(root / name, "gztar", root, name)


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the tensorflow extra")
def test_the_test_classes_are_the_published_ones(tmp_path):
    write_archives(tmp_path / "served")
    order = [BIRDS[i] for i in (1, 3, 0, 2)]
    spec = {"classes_per_split": {"TRAIN": 1, "VALID": 1, "TEST": 2}, "class_names": dict(enumerate(order))}
    (tmp_path / "cu_birds_dataset_spec.json").write_text(json.dumps(spec))
    env = dict.fromkeys(["METAJAX_ARCHIVES", "METAJAX_CACHE", "TFDS_DATA_DIR"], str(tmp_path)) | {
        "no_proxy": "127.0.0.1"
    }
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        printed = python("-c", PROGRAM, f"http://127.0.0.1:{server.server_port}", env=os.environ | env).stdout
        server.shutdown()
    assert printed.strip() == "[1.0, 1.0, 3.0, 3.0] 4"
