"""Meta-reinforcement learning: MAML with TRPO (Finn et al. 2017) and RL² (Duan et al. 2016).

Each row is `metajax train` with its default settings. Navigation is the task of the MAML authors' code, whose reward
is minus the distance. Their figure is a mean over 40 goals, which is uncertain by about 2. The bandits have five
arms and ten pulls. There, pulling at random earns 5, and no policy can expect more than 6.66, which dynamic
programming gives.
"""

from functools import partial

import jax

import metajax as mj
from metajax.experiments import Row, main

NAVIGATION = [
    "a policy of 64-64 units, for 100-100",
    "the meta-gradient has its sampling terms",
    "advantages are generalised (λ = 0.9), and neither normalised nor discounted",
]
BANDITS = ["a GRU of 32 units, trained with Adam and without a critic, for 256 units and TRPO"]
PLOTS = {}


def measure(trial, method, data, episodes):
    trained = trial.recipe(method, data)
    score = trial.test(trained.learner, trained, trained.tasks(), episodes)
    returns = score.details["returns"].mean(0)
    trial.notes["also"] = {f"by {trained.learner.stage} so far": ", ".join(f"{value:.2f}" for value in returns)}
    PLOTS[data] = partial(mj.plots.behaviour, trained.learner, trained.params, trained.tasks(), jax.random.key(0))
    return score


ROWS = {
    "maml-trpo-navigation": Row(
        partial(measure, method="maml-trpo", data="navigation", episodes=2_000), -11.68, 500, NAVIGATION
    ),
    "rl2-bandits": Row(partial(measure, method="rl2", data="bandits", episodes=100_000), 6.7, deviations=BANDITS),
}

if __name__ == "__main__":
    main(__file__, ROWS, lambda results: {name: plot() for name, plot in PLOTS.items()})
