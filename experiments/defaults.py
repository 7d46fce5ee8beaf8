"""What `metajax train` and `metajax eval` give with their default settings. No paper publishes these."""

from functools import partial

import metajax as mj
from metajax.experiments import Row, by_recipe, main

ROWS = {
    f"{method}-{data}": Row(partial(by_recipe, method=method, data=data))
    for data, kind in {"omniglot": "characters", "sinusoid": "regression"}.items()
    for method, recipe in mj.recipes.METHODS.items()
    if kind in recipe.defaults and not recipe.pretraining
}
ROWS["maml-omniglot-bfloat16"] = Row(partial(by_recipe, method="maml", data="omniglot", bfloat16=True))

if __name__ == "__main__":
    main(__file__, ROWS)
