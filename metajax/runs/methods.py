"""Every method that `--method` accepts: those in `metajax.methods`, and any that the user has imported."""

import importlib
import pkgutil

import metajax.methods
from metajax.core.errors import InputError
from metajax.methods.recipe import REGISTERED, Method, Task

__all__ = ["METHODS", "Method", "Task", "method_named"]

for module in pkgutil.walk_packages(metajax.methods.__path__, "metajax.methods."):
    importlib.import_module(module.name)

METHODS = REGISTERED


def method_named(name: str) -> type[Method]:
    """A name is only looked up. Nothing is imported because a file asks for it."""
    if name not in METHODS:
        raise InputError(
            f"There is no method {name!r}. Choose one of {', '.join(METHODS)}. If it is your own, first import the "
            "file that defines it, as with `metajax --import FILE.py`."
        )
    return METHODS[name]
