"""Snell, Swersky and Zemel 2017, "Prototypical Networks for Few-shot Learning".

Training has more ways than testing, so one model fills the 5-way and the 20-way column. The "short" rows
spend their images on more classes and fewer queries, which suits a CPU, and one model fills all four.
"""

from functools import partial

import optax

import metajax as mj
from metajax.experiments import Row, by_recipe, main

OMNIGLOT = {(5, 1): 98.8, (5, 5): 99.7, (20, 1): 96.0, (20, 5): 98.9}
MINI = {1: (30, 49.42), 5: (20, 68.20)}  # by shots: the training ways, and the published accuracy
EPISODES = 20_000  # the paper stops when validation stalls; by now the rate has halved ten times


def paper(trial, name, train_ways, queries, ways, shots):
    data, learner = mj.data.load(name), mj.protonet(mj.models.Conv4(), norm="running")
    optimizer = optax.adam(optax.exponential_decay(1e-3, 2_000, 0.5, staircase=True))
    tasks = mj.data.episodes(data.train, train_ways, shots, queries)
    validation = mj.data.episodes(data.val, 5, shots, queries)
    run = trial.train(f"{name}-{shots}s", mj.Setup(learner, tasks, optimizer, EPISODES, 1, validation))
    return trial.test(learner, run, mj.data.episodes(data.test, ways, shots, queries))


ROWS = {}
for (ways, shots), published in OMNIGLOT.items():
    deviations = ["anti-aliased images", "1,028 training characters for 1,200"]
    measure = partial(paper, name="omniglot", train_ways=60, queries=5, ways=ways, shots=shots)
    ROWS[f"omniglot-{ways}w{shots}s"] = Row(measure, published, deviations=deviations)
    ROWS[f"omniglot-{ways}w{shots}s-short"] = Row(
        partial(by_recipe, method="protonet", data="omniglot", ways=ways, shots=shots),
        published,
        deviations=[*deviations, "the command line's defaults"],
    )
for shots, (train_ways, published) in MINI.items():
    measure = partial(paper, name="mini-imagenet", train_ways=train_ways, queries=15, ways=5, shots=shots)
    ROWS[f"mini-5w{shots}s"] = Row(measure, published)
for data, figures in {"cifar-fs": [55.5, 72.0], "fc100": [35.3, 48.6]}.items():  # as Lee et al. 2019 quote them
    for shots, published in zip([1, 5], figures, strict=True):
        choices = {"steps": 1_500, "decay_steps": 1_500, "train_shots": 3, "queries": 3}
        measure = partial(by_recipe, method="protonet", data=data, ways=5, shots=shots, **choices)
        ROWS[f"{data}-5w{shots}s-short"] = Row(measure, published, deviations=["one short 20-way 3-shot training"])
ROWS["mini-5w1s"] = ROWS["mini-5w1s"]._replace(
    miss="stopped at 8,000 of 20,000 episodes while validation still rose. Training accuracy was low too, so it "
    "underfits: the rate halves before the large initial distances have shrunk"
)

if __name__ == "__main__":
    main(__file__, ROWS)
