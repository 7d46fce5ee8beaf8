"""Li, Zhou, Chen and Li 2017, "Meta-SGD: Learning to Learn Quickly for Few-Shot Learning".

There is no official code. The image figures are as later papers quote them. The sinusoid rows use MAML's task,
against the figures that Park and Oliva 2019 ("Meta-Curvature") measured for Meta-SGD on it.
"""

from functools import partial

import optax

import metajax as mj
from metajax.experiments import Row, main

UNCONFIRMED = "the rates, meta-batch and schedule follow MAML's, because the paper's could not be confirmed"


def sinusoid(trial, shots):
    learner, tasks = mj.meta_sgd(mj.models.MLP(), mj.losses.mse, rate=0.01), mj.data.sinusoids(shots, 10)
    setup = mj.Setup(learner, tasks, optax.adam(1e-3), 70_000, 25, tasks, 2_000, 2_000)
    run = trial.train(f"sinusoid-{shots}s", setup, log_every=500)
    return trial.test(learner, run, mj.data.sinusoids(shots, 100), episodes=10_000)


def classify(trial, name, ways, shots):
    if name == "omniglot":
        data, model = mj.data.load("omniglot-shuffled"), mj.models.Conv4(ways, 64, hidden=(32,))
        rate, queries, tasks_per_step = 0.4, shots, 32 if ways == 5 else 16
    else:
        data, model = mj.data.load("mini-imagenet"), mj.models.Conv4(ways, 32)
        rate, queries, tasks_per_step = 0.05, 15, 4 if shots == 1 else 2
    learner = mj.meta_sgd(model, rate=rate, norm="transductive")
    tasks, validation, test = (
        mj.data.episodes(split, ways, shots, queries) for split in (data.train, data.val, data.test)
    )
    setup = mj.Setup(learner, tasks, optax.adam(1e-3), 60_000, tasks_per_step, validation)
    return trial.test(learner, trial.train(f"{name}-{ways}w{shots}s", setup), test)


ROWS = {
    f"sinusoid-{shots}s": Row(partial(sinusoid, shots=shots), published, 70_000)
    for shots, published in {5: 0.48, 10: 0.26}.items()
}
for name, figures in {"omniglot": [99.53, 99.93, 95.93, 98.97], "mini": [50.47, 64.03, 17.6, 28.9]}.items():
    for (ways, shots), published in zip([(5, 1), (5, 5), (20, 1), (20, 5)], figures, strict=True):
        measure = partial(classify, name=name, ways=ways, shots=shots)
        ROWS[f"{name}-{ways}w{shots}s"] = Row(measure, published, deviations=[UNCONFIRMED])

if __name__ == "__main__":
    main(__file__, ROWS)
