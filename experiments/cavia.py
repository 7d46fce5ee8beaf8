"""Zintgraf, Shiarlis, Kurin, Hofmann and Whiteson 2019, "Fast Context Adaptation via Meta-Learning" (CAVIA).

The settings are the defaults of the authors' code: five context parameters, and one step at a rate of 1. The paper's
figure could not be confirmed, so the row is paired with MAML, on the same network and schedule at a rate of 0.01.
"""

import optax

import metajax as mj
from metajax.experiments import Row, main


def score(trial, name, learner):
    tasks = mj.data.sinusoids(shots=10, queries=10)
    setup = mj.Setup(learner, tasks, optax.adam(1e-3), 50_000, 25, tasks, 2_000, 2_000)
    run = trial.train(name, setup, log_every=500)
    return trial.test(learner, run, mj.data.sinusoids(shots=10, queries=100), episodes=10_000)


def sinusoid(trial):
    model = mj.models.MLP(hidden=(40, 40))
    cavia = score(trial, "cavia", mj.cavia(model, mj.losses.mse, optax.sgd(1.0), steps=1, context=5))
    maml = score(trial._replace(trained=[]), "maml", mj.maml(model, mj.losses.mse, optax.sgd(0.01), steps=1))
    trial.compare(cavia, maml, "MAML")
    return cavia


ROWS = {"sinusoid-10s": Row(sinusoid, None, 50_000, ["LeCun initialisation", "no task's gradient is clipped"])}

if __name__ == "__main__":
    main(__file__, ROWS)
