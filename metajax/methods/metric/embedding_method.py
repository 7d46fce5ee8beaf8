"""The settings that the methods which compare embeddings share."""

from typing import Any

from metajax.methods.recipe import Defaults, Normalised, Task, by_kind, table
from metajax.models.wrappers import tempered

DEFAULTS = table(
    ("model", "width", "train_ways", "queries", "steps"),
    characters=("conv4", 64, 60, 1, 1_500),
    photos=("conv4", 64, 20, 5, 10_000),
    features=("mlp", 128, 20, 5, 2_000),
    text=("cloze", 128, 100, 1, 1_500),
)
DEFAULTS = by_kind(DEFAULTS, {"norm": "running", "outer_rate": 5e-3, "tasks_per_step": 2})
BY_DISTANCE: Defaults = by_kind(DEFAULTS, photos={"tempered": True})  # where logits are squared distances


class EmbeddingMethod(Normalised, frozen=True):
    """A method that takes any number of ways."""

    defaults = DEFAULTS
    fixed_ways = False


def embedding(task: Task, is_tempered: bool) -> Any:
    return tempered(task.network(None)) if is_tempered else task.network(None)
