"""`metajax fit` with its defaults, on 30 images of each test class. No paper publishes these.

The backbones' pre-training has very likely seen these kinds of object, and perhaps these images, so the rows are
not comparable with those of methods that learn from the training classes alone. The `calibration` rows choose the
temperature and the threshold, on miniImageNet's validation classes and on those of CIFAR-FS and FC100 that neither
tests. `auroc` tells the five fitted classes from five others; `rejected` is the share of each, in percent, that
gets "none of these"; `ece` is the expected calibration error over ten bins.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import mannwhitneyu

import metajax as mj
from metajax.experiments import Row, main

BACKBONES = {"dinov2": "facebook/dinov2-small", "resnet18": "timm/resnet18.a1_in1k"}
SEEN = ["pre-training may have seen the test classes"]


def calibration(trial, backbone):
    cifar_fs, fc100, mini = map(mj.data.load, ("cifar-fs", "fc100", "mini-imagenet"))
    untested = {*cifar_fs.val_names, *fc100.val_names} - {*cifar_fs.test_names, *fc100.test_names}
    parts = [mj.backbones.load(backbone).embedded(c.first(25)) for c in (fc100.all.subset(untested), mini.val)]
    names = np.concatenate([np.repeat(part.names, part.counts) for part in parts])
    classes = mj.data.from_arrays(np.concatenate([part.x for part in parts]), names).all
    chosen = mj.classifier.calibrate(classes)
    trial.notes["also"] = chosen._asdict()
    return trial.test(mj.classifier.cosine_head(chosen.temperature), None, mj.data.episodes(classes, 5, 1, 15))


def open_set(learner, threshold, tasks):
    """Ten-way episodes, of which only five classes are taught."""

    def outcomes(key):
        support, query, _ = episode = tasks.sample(key)
        support = support._replace(mask=support.y < 5)
        logits = learner.predict(learner.adapt(learner.init(key, episode), support, key), query.x)
        familiar = mj.classifier.familiarity(support, query.x, 10)
        return jax.nn.softmax(logits).max(1), logits.argmax(1) == query.y, familiar, query.y < 5

    confidence, right, familiar, known = jax.jit(jax.vmap(outcomes))(jax.random.split(jax.random.key(0), 300))
    gaps = jnp.bincount((10 * confidence[known]).astype(int), (confidence - right)[known], 11)
    figures = {
        "ece": 100 * jnp.abs(gaps).sum() / known.sum(),
        "auroc": 100 * mannwhitneyu(familiar[known], familiar[~known]).statistic / int(known.sum()) ** 2,
        "rejected known": 100 * (familiar[known] < threshold).mean(),
        "rejected unknown": 100 * (familiar[~known] < threshold).mean(),
    }
    return {name: round(float(value), 1) for name, value in figures.items()}


def measure(trial, backbone, data, shots):
    classes = mj.backbones.load(backbone).embedded(mj.data.load(data).test.first(30))
    temperature, threshold = mj.classifier.CALIBRATED[backbone]
    learner, tasks = mj.classifier.cosine_head(temperature), mj.data.episodes(classes, 5, shots, 15)
    score = trial.test(learner, None, tasks, 2_000)
    trial.compare(score, trial.test(mj.protonet(mj.PIXELS), None, tasks, 2_000), "nearest centroid")
    trial.notes["also"] = open_set(learner, threshold, mj.data.episodes(classes, 10, shots, 5))
    return score


ROWS = {}
for short, backbone in BACKBONES.items():
    ROWS[f"{short}-calibration"] = Row(partial(calibration, backbone=backbone), deviations=["validation classes"])
    for data in ("cifar-fs", "fc100"):
        for shots in (1, 5):
            row = partial(measure, backbone=backbone, data=data, shots=shots)
            ROWS[f"{short}-{data}-5w{shots}s"] = Row(row, deviations=SEEN)

if __name__ == "__main__":
    main(__file__, ROWS)
