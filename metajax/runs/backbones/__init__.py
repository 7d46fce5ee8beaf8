"""Pretrained networks, with the preprocessing that they expect."""

from metajax.models.backbones.hub import DEFAULT, DEFAULT_FOR_TEXT, Packed
from metajax.runs.backbones.base import Backbone
from metajax.runs.backbones.loading import Source, load, require_for
from metajax.runs.backbones.texts import TextBackbone

__all__ = ["DEFAULT", "DEFAULT_FOR_TEXT", "Backbone", "Packed", "Source", "TextBackbone", "load", "require_for"]
