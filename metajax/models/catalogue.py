"""Networks by name, as `--set model=NAME` chooses them."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import msgspec

from metajax import models
from metajax.core.errors import InputError
from metajax.core.fields import Count


def _cloze(width: int, outputs: int | None, **_: Any) -> Any:
    encoder = models.ClozeEncoder(width=width)
    return encoder if outputs is None else models.with_head(encoder, outputs)


# Each takes `width`, `outputs` (None for an embedding), `head` (its initialiser) and `regression`.
NETWORKS: dict[str, Callable[..., Any]] = {
    "mlp": lambda width, outputs, head, regression: models.MLP(
        outputs, (width, width), batch_norm=not regression, head_init=head
    ),
    "conv4": lambda width, outputs, head, **_: models.Conv4(outputs, width, head_init=head),
    "conv4-strided": lambda width, outputs, head, **_: models.Conv4(outputs, width, pool=False, head_init=head),
    "resnet12": lambda width, outputs, head, **_: models.ResNet12(
        outputs, tuple(width << block for block in range(4)), head_init=head
    ),
    "cloze": _cloze,
}


class Architecture(msgspec.Struct, frozen=True):
    """A run's network."""

    name: str = msgspec.field(name="model", default="mlp")
    width: Count = 64
    bfloat16: bool = False
    backbone: str = ""  # a pretrained network, in place of `model` and `width`
    revision: str = ""
    tune: Literal["lora", "frozen", "whole"] = "lora"  # what becomes of the backbone
    rank: Count = 8

    def __post_init__(self) -> None:
        if self.name not in NETWORKS:
            raise InputError(f"model must be one of {', '.join(NETWORKS)}, not {self.name!r}")

    def build(self, outputs: int | None, zero_head: bool, regression: bool) -> Any:
        """A head that starts at zero treats all labels alike, which speeds up MAML."""
        head = jax.nn.initializers.zeros if zero_head else jax.nn.initializers.glorot_uniform()
        module = NETWORKS[self.name](width=self.width, outputs=outputs, head=head, regression=regression)
        return models.in_bfloat16(module) if self.bfloat16 else module
