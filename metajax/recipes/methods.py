"""Every method that `--method` accepts."""

from metajax.errors import InputError
from metajax.recipes import gradient_based, in_context, metric_based, parts, transfer
from metajax.recipes.method import Method

METHODS: dict[str, Method] = {
    name: method
    for family in (gradient_based, metric_based, transfer, parts, in_context)
    for name, method in family.METHODS.items()
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Choose one of {', '.join(METHODS)}.")
    return METHODS[name]
