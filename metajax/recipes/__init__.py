"""Methods by name, with good settings for each kind of data. The command line is a thin layer over this."""

from metajax.recipes.methods import METHODS
from metajax.recipes.runs import Trained, open_run, train
from metajax.recipes.settings import resolve, setup

__all__ = ["METHODS", "Trained", "open_run", "resolve", "setup", "train"]
