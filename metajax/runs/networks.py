"""The network that a recipe's settings describe."""

from typing import Any

import jax

from metajax import models
from metajax.core.errors import InputError
from metajax.core.errors import require_at_least
from metajax.runs.method import REGRESSION
from metajax.runs.method import Settings

NETWORKS = ("mlp", "conv4", "conv4-strided", "resnet12", "cloze")


def network(settings: Settings, outputs: int | None) -> Any:
    module = _module(settings, outputs)
    module = models.in_bfloat16(module) if settings.get("bfloat16") else module
    return models.tempered(module) if settings.get("tempered") else module


def _module(settings: Settings, outputs: int | None) -> Any:
    """`model` at `width`. A head that starts at zero treats all labels alike, which speeds up MAML."""
    name, width = settings["model"], settings["width"]
    require_at_least(1, width=width)
    head = jax.nn.initializers.zeros if settings.get("zero_head") else jax.nn.initializers.glorot_uniform()
    if name == "mlp":
        return models.MLP(outputs, (width, width), batch_norm=settings["kind"] != REGRESSION, head_init=head)
    if name == "resnet12":
        return models.ResNet12(outputs, tuple(width << block for block in range(4)), head_init=head)
    if name == "cloze":
        return models.ClozeEncoder(width=width)
    if name not in NETWORKS:
        raise InputError(f"model must be one of {', '.join(NETWORKS)}, not {name!r}.")
    return models.Conv4(outputs, width, pool=name == "conv4", head_init=head)
