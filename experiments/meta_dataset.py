"""Triantafillou et al. 2020, "Meta-Dataset: A Dataset of Datasets for Learning to Learn from Few Examples".

A method's rows train it on ImageNet and test it on each of the ten sources. Images come from tensorflow-datasets,
or from the folder with the source's name inside the one that META_DATASET names. The "from-mini" rows have the
same tests, for a Prototypical Network that was trained on miniImageNet.

The "small" rows are NOT the benchmark. They show its sampler on small sets at 32 pixels: training on Omniglot and
FC100, and testing on those, MNIST, and all the classes in the folders (or zip files) "signs" and "textures".
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import metajax as mj
from metajax.experiments import Row, main

FOLDERS = Path(os.environ.get("META_DATASET", "meta-dataset"))
SOURCES = [
    "ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd",
    "quickdraw", "fungi", "vgg_flower", "traffic_sign", "mscoco",
]  # fmt: skip
PUBLISHED = {
    "protonet": [50.50, 59.98, 53.10, 68.79, 66.56, 48.96, 39.71, 85.27, 47.12, 41.00],
    "matching": [45.00, 52.27, 48.97, 62.21, 64.15, 42.87, 33.97, 80.13, 47.80, 34.99],
    "fomaml": [45.51, 55.55, 56.24, 63.61, 68.04, 43.96, 32.10, 81.74, 50.93, 35.30],
    "proto-maml": [49.53, 63.37, 55.95, 68.66, 66.49, 51.52, 39.96, 87.15, 48.83, 43.74],
}
SMALL_SETS = {  # the data, and which of its classes are tested
    "omniglot": ("omniglot-lake", "test"),
    "fc100": ("fc100", "test"),
    "mnist": ("mnist", "all"),
    "signs": (FOLDERS / "signs", "all"),
    "textures": (FOLDERS / "textures", "all"),
}
WAYS, MOST_SHOTS = 50, 30  # the sampler's bound, and the last count that is plotted
TEMPERED, INNER = mj.models.tempered(mj.models.Conv4()), {"inner": optax.sgd(0.0054), "steps": 6}
LEARNERS = {
    "protonet": mj.protonet(TEMPERED, ways=WAYS, norm="running"),
    "matching": mj.matching(mj.models.Conv4(), ways=WAYS, norm="running"),
    "fomaml": mj.fomaml(mj.models.with_head(mj.models.Conv4(), WAYS), **INNER),
    "proto-maml": mj.proto_maml(TEMPERED, ways=WAYS, **INNER),
}
MINI = {"steps": 1_500, "decay_steps": 1_500, "train_shots": 3, "queries": 3, "tasks_per_step": 1}
TRAINING_BOUNDS = {"max_ways": 20, "max_support": 60, "max_queries": 3}


def with_breakdown(learner):
    """Also report each episode's ways, and how many queries were right by their class's shots."""

    def test(params, episode, key, **state):
        support, query, _ = episode
        logits = learner.predict(learner.adapt(params, support, key, **state), query.x)
        shots = jnp.zeros(WAYS, int).at[support.y].add(support.mask)
        tally = partial(jnp.bincount, shots[query.y], length=MOST_SHOTS + 1)
        counts = {
            "asked": tally(weights=1.0 * query.mask),
            "right": tally(weights=1.0 * query.mask * (logits.argmax(1) == query.y)),
        }
        return {**learner.score(logits, query), **counts, "ways": (shots > 0).sum()}

    return learner._replace(test=test)


def train(trial, name, learner, steps, tasks, validation):
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    return trial.train(name, mj.Setup(learner, tasks, optimizer, steps, 1, validation, steps // 2, 50))


def tested(trial, learner, run, tasks):
    if isinstance(learner, mj.MetricLearner):
        tasks = mj.embedded_tasks(learner, run.params, tasks, state=run.state)
        learner, run = learner.head_alone(), run._replace(state=None)
    score = trial.test(with_breakdown(learner), run, tasks, episodes=600)
    ways, asked, right = (score.details[name] for name in ("ways", "asked", "right"))
    trial.notes["by_ways"] = [percent(score.values[ways == n].sum(), np.sum(ways == n)) for n in range(WAYS + 1)]
    trial.notes["by_shots"] = list(map(percent, right.sum(0), asked.sum(0)))
    return score


def percent(part, whole):
    return round(float(100 * part / whole), 1) if whole else None


def benchmark_episodes(source, split):
    folder = FOLDERS / source
    return mj.data.meta_dataset(source, split, folder if folder.exists() else None, per_class=300)


def benchmark(trial, method, source):
    tasks, validation = (benchmark_episodes("ilsvrc_2012", split) for split in ("train", "val"))
    run = train(trial, method, LEARNERS[method], 75_000, tasks, validation)
    return tested(trial, LEARNERS[method], run, benchmark_episodes(source, "test"))


def from_mini(trial, source):
    tasks = benchmark_episodes(source, "test")
    return tested(trial, LEARNERS["protonet"], trial.recipe("protonet", "mini-imagenet", **MINI), tasks)


def small(trial, source):
    def episodes(name, split, **bounds):
        classes = getattr(mj.data.load(name, size=32), split)
        within = classes.families() if name == "omniglot-lake" else None
        return mj.data.variable_episodes(
            replace(classes, x=mj.data.with_channels(classes.x, 3)), within=within, **bounds
        )

    tasks, validation = (
        mj.data.mixture([episodes(name, split, **TRAINING_BOUNDS) for name in ("omniglot-lake", "fc100")])
        for split in ("train", "val")
    )
    learner = mj.protonet(mj.models.Conv4(filters=32), ways=WAYS, norm="running")
    return tested(trial, learner, train(trial, "small", learner, 400, tasks, validation), episodes(*SMALL_SETS[source]))


def figures(results):
    return {
        f"accuracy-by-{axis}": mj.plots.curves(
            {"": {name: result[f"by_{axis}"] for name, result in sorted(results.items())}},
            xlabel=axis,
            ylabel="accuracy, %",
        )
        for axis in ("ways", "shots")
    }


ROWS = {
    f"small-{source}": Row(partial(small, source=source), deviations=["not the benchmark"]) for source in SMALL_SETS
}
CONV4 = "Conv4 from scratch on 84 pixels, for a pre-trained ResNet on 126"
for method, accuracies in PUBLISHED.items():
    for source, published in zip(SOURCES, accuracies, strict=True):
        row = partial(benchmark, method=method, source=source)
        ROWS[f"{method}-{source}"] = Row(row, published, deviations=[CONV4, "300 images a class"])
# miniImageNet's training classes may be among ImageNet's test classes, so that source is left out.
for source, published in zip(SOURCES[1:], PUBLISHED["protonet"][1:], strict=True):
    deviations = [CONV4, "a short 20-way training on 64 classes of ImageNet, for 712"]
    ROWS[f"from-mini-{source}"] = Row(partial(from_mini, source=source), published, deviations=deviations)

if __name__ == "__main__":
    main(__file__, ROWS, figures)
