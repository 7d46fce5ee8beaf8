"""Andrychowicz et al. 2016, "Learning to learn by gradient descent by gradient descent".

Each row is the mean loss after the last step, on unseen instances that are the same for every optimizer. Each
baseline's rate is tuned for that loss, setting by setting, on other instances. The published values are read
off the paper's Figure 4, to about 10%. The MNIST transfers all use the LSTM of the first MNIST setting.
`mnist-mlp` is Metz et al.'s (2019) per-parameter MLP, trained by persistent evolution strategies (Vicol et al. 2021).
"""

from functools import cache, partial
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import metajax as mj
from metajax.experiments import Row, main
from metajax.optimizers import loss_curve, problems

BASELINES = {
    "adam": optax.adam,
    "rmsprop": optax.rmsprop,
    "momentum": partial(optax.sgd, momentum=0.9, nesterov=True),
    "sgd": optax.sgd,
}
SMALL = nn.initializers.normal(0.01)


def pixels(name, split):
    x, y, _ = mj.data.examples(name, split)
    return mj.Batch(np.uint8(x * 255 + 0.5), y)  # a quarter of the size


def mnist(split, hidden=(20,), activation=nn.sigmoid):
    return problems.supervised(mj.models.MLP(10, hidden, activation, kernel_init=SMALL), pixels("mnist", split))


def cifar(split):
    x, y, _ = pixels("cifar-fs", split)
    model = mj.models.Conv4(10, filters=(16, 16, 16), hidden=(32,))
    return problems.supervised(model, mj.Batch(x[y % 10 == 0], y[y % 10 == 0] // 10))


class Training(NamedTuple):
    problem: object  # split -> Problem
    rule: mj.Rule
    options: dict  # of `learn_to_optimize`
    rate: float
    steps: int
    tasks_per_step: int
    instances: int  # for the test; half as many tune a baseline or validate


# The paper's 20 units and 20-step truncations stall above the tuned baselines on MNIST, within a CPU's budget.
COMPACT = partial(mj.optimizers.lstm, hidden=8, scale=0.03, symmetric=True)
WHOLE = {"unroll": 100, "emphasis": 1.0}
EVOLVED = {"unroll": 10, "gradient": mj.gradients.evolution()}
TRAININGS = {
    "quadratic": Training(
        lambda _: problems.quadratics(), mj.optimizers.lstm(p=None, scale=1.0), {}, 6e-3, 2_000, 64, 2_000
    ),
    "mnist": Training(mnist, COMPACT(), WHOLE, 3e-2, 300, 1, 30),
    "mnist-mlp": Training(mnist, mj.optimizers.mlp(hidden=16, scale=0.01), EVOLVED, 3e-3, 1_500, 4, 30),
    "cifar": Training(cifar, COMPACT(groups=["block*"]), WHOLE, 3e-2, 300, 1, 4),
}
SETTINGS = {  # which LSTM, the problem, the steps, and the published losses of the LSTM and the baselines
    "quadratic": ("quadratic", TRAININGS["quadratic"].problem, 100, [0.04, 0.05, 0.06, 0.08, 0.21]),
    "mnist": ("mnist", mnist, 100, [0.24, 0.36, 0.34, 0.32, 0.45]),
    "mnist-200-steps": ("mnist", mnist, 200, [0.20, 0.29, 0.27, 0.25, 0.32]),
    "mnist-40-units": ("mnist", partial(mnist, hidden=(40,)), 100, [None] * 5),
    "mnist-2-layers": ("mnist", partial(mnist, hidden=(20, 20)), 100, [None] * 5),
    "mnist-relu": ("mnist", partial(mnist, activation=nn.relu), 100, [None] * 5),
    "cifar": ("cifar", cifar, 100, [None] * 5),
}


def learned(trial, name):
    training = TRAININGS[name]
    problem, steps = training.problem("train"), training.steps
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(training.rate, steps, 0.05))
    )
    learner = mj.learn_to_optimize(training.rule, problem, horizon=100, **training.options)
    validation = (problem, steps // 4, training.instances // 2)
    run = trial.train(name, mj.Setup(learner, problem, optimizer, steps, training.tasks_per_step, *validation))
    mj.save_optimizer(trial.runs / f"{name}.safetensors", training.rule, run.params)
    return mj.load_optimizer(trial.runs / f"{name}.safetensors")


def tuned(trial, baseline, problem, steps, instances):
    @cache
    @jax.jit
    def final_loss(rate):
        keys = jax.random.split(jax.random.key(1), instances)
        return jax.vmap(lambda key: loss_curve(problem, baseline(rate), steps, key)[-1])(keys).mean()

    def best_of(rates):
        return float(rates[np.nanargmin([final_loss(float(rate)) for rate in rates])])

    rate = best_of(4.0 ** np.arange(-6, 3))
    for factor in (2, 2**0.5, 2**0.25):
        rate = best_of([rate / factor, rate, rate * factor])
    trial.notes["rate"] = rate
    return baseline(rate)


def measure(trial, setting, name):
    training, make_problem, steps, _ = SETTINGS[setting]
    instances = trial.episodes or TRAININGS[training].instances
    if name in BASELINES:
        optimizer = tuned(trial, BASELINES[name], make_problem("train"), steps, max(1, instances // 2))
    else:
        optimizer = learned(trial, training if name == "lstm" else f"{training}-{name}")
    run = partial(loss_curve, make_problem("test"), optimizer, steps)
    keys = jax.random.split(jax.random.key(2), instances)
    curves = np.asarray(jax.lax.map(run, keys, batch_size=100 if instances >= 100 else None))
    trial.notes["curve"] = [float(f"{loss:.4g}") for loss in curves.mean(0)]
    return mj.Score("loss", curves[:, -1])


def figures(results):
    panels = {
        setting: {
            name: results[row]["curve"]
            for name in ["lstm", *BASELINES, "mlp"]
            if (row := f"{setting}-{name}") in results
        }
        for setting in SETTINGS
    }
    panels = {setting: lines for setting, lines in panels.items() if lines}
    return {"curves": mj.plots.curves(panels, xlabel="step", ylabel="loss", yscale="log")}


DEVIATIONS = {"quadratic": [], "mnist": ["8 units, symmetric", "one 100-step unroll, weighted towards its end"]}
DEVIATIONS["cifar"] = [*DEVIATIONS["mnist"], "ten classes of CIFAR-100 for CIFAR-10", "3x3 kernels", "100 steps"]
ROWS = {}
for setting, (training, _, _, published_losses) in SETTINGS.items():
    for name, published in zip(["lstm", *BASELINES], published_losses, strict=True):
        row = Row(partial(measure, setting=setting, name=name), published)
        trained = row._replace(paper_steps=50_000, deviations=DEVIATIONS[training])
        ROWS[f"{setting}-{name}"] = trained if name == "lstm" else row
ROWS["mnist-mlp"] = Row(partial(measure, setting="mnist", name="mlp"), deviations=["not in the paper"])
MISSES = {
    **dict.fromkeys(["quadratic-lstm", "mnist-lstm"], "a small share of the paper's training steps"),
    **dict.fromkeys(
        ["quadratic-adam", "quadratic-rmsprop"],
        "only the rate is tuned, on optax's defaults, and the plot is hard to read there",
    ),
}

if __name__ == "__main__":
    main(__file__, ROWS, figures)
