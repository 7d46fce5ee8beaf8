"""Snell, Swersky and Zemel 2017, "Prototypical Networks for Few-shot Learning".

Training has more ways than testing, so one model fills the 5-way and the 20-way column. The "short" rows
spend their images on more classes and fewer queries, which suits a CPU, and one model fills all four.
"tempered" divides the squared distances by √width, as the command line does for photographs.
"""

from functools import partial

import optax

import metajax as mj
from metajax.experiments import Recipe, Row, main

OMNIGLOT = {(5, 1): 98.8, (5, 5): 99.7, (20, 1): 96.0, (20, 5): 98.9}
MINI = {1: (30, 49.42, 46.61), 5: (20, 68.20, 65.77)}  # by shots: training ways, accuracy, and that if trained 5-way
EPISODES = 20_000  # the paper stops when validation stalls; by now the rate has halved ten times
SHORT = {"steps": 1_500, "decay_steps": 1_500, "train_shots": 3, "queries": 3, "tasks_per_step": 1}


def paper(trial, name, train_ways, queries, ways, shots, tempered=False):
    data, model = mj.data.load(name), mj.models.Conv4()
    learner = mj.protonet(mj.models.tempered(model) if tempered else model, norm="running")
    optimizer = optax.adam(optax.exponential_decay(1e-3, 2_000, 0.5, staircase=True))
    tasks = mj.data.episodes(data.train, train_ways, shots, queries)
    validation = mj.data.episodes(data.val, 5, shots, queries)
    setup = mj.Setup(learner, tasks, optimizer, EPISODES, 1, validation)
    run = trial.train(f"{name}-{train_ways}w{shots}s" + "-tempered" * tempered, setup)
    return trial.test(learner, run, mj.data.episodes(data.test, ways, shots, queries))


ROWS = {}
for (ways, shots), published in OMNIGLOT.items():
    deviations = ["anti-aliased images", "1,028 training characters for 1,200"]
    measure = partial(paper, name="omniglot", train_ways=60, queries=5, ways=ways, shots=shots)
    ROWS[f"omniglot-{ways}w{shots}s"] = Row(measure, published, deviations=deviations)
    ROWS[f"omniglot-{ways}w{shots}s-short"] = Row(
        Recipe("protonet", "omniglot", ways, shots),
        published,
        deviations=[*deviations, "the command line's defaults"],
    )
for shots, (train_ways, published, five_way) in MINI.items():
    measure = partial(paper, name="mini-imagenet", train_ways=train_ways, queries=15, ways=5, shots=shots)
    ROWS[f"mini-5w{shots}s"] = Row(measure, published)
    ROWS[f"mini-5w{shots}s-tempered"] = Row(partial(measure, tempered=True), published, deviations=["tempered"])
    ROWS[f"mini-5w{shots}s-trained-5-way"] = Row(partial(measure, train_ways=5), five_way)
# The CIFAR figures are as Lee et al. 2019 quote them.
for data, figures in {"mini-imagenet": [49.42, 68.20], "cifar-fs": [55.5, 72.0], "fc100": [35.3, 48.6]}.items():
    for shots, published in zip([1, 5], figures, strict=True):
        measure = Recipe("protonet", data, 5, shots, SHORT)
        deviations = ["one short 20-way 3-shot training", "tempered"]
        ROWS[f"{data.removesuffix('-imagenet')}-5w{shots}s-short"] = Row(measure, published, deviations=deviations)
MISSES = {
    "mini-5w1s": "untempered distances start the loss in the hundreds, and training spends its high rates on shrinking "
    "them. The tempered short row scores the same from a twentieth of the images",
    **dict.fromkeys(["mini-5w1s-short", "mini-5w5s-short"], "under five passes over the images; validation still rose"),
}

if __name__ == "__main__":
    main(__file__, ROWS)
