"""Every method that `--method` accepts."""

from metajax.core.errors import InputError
from metajax.runs import gradient_based
from metajax.runs import in_context
from metajax.runs import metric_based
from metajax.runs import parts
from metajax.runs import transfer
from metajax.runs.method import Method

METHODS: dict[str, Method] = {
    name: method
    for family in (gradient_based, metric_based, transfer, parts, in_context)
    for name, method in family.METHODS.items()
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Choose one of {', '.join(METHODS)}.")
    return METHODS[name]
