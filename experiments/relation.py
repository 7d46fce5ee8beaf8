"""Sung, Yang, Zhang, Xiang, Torr and Hospedales 2018, "Learning to Compare: Relation Network for Few-Shot Learning".

The published figures are as later papers quote them. Their schedule halves the rate every 100,000 episodes, and needs a
GPU. These rows are the command line's defaults instead. Each is paired with a Prototypical Network that has the same
embedding and trains on the same episodes.
"""

from functools import partial

from metajax.experiments import Recipe, Row, main

OMNIGLOT = {(5, 1): 99.6, (5, 5): 99.8, (20, 1): 97.6, (20, 5): 99.1}
SHORT = {"train_ways": 15, "queries": 1, "tasks_per_step": 2, "steps": 2_000, "decay_steps": 2_000}
DEVIATIONS = ["a dense relation module over Conv4's flat embedding", "one short 15-way 1-shot training"]


def paired(trial, ways, shots):
    score = Recipe("relation", "omniglot", ways, shots, SHORT)(trial)
    baseline = Recipe("protonet", "omniglot", ways, shots, SHORT)(trial._replace(trained=[]))
    trial.compare(score, baseline, "ProtoNet")
    return score


ROWS = {
    f"omniglot-{ways}w{shots}s-short": Row(partial(paired, ways=ways, shots=shots), published, deviations=DEVIATIONS)
    for (ways, shots), published in OMNIGLOT.items()
}
MISSES = {"omniglot-5w1s-short": "4,000 episodes and a dense relation module; validation still rose"}

if __name__ == "__main__":
    main(__file__, ROWS)
