"""`metajax fit` with its defaults, on five test classes of pictures, with 30 of each. No paper publishes these.

The backbones' pre-training has very likely seen these kinds of object, and perhaps these images, so the rows are
not comparable with those of methods that learn from the training classes alone. Traffic signs and textures are the
folders, or zip files, "signs" and "textures" in the folder that META_DATASET names. Signs include frames of one video.

Gains are paired, over the cosine to each class's mean and over scikit-learn's logistic regression, both with its
defaults on the raw embeddings and with C = 100 on those of length 1. `ece` is the expected calibration error over ten
bins. `auroc` tells the fitted classes from five others by their familiarity, and `rejected` is the share of each that
gets "none of these". `covered` is how often a prediction set at 90% has the right class. All are in percent.

The `calibration` rows choose the temperature and the threshold for one shot, on miniImageNet's validation classes and
on those of CIFAR-FS and FC100 that neither tests.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np

import metajax as mj
from metajax.apps.classifier.linear_head import EMBEDDINGS, fit_head
from metajax.apps.classifier.support import unit
from metajax.apps.experiments import TEST_SEED
from metajax.experiments import Row, main

BACKBONES = {"dinov2": "facebook/dinov2-small", "resnet18": "timm/resnet18.a1_in1k"}
FOLDERS = Path(os.environ.get("META_DATASET", "meta-dataset"))
SEEN = ["pre-training may have seen the test classes"]
WAYS, PICTURES = 5, 30


def calibration(trial, backbone):
    cifar_fs, fc100, mini = map(mj.data.load, ("cifar-fs", "fc100", "mini-imagenet"))
    untested = {*cifar_fs.val_names, *fc100.val_names} - {*cifar_fs.test_names, *fc100.test_names}
    parts = [mj.backbones.load(backbone).embedded(c.first(25)) for c in (fc100.all.subset(untested), mini.val)]
    names = np.concatenate([np.repeat(part.names, part.counts) for part in parts])
    classes = mj.data.from_arrays(np.concatenate([part.x for part in parts]), names).all
    chosen = mj.classifier.calibrate(classes)
    trial.notes["also"] = chosen._asdict()
    return trial.test(mj.classifier.cosine_head(chosen.temperature), None, mj.data.episodes(classes, 5, 1, 15))


def baselines(x, y, queries):
    from sklearn.linear_model import LogisticRegression

    return {
        "cosine": (unit(queries) @ unit(np.eye(WAYS)[y].T @ unit(x)).T).argmax(1),
        "logistic regression": LogisticRegression(max_iter=1_000).fit(x, y).predict(queries),
        "that at length 1": LogisticRegression(C=100, max_iter=1_000).fit(unit(x), y).predict(unit(queries)),
    }


def episode(embeddings, shots, calibration, random):
    """What became of each query, for five classes that are fitted and five that are not."""
    drawn = np.stack([random.permutation(pictures) for pictures in random.permutation(embeddings)[: 2 * WAYS]])
    x, queries, unknown = map(np.vstack, (drawn[:WAYS, :shots], drawn[:WAYS, shots:], drawn[WAYS:, shots:]))
    y, truth = np.arange(WAYS).repeat(shots), np.arange(WAYS).repeat(PICTURES - shots)
    head, held_out = fit_head(x, y, np.arange(len(y)), EMBEDDINGS, True, calibration.temperature)
    probabilities, familiarity = head(queries)
    threshold = held_out.least_familiarity(0.05) or calibration.threshold
    own = probabilities[np.arange(len(truth)), truth]
    return {
        "right": probabilities.argmax(1) == truth,
        "confidence": probabilities.max(1),
        "known": familiarity - threshold,
        "unknown": head(unknown)[1] - threshold,
        "covered": own >= held_out.least_probability(0.9) if shots > 1 else np.nan * own,
        **{name: answers == truth for name, answers in baselines(x, y, queries).items()},
    }


def measure(trial, backbone, data, shots):
    if data in ("signs", "textures"):
        classes = mj.data.load(next(FOLDERS.glob(f"{data}*"), FOLDERS / data)).all
    else:
        classes = mj.data.load(data).test
    x = mj.backbones.load(backbone).embedded(classes.first(PICTURES)).x.reshape(len(classes), PICTURES, -1)
    random, calibration = np.random.default_rng(TEST_SEED), mj.classifier.CALIBRATED[backbone]
    episodes = [episode(x, shots, calibration, random) for _ in range(trial.episodes or 600)]
    found = {name: np.stack([each[name] for each in episodes]) for name in episodes[0]}
    right, confidence, known, unknown, covered = map(found.pop, ("right", "confidence", "known", "unknown", "covered"))
    score = mj.Score("accuracy", right.mean(1))
    for name, answers in found.items():
        trial.compare(score, mj.Score("accuracy", answers.mean(1)), name)
    gaps = np.bincount((10 * confidence).astype(int).ravel(), (confidence - right).ravel())
    figures = {
        "ece": np.abs(gaps).sum() / right.size,
        "auroc": (known[:, None] > unknown[..., None]).mean(),
        "rejected known": (known < 0).mean(),
        "rejected unknown": (unknown < 0).mean(),
        "covered": covered.mean(),
    }
    trial.notes["also"] = {name: round(100 * float(value), 1) for name, value in figures.items() if np.isfinite(value)}
    return score


ROWS = {}
for short, backbone in BACKBONES.items():
    ROWS[f"{short}-calibration"] = Row(partial(calibration, backbone=backbone), deviations=["validation classes"])
    for data in ("cifar-fs", "fc100", "signs", "textures") if short == "dinov2" else ("cifar-fs", "fc100"):
        for shots in (1, 5, 16) if short == "dinov2" else (1, 5):
            row = partial(measure, backbone=backbone, data=data, shots=shots)
            ROWS[f"{short}-{data}-5w{shots}s"] = Row(row, deviations=SEEN)

if __name__ == "__main__":
    main(__file__, ROWS)
