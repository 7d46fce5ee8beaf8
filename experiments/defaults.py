"""What `metajax train` and `metajax eval` give with their default settings. No paper publishes these."""

from functools import partial

import metajax as mj
from metajax.experiments import Row, main


def measure(trial, method, data):
    settings = mj.recipes.resolve(method, data, seed=trial.seed)
    setup = mj.recipes.setup(settings)
    run = trial.train(f"{method}-{data}", setup, settings={k: v for k, v in settings.items() if k != "steps"})
    trained = mj.recipes.Trained(setup.learner, run.params, run.state, settings, run.best_step)
    return trained.evaluate(trial.episodes or 1_000)


ROWS = {
    f"{method}-{data}": Row(partial(measure, method=method, data=data))
    for data, kind in {"omniglot": "characters", "sinusoid": "regression"}.items()
    for method, recipe in mj.recipes.METHODS.items()
    if kind in recipe.defaults
}

if __name__ == "__main__":
    main(__file__, ROWS)
