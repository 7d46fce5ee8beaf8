"""Finn, Abbeel and Levine 2017, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks".

The authors' classification loss is `ways` times the mean cross-entropy, so their inner rates are multiplied
by `ways` here. Their batch norm is transductive, and has a shift that is meta-learned but not adapted.
A "pretrained" network is fitted to all the waves at once. The CIFAR-FS figures are as Lee et al. 2019 quote them,
and those for FC100 and for hard tasks are from Sun et al. 2019. The paper's 2D navigation is a row of
`reinforcement`.
"""

from functools import partial

import jax
import optax

import metajax as mj
from metajax.experiments import Row, main

SMALL = jax.nn.initializers.truncated_normal(0.01)
NORM = {"norm_scale": False, "epsilon": 1e-3}
SINUSOID_DEVIATIONS = (
    "LeCun initialisation: from the code's 0.01, most units die and the loss stays near 3.5",
    "after the first step the rate is limited by the curvature, or a few episodes diverge",
)
OMNIGLOT_DEVIATIONS = ("another random split of the characters", "anti-aliased images")


def outside_the_norm(path):
    return "norm" not in path and "shift" not in path


def sinusoid(trial, suffix, test_steps):
    learner = partial(mj.maml, mj.models.MLP(), mj.losses.mse, steps=0 if suffix else 1)
    tasks, validation = mj.data.sinusoids(10, 10), mj.data.sinusoids(5, 20)
    setup = mj.Setup(learner(optax.sgd(0.01)), tasks, optax.adam(1e-3), 70_000, 25, validation, 2_000, 2_000)
    run = trial.train(f"sinusoid{suffix}", setup, log_every=500)
    tested = learner(mj.rules.stable_sgd(0.01), test_steps=test_steps)  # its first step is plain SGD's
    return trial.test(tested, run, mj.data.sinusoids(5, 100), episodes=10_000)


def classify(trial, name, learner, data, ways, shots, queries, tasks_per_step, optimizer):
    tasks = mj.data.episodes(data.train, ways, shots, queries)
    tasks = mj.data.hard_tasks(tasks) if name.endswith("-hard") else tasks
    validation, test = (mj.data.episodes(split, ways, shots, shots) for split in (data.val, data.test))
    run = trial.train(name, mj.Setup(learner, tasks, optimizer, 60_000, tasks_per_step, validation))
    return trial.test(learner, run, test)


def omniglot(trial, name, method, ways, shots, conv=True):
    if conv:
        head = jax.nn.initializers.normal(1.0)
        model = mj.models.Conv4(ways, 64, pool=False, spatial_mean=True, head_init=head, **NORM)
    else:
        model = mj.models.MLP(ways, (256, 128, 64, 64), batch_norm=True, kernel_init=SMALL, **NORM)
    rate, steps, test_steps, tasks_per_step = (0.4, 1, 3, 32) if ways == 5 else (0.1, 5, 5, 16)
    options = {"steps": steps, "test_steps": test_steps, "adapt": outside_the_norm, "norm": "transductive"}
    learner = method(model, inner=optax.sgd(rate * ways), **options)
    data = mj.data.load("omniglot-shuffled")
    return classify(trial, name, learner, data, ways, shots, shots, tasks_per_step, optax.adam(1e-3))


def photographs(trial, name, method, data, shots):
    options = {"steps": 5, "test_steps": 10, "adapt": outside_the_norm, "norm": "transductive"}
    learner = method(mj.models.Conv4(5, 32, **NORM), inner=optax.sgd(0.01 * 5), **options)
    # The authors clip each entry at 10, on a loss that is summed over 75 queries and divided by the shots.
    optimizer = optax.chain(optax.clip(10 * shots / 75), optax.adam(1e-3))
    return classify(trial, name, learner, mj.data.load(data), 5, shots, 15, 4 if shots == 1 else 2, optimizer)


ROWS = {
    f"sinusoid-5s-{steps}step{suffix}": Row(
        partial(sinusoid, suffix=suffix, test_steps=steps), published, 70_000, SINUSOID_DEVIATIONS
    )
    for suffix, figures in {"": [0.67, 0.38, 0.35], "-pretrained": [2.41, 2.23, 2.19]}.items()
    for steps, published in zip([1, 5, 10], figures, strict=True)
}
# The first-order Omniglot figures are from the Reptile paper, whose authors ran MAML's code.
for suffix, method, conv, figures in [
    ("", mj.maml, True, [98.7, 99.9, 95.8, 98.9]),
    ("-first-order", mj.fomaml, True, [98.3, 99.2, 89.4, 97.9]),
    ("-no-conv", mj.maml, False, [89.7, 97.5]),
]:
    for (ways, shots), published in zip([(5, 1), (5, 5), (20, 1), (20, 5)], figures, strict=False):
        name = f"omniglot-{ways}w{shots}s{suffix}"
        measure = partial(omniglot, name=name, method=method, ways=ways, shots=shots, conv=conv)
        ROWS[name] = Row(measure, published, 60_000, OMNIGLOT_DEVIATIONS)
for data, suffix, method, figures in [
    ("mini-imagenet", "", mj.maml, [48.70, 63.11]),
    ("mini-imagenet", "-first-order", mj.fomaml, [48.07, 63.15]),
    ("mini-imagenet", "-hard", mj.maml, [49.1, 64.1]),
    ("cifar-fs", "", mj.maml, [58.9, 71.5]),
    ("fc100", "", mj.maml, [38.1, 50.4, 56.2]),
    ("fc100", "-hard", mj.maml, [39.9, 51.7, 57.2]),
]:
    for shots, published in zip([1, 5, 10], figures, strict=False):
        name = f"{data.removesuffix('-imagenet')}-5w{shots}s{suffix}"
        ROWS[name] = Row(partial(photographs, name=name, method=method, data=data, shots=shots), published, 60_000)
MISSES = {"mini-5w1s": "a thirtieth of the paper's steps"}

if __name__ == "__main__":
    main(__file__, ROWS)
