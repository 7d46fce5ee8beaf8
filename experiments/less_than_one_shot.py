"""Sucholutsky and Schonlau 2021, "'Less Than One'-Shot Learning: Learning N Classes From M < N Samples".

A construction's row counts the classes that it gives some part of the plane. The MNIST rows go beyond the
paper: five prototypes, learned on the training images, classify the ten digits of the test images.
"""

from functools import partial

import jax
import numpy as np

import metajax as mj
from metajax.experiments import Row, main
from metajax.soft import constructions

CONSTRUCTIONS = {  # with the number of classes that the theorem states
    "3-from-2": (constructions.line(3), 3),
    "8-from-2": (constructions.line(8), 8),
    "star-9-from-5": (constructions.star(5), 9),
    "polygon-10-from-5": (constructions.polygon(5), 10),
    "wheel-16-from-6": (constructions.wheel(6), 16),
    "circles-6-from-5": (constructions.circles(), 6),
}
PROTOTYPES = 5


def count_classes(trial, prototypes):
    sides = np.linspace(prototypes.points.min(), prototypes.points.max(), 401)
    classes = prototypes.predict(np.stack(np.meshgrid(sides, sides), -1).reshape(-1, 2))
    return mj.Score("classes", np.array([len(np.unique(classes))]))


def learned(trial):
    train, test = (mj.data.examples("mnist", split) for split in ("train", "test"))
    trial.notes["steps"] = steps = trial.steps or 4_000
    prototypes = mj.soft.learn_prototypes(train.x, train.y, PROTOTYPES, jax.random.key(trial.seed), steps=steps)
    return mj.Score("accuracy", np.asarray(prototypes.predict(test.x) == test.y))


def hard_bound(trial):
    """Hard labels name five digits at most. At best they are the commonest, and none of them is ever missed."""
    y = mj.data.examples("mnist", "test").y
    return mj.Score("accuracy", np.isin(y, np.argsort(np.bincount(y))[-PROTOTYPES:]))


def figures(results):
    classifiers = {name: prototypes for name, (prototypes, _) in CONSTRUCTIONS.items()}
    return {"regions": mj.plots.decision_regions(classifiers, reach={"circles-6-from-5": 3})}


ROWS = {name: Row(partial(count_classes, prototypes=p), classes) for name, (p, classes) in CONSTRUCTIONS.items()}
ROWS |= {"mnist-5-learned": Row(learned), "mnist-5-hard-upper-bound": Row(hard_bound)}

if __name__ == "__main__":
    main(__file__, ROWS, figures)
