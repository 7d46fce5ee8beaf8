"""ANIL, BOIL, MAML++, iMAML, Meta-LSTM, R2-D2, Baseline++ and SimpleShot, against their papers' Conv4 figures.

Each row is the command line's recipe with the paper's network, inner loop, meta-batch and schedule, where those
are known. `--steps` shortens the rate's decay too. R2-D2, Baseline++ and SimpleShot train one model for all of a
data set's columns. The R2-D2 Omniglot and BOIL CIFAR figures could not be confirmed in the papers themselves.
"""

from metajax.experiments import Recipe, Row, main
from metajax.recipes import METHODS

OMNIGLOT = [("omniglot", 5, 1), ("omniglot", 5, 5), ("omniglot", 20, 1), ("omniglot", 20, 5)]
MINI, CIFAR_FS, FC100 = ([(data, 5, 1), (data, 5, 5)] for data in ("mini-imagenet", "cifar-fs", "fc100"))
LIKE_MAML = {"norm": "transductive", "outer_rate": 1e-3, "zero_head": False}
UNPUBLISHED_STEPS = 60_000
DEVIATIONS = {
    "anil": ["a head over the whole last map, and batch norm with a scale"],
    "maml-plus-plus": ["one model for an ensemble of three"],
    "ridge": ["64 filters in every block"],
    "baseline-plus-plus": ["Adam on balanced batches of 128, without augmentation"],
    "simple-shot": ["Adam on balanced batches of 128, without augmentation"],
}


def inner(steps, rate, test_steps=None, **choices):
    return {**LIKE_MAML, "inner_steps": steps, "inner_rate": rate, "test_steps": test_steps or steps, **choices}


BOIL = inner(1, 0.5, width=64, tasks_per_step=4)
PLUS_PLUS = inner(5, 0.1, model="conv4", tasks_per_step=8, anneal_steps=5_000)
IMAML = {"adapt": "all", "solver_steps": 5}
META_LSTM = {"norm": "support", "hidden": 20, "tasks_per_step": 1}
TABLES = [  # method, columns, published figures, the paper's outer steps, settings
    ("anil", OMNIGLOT[2:], [96.2, 98.0], 60_000, inner(5, 2.0, tasks_per_step=16)),
    ("anil", MINI, [46.7, 61.5], 60_000, inner(5, 0.05, 10)),
    ("boil", MINI + CIFAR_FS + FC100, [49.61, 66.45, 58.0, 73.6, 38.9, 51.7], 30_000, BOIL),
    ("maml-plus-plus", OMNIGLOT, [99.47, 99.93, 97.65, 99.33], 50_000, PLUS_PLUS),
    ("maml-plus-plus", MINI, [52.15, 68.32], 50_000, inner(5, 0.01, width=48, tasks_per_step=2, anneal_steps=7_500)),
    ("imaml", OMNIGLOT[:2], [99.16, 99.67], None, inner(16, 0.1, proximal=2.0, **IMAML)),
    ("imaml", OMNIGLOT[2:], [94.46, 98.69], None, inner(25, 0.1, proximal=2.0, **IMAML)),
    ("imaml", MINI[:1], [48.96], None, inner(10, 0.05, proximal=0.5, **IMAML)),
    ("meta-lstm", MINI[:1], [43.44], 75_000, inner(12, 0.01, **META_LSTM)),
    ("meta-lstm", MINI[1:], [60.60], 50_000, inner(5, 0.01, **META_LSTM)),
    ("ridge", OMNIGLOT, [98.55, 99.66, 94.70, 98.91], None, {"train_ways": 60}),
    ("ridge", MINI, [49.5, 65.4], None, {"train_ways": 16}),
    ("ridge", CIFAR_FS, [65.3, 79.4], None, {"train_ways": 20}),
    ("baseline-plus-plus", MINI, [48.24, 66.43], 120_000, {"test_steps": 100}),  # 400 epochs
    ("simple-shot", MINI, [49.69, 66.92], 27_000, {}),  # 90 epochs
]  # fmt: skip


def recipe(method, data, ways, shots, steps, choices):
    choices = {**choices, **dict.fromkeys(("steps", "decay_steps"), steps or UNPUBLISHED_STEPS)}
    if METHODS[method].fixed_ways:
        choices = {"queries": shots if data == "omniglot" else 15, **choices}
    return Recipe(method, data, ways, shots, choices, decays_with_steps=True)


ROWS = {}
for method, columns, figures, steps, choices in TABLES:
    deviations = ["a cosine schedule, and clipped gradients", *DEVIATIONS.get(method, ())]
    for (data, ways, shots), published in zip(columns, figures, strict=True):
        row = recipe(method, data, ways, shots, steps, choices)
        ROWS[f"{method}-{data.removesuffix('-imagenet')}-{ways}w{shots}s"] = Row(row, published, steps, deviations)
MISSES = {
    "anil-omniglot-20w1s": "a twentieth of the steps; validation still rose, and a lower inner rate helped little",
    "boil-fc100-5w1s": "a twentieth of the steps; training accuracy was still low",
    "maml-plus-plus-omniglot-5w1s": "a fiftieth of the steps, which ends before the multi-step loss has annealed",
    "imaml-omniglot-5w1s": "a short run, whose five solver steps leave a quarter of the residual; a fifth of λ helped "
    "little. Adapting only the head, as the command line does, learns far sooner",
    "meta-lstm-mini-5w1s": "500 single episodes, under a hundredth of the paper's",
    **{
        f"{method}-mini-5w{shots}s": "under three passes over the images; validation still rose"
        for method in ("baseline-plus-plus", "simple-shot")
        for shots in (1, 5)
    },
}

if __name__ == "__main__":
    main(__file__, ROWS)
