"""Every method that `--method` accepts."""

from metajax.errors import InputError
from metajax.recipes import gradient_based, in_context, metric_based, parts
from metajax.recipes.method import Method

METHODS: dict[str, Method] = {**gradient_based.METHODS, **metric_based.METHODS, **parts.METHODS, **in_context.METHODS}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Choose one of {', '.join(METHODS)}.")
    return METHODS[name]
