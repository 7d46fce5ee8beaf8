"""Defaults for learning from parts. They were chosen on held-out background alphabets of Omniglot."""

from metajax.methods.parts import parts
from metajax.runs.method import CHARACTERS
from metajax.runs.method import PHOTOS
from metajax.runs.method import Method

DEFAULTS = {"width": 48, "train_ways": 20, "queries": 1, "outer_rate": 0.015, "tasks_per_step": 1, "steps": 2_000}

METHODS = {
    "parts": Method(
        "describe a line drawing by which of `width` learned parts lie where",
        lambda settings: parts(settings["width"]),
        dict.fromkeys((CHARACTERS, PHOTOS), DEFAULTS),  # a folder of drawings is read in colour
        fixed_ways=False,
    )
}
