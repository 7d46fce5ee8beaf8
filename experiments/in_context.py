"""In-context learning: a transformer reads the support set, and no weight is updated.

The sinusoid rows score the same 10-shot episodes. MAML is trained as in its paper, and takes ten steps in testing.
"""

from functools import partial

import optax

import metajax as mj
from metajax.experiments import Recipe, Row, main


def waves():
    return mj.data.sinusoids(10, 100)


def maml(trial):
    learner = partial(mj.maml, mj.models.MLP(), mj.losses.mse, steps=1)
    tasks = mj.data.sinusoids(10, 10)
    setup = mj.Setup(learner(optax.sgd(0.01)), tasks, optax.adam(1e-3), 70_000, 25, waves(), 2_000, 2_000)
    run = trial.train("maml-sinusoid", setup, log_every=500)
    return trial.test(learner(mj.rules.stable_sgd(0.01), test_steps=10), run, waves())


ROWS = {"sinusoid-10s": Row(Recipe("in-context", "sinusoid", test=waves))}
ROWS["sinusoid-10s-maml"] = Row(maml)
for ways, shots in ((5, 1), (5, 5), (20, 1), (20, 5)):
    measure = Recipe("in-context", "omniglot", ways, shots)
    ROWS[f"omniglot-{ways}w{shots}s"] = Row(measure)

if __name__ == "__main__":
    main(__file__, ROWS)
