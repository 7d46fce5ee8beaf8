"""Methods by name, with good settings for each kind of data. The command line is a thin layer over this."""

from metajax.recipes.compare import compare
from metajax.recipes.methods import METHODS
from metajax.recipes.runs import Trained, open_run, train
from metajax.recipes.settings import lasting, resolve, setup

__all__ = ["METHODS", "Trained", "compare", "lasting", "open_run", "resolve", "setup", "train"]
