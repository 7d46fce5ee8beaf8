"""More examples from few, by rule or by a learned generator. Either is a `Transform` of one example."""

from metajax.augment.apply import Transform, enlarged, tasks, variants
from metajax.augment.delta import delta_encoder
from metajax.augment.gan import conditional_gan
from metajax.augment.generator import Generator
from metajax.augment.rules import affine, chain, colour_jitter, crop, flip

__all__ = [
    "Generator",
    "Transform",
    "affine",
    "chain",
    "colour_jitter",
    "conditional_gan",
    "crop",
    "delta_encoder",
    "enlarged",
    "flip",
    "tasks",
    "variants",
]
