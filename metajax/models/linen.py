"""Linen modules as networks. The learner, not the module's own flags, sets batch norm and dropout."""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import ScopeParamShapeError
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from metajax.core import tracing
from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.models import calls, statistics
from metajax.models.conv4 import ConvBlock
from metajax.models.network import Module
from metajax.models.own_state import State
from metajax.models.statistics import Mode

RECORDS = ("params", "intermediates", "perturbations")  # collections that are no layer's state
Path = tuple[str, ...]  # a collection, the layers that lead to a variable, and its name


class _Needs(NamedTuple):
    """What a module asks for beside its weights."""

    streams: list[str]  # of random keys
    state: dict[str, Path]


def from_linen(module: nn.Module) -> Module:
    """A module that is bound to variables starts from them."""
    module, bound = module.unbind() if module.scope else (module, None)
    known: dict[str, _Needs] = {}

    def variables(key: Array, x: Tree, mode: Mode = Mode(), streams: set[str] | None = None) -> Tree:  # noqa: B008
        with nn.intercept_methods(partial(_intercept, mode, set(), streams)):
            return _call(module, "init", key, x, mode)

    def needs(x: Tree) -> _Needs:
        if (shape := str(jax.tree.map(lambda a: jnp.shape(a)[1:], x))) not in known:
            streams: set[str] = set()
            found = jax.eval_shape(lambda key, x: variables(key, x, Mode(key), streams), jax.random.key(0), x)
            # What `sow` records is a tuple, and is never read again.
            paths = [path for path, value in flatten_dict(found).items() if not isinstance(value, tuple)]
            state = {"/".join(path): path for path in paths if path[0] not in RECORDS}
            known[shape] = _Needs(sorted(streams), state)
        return known[shape]

    def first_state(x: Tree) -> State:
        def drawn(key: Array) -> State:
            found = flatten_dict(nn.meta.unbox(bound or variables(key, x)))
            return {name: found[path] for name, path in needs(x).state.items()}

        if not needs(x).state:
            return {}
        for name, random in tracing.dependence(drawn, jax.random.key(0)).items():
            if random and not name.startswith("batch_stats/"):
                raise InputError(
                    f"The variable {name} is random and is not among the weights. Pass module.bind(variables) as "
                    "the model, so that it keeps the value that you drew."
                )
        return jax.tree.map(jnp.asarray, drawn(jax.random.key(0)))

    def run(weights: Tree, x: Tree, state: State, mode: Mode) -> tuple[Tree, State]:
        streams, paths = needs(x)
        given = flatten_dict(bound) if bound and mode.stored else {}
        given = unflatten_dict(given | {paths[name]: value for name, value in state.items()})
        # Only a stream with a key of its own is split by a lifted transform. Any other derives from "params".
        rngs = {name: jax.random.fold_in(mode.any_key, i) for i, name in enumerate(sorted({*streams, "params"}))}
        options = {"rngs": rngs, "mutable": sorted({path[0] for path in paths.values()})}
        try:
            with nn.intercept_methods(partial(_intercept, mode, {path[1:-1] for path in paths.values()}, None)):
                outputs, new = _call(module, "apply", {**given, "params": weights}, x, mode, **options)
        except ScopeParamShapeError as error:
            shape = jax.tree.map(lambda a: a.shape[1:], x)
            raise InputError(f"The weights were not made for examples of shape {shape}. {error}") from error
        return outputs, {name: flatten_dict(new)[path] for name, path in paths.items()}

    def init(key: Array, x: Tree) -> Tree:
        return jax.tree.map(jnp.asarray, (bound or variables(key, x)).get("params", {}))

    return Module(init, run, first_state, bool(bound and bound.keys() - set(RECORDS)))


def _call(module: nn.Module, method: str, first: Any, x: Tree, mode: Mode, **options: Any) -> Any:
    args, kwargs = calls.arguments(module.__call__, x, mode.training)
    module = module.clone()
    calls.set_flags(module, mode.training)
    parameters = inspect.signature(module.__call__).parameters
    # Flax refuses a flag that is given twice.
    held = {name for name in calls.FLAGS if calls.holds(module, name)}
    kwargs = {name: value for name, value in kwargs.items() if name not in held or parameters[name].default is not None}
    return getattr(module, method)(first, method=lambda module: module(*args, **kwargs), **options)


def _intercept(
    mode: Mode,
    stateful: set[Path],
    streams: set[str] | None,
    call: Callable[..., Any],
    args: Any,
    kwargs: Any,
    context: Any,
) -> Any:
    """Each layer is a bound copy, so changing it leaves the user's untouched."""
    layer, method = context.module, context.orig_method
    if layer.scope is None:
        return call(*args, **kwargs)
    if streams is not None:
        _record_streams(layer, streams)
    name = "/".join(layer.path)
    if _is_call_of(ConvBlock, method):
        return call(*args, mask=mode.mask, statistics=partial(_exchange, layer, name, mode))
    if _is_call_of(nn.BatchNorm, method):
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        x, where = given["x"], given.get("mask")
        measured = statistics.measured(name, x, mode.mask, layer.axis, where, layer.axis_name)
        used = dict(zip(("mean", "var"), _exchange(layer, name, mode, *measured), strict=True))
        object.__setattr__(layer, "variable", lambda collection, name, *_: SimpleNamespace(value=used[name]))
        try:
            return calls.call_in_mode(layer, method, call, False, x)
        finally:
            object.__delattr__(layer, "variable")
    if _is_call_of(nn.Dropout, method) or _is_call_of(nn.MultiHeadDotProductAttention, method):
        return calls.call_in_mode(layer, method, call, mode.training, *args, **kwargs)
    if layer.path in stateful and context.method_name != "setup":
        return calls.call_in_mode(layer, method, call, mode.measuring, *args, **kwargs)
    return call(*args, **kwargs)


def _is_call_of(kind: type[nn.Module], method: Any) -> bool:
    """The stock layer's own code, rather than a subclass's or a lifted transform's around it."""
    return method.func is inspect.unwrap(kind.__call__)


def _exchange(layer: nn.Module, name: str, mode: Mode, mean: Array, variance: Array) -> tuple[Array, Array]:
    if mode.stored:
        if not layer.has_variable("batch_stats", "mean"):
            raise InputError(f"The module is bound to variables, but they have no batch_stats for {name}.")
        mean, variance = (layer.get_variable("batch_stats", statistic) for statistic in ("mean", "var"))
    return statistics.marked(name, mean, variance)


def _record_streams(layer: nn.Module, streams: set[str]) -> None:
    def recording(method: str) -> Callable[..., Any]:
        def ask(name: str = "params") -> Any:
            streams.add(name)
            return getattr(nn.Module, method)(layer, name)

        return ask

    for method in ("make_rng", "has_rng"):
        object.__setattr__(layer, method, recording(method))
