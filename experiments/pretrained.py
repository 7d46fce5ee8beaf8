"""Pictures: SigLIP with the names of classes, and DINOv2 after meta-training.

The `siglip` rows are `metajax fit` on all 100 classes of CIFAR-100, scored on the first 20 test pictures of each. The
published figure is OpenCLIP's, on all 10,000 and with an ensemble of captions; here there is one caption, "a photo of a
NAME.".

The `signs` rows are `metajax train --method protonet --backbone facebook/dinov2-small` on the training classes of the
folder or zip file "signs" in META_DATASET, at 56 pixels. They are scored on its test classes, whose pictures include
frames of one video.
"""

import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

import metajax as mj
from metajax.experiments import Row, main

SIGLIP = "google/siglip-base-patch16-224"
FOLDERS = Path(os.environ.get("META_DATASET", "meta-dataset"))
SIGNS = {"size": 56, "train_ways": 10, "queries": 1, "validation_episodes": 100}
PICTURES_OF_A_SIGN = 30


def cifar(split, each):
    names = np.array([name.rpartition("/")[2] for name in mj.data.load("cifar-fs").all.names])
    x, y, _ = mj.data.examples("cifar-fs", split)
    rows = np.arange(len(y)) - np.searchsorted(y, y) < each
    return list(np.round(255 * x[rows]).astype(np.uint8)), names[y[rows]]


@cache
def siglip_score(shots):
    pictures, names = cifar("train", 1)
    classifier = mj.fit(pictures, names, backbone=SIGLIP) if shots else mj.fit(classes=list(names), backbone=SIGLIP)
    return mj.Score("accuracy", classifier.report(*cifar("test", 20)).right.astype(float))


def siglip(trial, shots):
    if shots:
        trial.compare(siglip_score(shots), siglip_score(0), "the names alone")
    return siglip_score(shots)


def signs(trial, tune, shots, split="test"):
    folder = str(next(FOLDERS.glob("signs*"), FOLDERS / "signs"))
    spec = mj.recipes.resolve("protonet", folder, backbone=mj.backbones.DEFAULT, tune=tune, seed=trial.seed, **SIGNS)
    setup = mj.recipes.setup(spec)
    run = trial.train(f"protonet-signs-{tune}", setup, settings=mj.recipes.lasting(spec))

    def classes(size):
        return getattr(mj.data.load(folder, size=size), split).first(PICTURES_OF_A_SIGN)

    small = spec.backbone.embedded(classes(SIGNS["size"])) if tune == "frozen" else classes(SIGNS["size"])
    score = trial.test(setup.learner, run, mj.data.episodes(small, 5, shots, 5))
    for size in (SIGNS["size"], 224):
        frozen = mj.backbones.load(size=size).embedded(classes(min(size, 84)))
        directions = replace(frozen, x=frozen.x / np.linalg.norm(frozen.x, axis=1, keepdims=True))
        baseline = trial.test(mj.protonet(mj.PIXELS), None, mj.data.episodes(directions, 5, shots, 5))
        # The sizes differ, but one key draws the same pictures from each.
        trial.compare(score._replace(episodes=None), baseline._replace(episodes=None), f"frozen at {size} pixels")
    return score


ROWS = {
    "siglip-cifar100-names": Row(partial(siglip, shots=0), 72.2, deviations=["2,000 test pictures", "one caption"]),
    "siglip-cifar100-1s": Row(partial(siglip, shots=1)),
    **{
        f"signs-{tune}-5w{shots}s": Row(partial(signs, tune=tune, shots=shots))
        for tune in ("lora", "frozen")
        for shots in (1, 5)
    },
}

if __name__ == "__main__":
    main(__file__, ROWS)
