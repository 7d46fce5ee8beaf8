"""More examples from few, by rule or by a learned generator. Either is a `Transform` of one example."""

from metajax.data.augment.apply import Transform, enlarged, tasks, variants
from metajax.data.augment.delta import delta_encoder
from metajax.data.augment.gan import conditional_gan
from metajax.data.augment.generator import Generator
from metajax.data.augment.transforms import affine, chain, colour_jitter, crop, flip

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
