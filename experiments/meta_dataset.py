"""Triantafillou et al. 2020, "Meta-Dataset: A Dataset of Datasets for Learning to Learn from Few Examples".

The "benchmark" rows train a Prototypical Network on ImageNet and test it on each of the ten sources. Images come
from tensorflow-datasets, or from the folder with the source's name inside the one that META_DATASET names.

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
PUBLISHED = {
    "ilsvrc_2012": 50.50, "omniglot": 59.98, "aircraft": 53.10, "cu_birds": 68.79, "dtd": 66.56,
    "quickdraw": 48.96, "fungi": 39.71, "vgg_flower": 85.27, "traffic_sign": 47.12, "mscoco": 41.00,
}  # fmt: skip
SMALL = {  # the data, and which of its classes are tested
    "omniglot": ("omniglot-lake", "test"),
    "fc100": ("fc100", "test"),
    "mnist": ("mnist", "all"),
    "signs": (FOLDERS / "signs", "all"),
    "textures": (FOLDERS / "textures", "all"),
}
WAYS, MOST_SHOTS = 50, 30  # the sampler's bound, and the last count that is plotted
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

    inner = learner.on_embeddings
    return learner._replace(test=test, on_embeddings=inner and with_breakdown(inner))


def train_and_test(trial, name, model, steps, tasks, validation, test):
    learner = mj.protonet(model, ways=WAYS, norm="running")
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    run = trial.train(name, mj.Setup(learner, tasks, optimizer, steps, 1, validation, steps // 2, 50))
    score = trial.test(with_breakdown(learner), run, test, episodes=600)
    ways, asked, right = (score.details[name] for name in ("ways", "asked", "right"))
    trial.notes["by_ways"] = [percent(score.values[ways == n].sum(), np.sum(ways == n)) for n in range(WAYS + 1)]
    trial.notes["by_shots"] = list(map(percent, right.sum(0), asked.sum(0)))
    return score


def percent(part, whole):
    return round(float(100 * part / whole), 1) if whole else None


def benchmark(trial, source):
    def episodes(source, split):
        folder = FOLDERS / source
        return mj.data.meta_dataset(source, split, folder if folder.exists() else None, per_class=300)

    tasks, validation = episodes("ilsvrc_2012", "train"), episodes("ilsvrc_2012", "val")
    return train_and_test(trial, "benchmark", mj.models.Conv4(), 75_000, tasks, validation, episodes(source, "test"))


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
    return train_and_test(trial, "small", mj.models.Conv4(filters=32), 400, tasks, validation, episodes(*SMALL[source]))


def figures(results):
    return {
        f"accuracy-by-{axis}": mj.plots.curves(
            {"": {name: result[f"by_{axis}"] for name, result in sorted(results.items())}},
            xlabel=axis,
            ylabel="accuracy, %",
        )
        for axis in ("ways", "shots")
    }


ROWS = {f"small-{source}": Row(partial(small, source=source), deviations=["not the benchmark"]) for source in SMALL}
for source, published in PUBLISHED.items():
    deviations = ["Conv4 from scratch on 84 pixels, for a pre-trained ResNet on 126", "300 images a class"]
    ROWS[f"benchmark-{source}"] = Row(partial(benchmark, source=source), published, deviations=deviations)

if __name__ == "__main__":
    main(__file__, ROWS, figures)
