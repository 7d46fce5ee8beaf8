"""The spec that a run folder or a classifier holds, in any format."""

from collections.abc import Mapping
from typing import Any

from metajax.core.errors import InputError
from metajax.runs.methods import method_named
from metajax.runs.spec import Flat, Spec, defaults, from_flat

OPTIONAL_IN_FORMAT_1 = {"adapt", "inner", "gradient", "learn", "proximal", "solver_steps", "test_steps"}
OPTIONAL_IN_FORMAT_1 |= {"steps", "bfloat16", "hard_tasks", "tempered", "zero_head", "damping"}
OPTIONAL_IN_FORMAT_1 |= {"backbone", "revision", "tune", "rank"}


def is_spec(settings: Mapping[str, Any]) -> bool:
    """Whether a run folder's settings are a spec's, rather than a script's own."""
    return {"method", "kind"} <= settings.keys()


def stored_spec(settings: Mapping[str, Any], version: int) -> Spec:
    """The spec in a run folder or a classifier of any format. A folder keeps its `steps` beside it."""
    try:
        return from_flat(_from_format_1(settings) if version == 1 else settings)
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(f"Its settings are damaged ({error!r}).") from error


def _from_format_1(old: Mapping[str, Any]) -> Flat:
    """It had no settings for the three choices, and described the data in other terms."""
    shape, method = old["example_shape"], method_named(old["method"])
    inputs = {"type": "arrays", "shape": shape}
    if "scaling" in old:
        inputs = {
            "type": "rows",
            "features": [{"name": name} for name in old["features"]],
            "mean": old["scaling"][0],
            "deviation": old["scaling"][1],
        }
    elif len(shape) == 3:
        inputs = {"type": "pictures", "shape": shape, "light_ink": shape[-1] == 1, "display": {"as_stored": True}}
    fingerprint = str(old.get("training_data", [""])[0])[:16]
    flat = defaults(method, old["kind"]) | {"tempered": False, "zero_head": False, **old}
    if old["method"] == "reptile" and old["inner"] != "sgd":  # any other name meant Adam
        flat["inner"] = "adam"
    if missing := sorted(flat.keys() - old.keys() - OPTIONAL_IN_FORMAT_1):
        raise KeyError(missing[0])
    return flat | {"inputs": inputs, "fingerprint": fingerprint, "classes": old.get("ids", 0)}
