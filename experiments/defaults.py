"""What `metajax train` and `metajax eval` give with their default settings. No paper publishes these."""

import metajax as mj
from metajax.experiments import Recipe, Row, main

ROWS = {
    f"{method}-{data}": Row(Recipe(method, data))
    for data, kind in {"omniglot": "characters", "sinusoid": "regression"}.items()
    for method, recipe in mj.recipes.METHODS.items()
    if kind in recipe.defaults and not recipe.pretraining
}
ROWS["maml-omniglot-bfloat16"] = Row(Recipe("maml", "omniglot", choices={"bfloat16": True}))

if __name__ == "__main__":
    main(__file__, ROWS)
