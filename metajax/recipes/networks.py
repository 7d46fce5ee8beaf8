"""The network that a recipe's settings describe."""

from typing import Any

import jax

from metajax import models
from metajax.errors import InputError, require_at_least
from metajax.recipes.method import Settings

NETWORKS = ("mlp", "conv4", "conv4-strided", "cloze")


def network(settings: Settings, outputs: int | None) -> Any:
    """`model` at `width`. A head that starts at zero treats all labels alike, which speeds up MAML."""
    name, width = settings["model"], settings["width"]
    require_at_least(1, width=width)
    head = jax.nn.initializers.zeros if settings.get("zero_head") else jax.nn.initializers.glorot_uniform()
    if name == "mlp":
        return models.MLP(outputs, (width, width), batch_norm=settings["kind"] != "regression", head_init=head)
    if name == "cloze":
        return models.ClozeEncoder(width=width)
    if name not in NETWORKS:
        raise InputError(f"model must be one of {', '.join(NETWORKS)}, not {name!r}.")
    return models.Conv4(outputs, width, pool=name == "conv4", head_init=head)
