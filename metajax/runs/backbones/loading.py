"""From a name or a folder to a backbone."""

from collections.abc import Callable
from os import PathLike
from typing import NamedTuple

from metajax.core.errors import InputError, require_at_least
from metajax.models.backbones.hub import DEFAULT, Packed, converted, family_of, read_backbone
from metajax.models.backbones.text import TextTransformer
from metajax.runs.backbones.base import Backbone, Factors, Takes
from metajax.runs.backbones.pictures import PictureBackbone
from metajax.runs.backbones.texts import TextBackbone


def load(name: str | PathLike[str] = DEFAULT, revision: str | None = None, *, size: int | None = None) -> Backbone:
    """A pretrained network for pictures or for texts, or a language model. PyTorch is not needed.

    Args:
        name: on Hugging Face, or a folder with the same files.
        revision: a commit on the hub. For a folder, a `Backbone.revision` that it must still have.
        size: the side of a picture, or the most tokens of a text, in place of its own. Smaller is faster.
    """
    require_at_least(1, size=size)
    name, revision, packed = read_backbone(name, revision)
    return _backbone(name, revision, packed, size, lambda: read_backbone(name, revision)[2])


def require_for(backbone: Backbone, takes: Takes) -> Backbone:
    if backbone.takes != takes:
        raise InputError(f"{backbone.name} is a backbone for {backbone.takes}, and these are {takes}.")
    return backbone


class Source(NamedTuple):
    """Where to find a backbone again, or else its very files, and what was changed in it."""

    name: str
    revision: str
    files: Packed | None = None
    size: int | None = None
    factors: Factors | None = None

    def load(self) -> Backbone:
        if (files := self.files) is None:
            backbone = load(self.name, self.revision, size=self.size)
        else:
            # Embeddings are cached by revision, so that of a stranger's file is not taken on trust.
            backbone = _backbone(self.name, files.digest(), files, self.size, lambda: files)
        return backbone.with_factors(self.factors) if self.factors else backbone

    def packed(self) -> "Source":
        return self if self.files else self._replace(files=read_backbone(self.name, self.revision)[2])


def _backbone(name: str, revision: str, packed: Packed, size: int | None, again: Callable[[], Packed]) -> Backbone:
    """The second network of a pair is read `again` when it is needed, rather than held in memory."""
    module, weights = converted(name, packed, size)
    if isinstance(module, TextTransformer):
        return TextBackbone(name, revision, module, weights)
    convert = family_of(name, packed.files).captions

    def captions() -> Backbone:
        return TextBackbone(name, revision, *converted(name, again(), convert=convert))

    return PictureBackbone(name, revision, module, weights, captions if convert else None)
