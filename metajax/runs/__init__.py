"""Methods by name, with good settings for each kind of data. The command line is a thin layer over this."""

from metajax.runs.compare import compare
from metajax.runs.methods import METHODS
from metajax.runs.trained import Trained
from metajax.runs.trained import open_run
from metajax.runs.trained import train
from metajax.runs.settings import lasting
from metajax.runs.settings import resolve
from metajax.runs.settings import setup

__all__ = ["METHODS", "Trained", "compare", "lasting", "open_run", "resolve", "setup", "train"]
