"""Nichol, Achiam and Schulman 2018, "On First-Order Meta-Learning Algorithms".

One model fills several rows: it is trained with 10 or 15 shots whatever the test, and batch norm is chosen
at test time. The inner Adam has β₁ = 0 and is never reset.
"""

from functools import partial
from typing import NamedTuple

import optax

import metajax as mj
from metajax.experiments import Row, main


class Protocol(NamedTuple):
    rate: float
    batch_size: int
    steps: int
    train_shots: int
    outer_steps: int
    test_batch_size: dict  # by shots


PROTOCOLS = {
    ("omniglot", 5): Protocol(1e-3, 10, 5, 10, 100_000, {1: 5, 5: 5}),
    ("omniglot", 20): Protocol(5e-4, 20, 10, 10, 200_000, {1: 10, 5: 10}),
    ("mini", 5): Protocol(1e-3, 10, 8, 15, 100_000, {1: 5, 5: 15}),
}
PUBLISHED = {  # inductive, transductive
    ("omniglot", 5, 1): (95.39, 97.68),
    ("omniglot", 5, 5): (98.90, 99.48),
    ("omniglot", 20, 1): (88.14, 89.43),
    ("omniglot", 20, 5): (96.65, 97.12),
    ("mini", 5, 1): (47.07, 49.97),
    ("mini", 5, 5): (62.74, 65.99),
}


def measure(trial, name, ways, shots, norm):
    protocol = PROTOCOLS[name, ways]
    if name == "omniglot":
        data, model = mj.data.load("omniglot-shuffled"), mj.models.Conv4(ways, 64, pool=False, epsilon=1e-3)
    else:
        data, model = (mj.data.load("mini-imagenet"), mj.models.Conv4(ways, 32, pool_padding="SAME", epsilon=1e-3))
    learner = partial(
        mj.reptile,
        model,
        inner=optax.adam(protocol.rate, b1=0.0),
        steps=protocol.steps,
        test_steps=50,
        batch_size=protocol.batch_size,
        carry_inner_state=True,
    )
    # Reptile's update ignores the queries, so training takes the cheapest way to score them.
    tasks = mj.data.episodes(data.train, ways, protocol.train_shots, queries=1)
    outer = optax.sgd(optax.linear_schedule(1.0, 0.0, protocol.outer_steps))
    setup = mj.Setup(learner(norm="transductive"), tasks, outer, protocol.outer_steps, tasks_per_step=5)
    run = trial.train(f"{name}-{ways}w", setup)
    test = mj.data.episodes(data.test.rotated(False), ways, shots, queries=1)
    return trial.test(learner(norm=norm, test_batch_size=protocol.test_batch_size[shots]), run, test, 10_000)


ROWS = {}
for (name, ways, shots), figures in PUBLISHED.items():
    for norm, published in zip(["support", "transductive"], figures, strict=True):
        deviations = ["Adam's moments are averaged over a step's tasks, not handed from one to the next"]
        if name == "omniglot":
            deviations += ["another random split, with 1,100 training characters for 1,200", "anti-aliased images"]
        if norm == "support":
            deviations += ["statistics of the support set alone, where the paper adds the one query"]
        ROWS[f"{name}-{ways}w{shots}s" + "-transductive" * (norm == "transductive")] = Row(
            partial(measure, name=name, ways=ways, shots=shots, norm=norm),
            published,
            PROTOCOLS[name, ways].outer_steps,
            deviations,
        )

if __name__ == "__main__":
    main(__file__, ROWS)
