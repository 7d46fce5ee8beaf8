"""How a user's module is called: its inputs, and the arguments by which it asks whether it is training."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from metajax.core.errors import InputError
from metajax.core.types import Tree

# Each flag's value in training.
FLAGS = dict.fromkeys(("train", "training", "is_training", "update_stats"), True)
FLAGS |= dict.fromkeys(("deterministic", "use_running_average", "inference"), False)
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def flags(names: Collection[str], training: bool) -> dict[str, bool]:
    """Values for those of the names that are flags."""
    return {name: FLAGS[name] == training for name in names if name in FLAGS}


def holds(layer: Any, flag: str) -> bool:
    """Whether the layer has that flag as an attribute."""
    return isinstance(vars(layer).get(flag), bool)


def set_flags(layer: Any, training: bool) -> None:
    """Change the flags that a copy of a layer holds as attributes."""
    for name, value in flags(FLAGS, training).items():
        if holds(layer, name):
            object.__setattr__(layer, name, value)


def call_in_mode(
    layer: Any, method: Callable[..., Any], call: Callable[..., Any], training: bool, *args: Any, **kwargs: Any
) -> Any:
    """`call(*args, **kwargs)` with the flags of `method` overruled, whether they are arguments or attributes."""
    set_flags(layer, training)
    signature = inspect.signature(method)
    bound = signature.bind_partial(*args, **kwargs)
    for name, value in flags(signature.parameters, training).items():
        held = holds(layer, name)  # Flax refuses a flag that is given twice
        if not held or signature.parameters[name].default is not None:
            bound.arguments[name] = value
        elif name in bound.arguments:
            bound.arguments[name] = None
    return call(*bound.args, **bound.kwargs)


def arguments(
    method: Callable[..., Any], x: Tree, training: bool, **offered: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What to call a model with. It gets those of the `offered` arguments that it names.

    `x` is one input, a dict of inputs by their arguments' names, or a tuple with one for each required argument.
    """
    parameters = inspect.signature(method).parameters
    extras = flags(parameters, training) | {name: value for name, value in offered.items() if name in parameters}
    inputs = [each for name, each in parameters.items() if name not in extras and each.kind not in VARIADIC]
    names, required = [each.name for each in inputs], [each.name for each in inputs if each.default is each.empty]
    if isinstance(x, dict) and len(names) > 1 and {names[0], *required} <= x.keys() <= set(names):
        return (), x | extras
    if len(required) <= 1:
        if names and inputs[0].kind in POSITIONAL and next(iter(parameters)) != names[0]:
            return (), {names[0]: x} | extras
        return (x,), extras
    if isinstance(x, tuple | list) and len(required) <= len(x) <= len(names):
        return (), dict(zip(names, x, strict=False)) | extras
    raise InputError(
        f"The model takes the arguments {', '.join(required)}. Make each batch's x a tuple of them, or a dict by "
        f"name. An argument that says whether it is training must be called one of {', '.join(FLAGS)}."
    )
