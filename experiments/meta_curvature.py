"""Park and Oliva 2019, "Meta-Curvature".

The figures are those of the authors' poster, for one model. The tasks and the schedule are MAML's.
"""

from functools import partial

import optax

import metajax as mj
from metajax.experiments import Row, main

LECUN = ["LeCun initialisation"]


def sinusoid(trial, shots):
    learner = mj.meta_curvature(mj.models.MLP(), mj.losses.mse, optax.sgd(0.01), steps=1)
    tasks = mj.data.sinusoids(shots, queries=10)
    setup = mj.Setup(learner, tasks, optax.adam(1e-3), 70_000, 25, tasks, 2_000, 2_000)
    run = trial.train(f"sinusoid-{shots}s", setup, log_every=500)
    return trial.test(learner, run, mj.data.sinusoids(shots, queries=100), episodes=10_000)


ROWS = {
    f"sinusoid-{shots}s": Row(partial(sinusoid, shots=shots), published, 70_000, LECUN)
    for shots, published in {5: 0.41, 10: 0.20}.items()
}

if __name__ == "__main__":
    main(__file__, ROWS)
