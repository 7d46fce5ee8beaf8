"""A classifier's file. It holds what predictions need, and the user's examples only on request."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

import metajax as mj
from metajax.apps.classifier.examples import Examples
from metajax.apps.classifier.format_1 import from_format_1
from metajax.apps.classifier.heads import Calibration
from metajax.apps.classifier.held_out import HeldOut
from metajax.apps.classifier.inputs import Pictures, Rows
from metajax.apps.classifier.linear_head import LinearHead
from metajax.apps.classifier.run_head import RunHead
from metajax.core import storage
from metajax.core.cache_folder import cache_folder, trim
from metajax.core.errors import InputError
from metajax.data.inputs import images, preparation
from metajax.data.inputs.columns import Columns
from metajax.runs.spec import stored_spec
from metajax.runs.trained import restored as restored_run

if TYPE_CHECKING:
    from metajax.apps.classifier.classifier import Classifier

MOST_CACHED_BYTES = 2**30  # of examples, for contact sheets
BEGINNING = re.compile(rb'"metajax":"\{\\"format\\": \d+, (\\"crc32\\": \d+, )?\\"classes\\"')  # of any format's header
Fields = dict[str, Any]  # of a `Classifier`


def save(classifier: "Classifier", path: Path, with_backbone: bool) -> None:
    require_replaceable(path)
    arrays, details = stored(classifier, with_backbone)
    if (backbone := details.get("pictures", {}).get("backbone")) and Path(backbone["name"]).is_absolute():
        with suppress(ValueError):  # on another drive
            backbone["beside"] = os.path.relpath(backbone["name"], path.resolve().parent)
    storage.save(path, arrays, **details)
    if classifier.examples and isinstance(classifier.reader, Pictures) and not classifier.keeps_examples:
        with suppress(OSError):  # only a contact sheet would miss them
            (file := _cached(classifier.digest)).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            storage.save(file, classifier.examples)
            trim(file.parent.iterdir(), MOST_CACHED_BYTES)


def load(path: Path, moved: str | PathLike[str] | None) -> Fields:
    arrays, details = storage.load(path)
    if "classes" not in details:
        raise InputError(f"{path} is not a classifier. `metajax fit` makes one.")
    fields = from_format_1(arrays, details, path) if details["format"] == 1 else restored(arrays, details, path)
    if moved is not None:
        if not (isinstance(reader := fields["reader"], Pictures) and reader.backbone):
            raise InputError(f"{path} has no backbone.")
        fields["reader"] = replace(reader, backbone=reader.backbone._replace(name=os.fspath(moved)))
    return fields


def stored(classifier: "Classifier", with_backbone: bool = False) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    head, reader, held_out = classifier.head, classifier.reader, classifier.held_out
    tree: dict[str, Any] = {"held_out": held_out._replace(groups=None)}  # type: ignore[arg-type]
    tree["examples"] = classifier.examples if classifier.keeps_examples else None
    details: dict[str, Any] = {"classes": classifier.names, "scores": classifier.scores, "groups": held_out.groups}
    details |= {"equal_priors": classifier.equal_priors, "digest": classifier.digest}
    details["calibration"] = classifier.calibration and classifier.calibration._asdict()
    if isinstance(head, RunHead):
        tree |= {"run": {"params": head.run.params, "state": head.run.state}, "adapted": head.adapted}
        details |= {"run": head.run.spec.flat(), "counts": head.counts}
    else:
        tree["head"] = {"weights": head.weights, "bias": head.bias, "centres": head.centres}
        details["head"] = {"directions": head.directions, "limit": head.limit, "lead_weight": head.lead_weight}
    if isinstance(reader, Rows):
        details["rows"] = msgspec.to_builtins(
            {"columns": reader.columns, "order": reader.order, "roles": reader.roles[:3]}
        )
    else:
        details["pictures"] = {"display": msgspec.to_builtins(reader.display)}
    if isinstance(reader, Pictures) and reader.backbone:
        name, revision, packed = reader.backbone.packed() if with_backbone else reader.backbone
        details["pictures"]["backbone"] = {"name": name, "revision": revision, "files": packed and packed.files}
        tree["backbone"] = packed and packed.arrays
    elif with_backbone:
        raise InputError("This classifier has no backbone. Its file needs no network as it is.")
    return storage.to_arrays(tree), details


def restored(arrays: dict[str, np.ndarray], details: dict[str, Any], path: Path) -> Fields:
    head: LinearHead | RunHead
    if "run" in details:
        run = restored_run(stored_spec(details["run"], storage.FORMAT), storage.within(arrays, "run"), path)
        head = RunHead.restored(run, tuple(details["counts"]), storage.within(arrays, "adapted"), path)
    else:
        head = LinearHead(**storage.within(arrays, "head"), **details["head"])  # type: ignore[arg-type]
    examples = storage.within(arrays, "examples")
    return {
        "names": tuple(details["classes"]),
        "reader": _rows(details["rows"]) if "rows" in details else _pictures(details["pictures"], arrays, head, path),
        "head": head,
        "held_out": HeldOut(**storage.within(arrays, "held_out"), groups=details["groups"]),
        "calibration": details["calibration"] and Calibration(**details["calibration"]),
        "examples": Examples(**examples) if examples else None,
        "keeps_examples": bool(examples),
        **{name: details[name] for name in ("scores", "equal_priors", "digest")},
    }


def cached_examples(digest: str) -> Examples | None:
    with suppress(InputError):
        return Examples(**storage.load(_cached(digest))[0])
    return None


def require_replaceable(path: Path) -> None:
    """A classifier may replace another, even a damaged one, but not a photograph that was named by mistake."""
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent} to save in.")
    if path.is_file():
        with path.open("rb") as file:
            if not (start := file.read(120)) or BEGINNING.search(start):
                return
    if path.exists():
        raise InputError(f"{path} exists and is not a classifier, so it is kept. Choose another name.")


def _rows(stored: dict[str, Any]) -> Rows:
    return Rows(msgspec.convert(stored["columns"], preparation.Rows), tuple(stored["order"]), Columns(*stored["roles"]))


def _pictures(stored: dict[str, Any], arrays: dict[str, np.ndarray], head: Any, path: Path) -> Pictures:
    display = msgspec.convert(stored["display"], images.Display)
    if not (backbone := stored.get("backbone")):
        return Pictures(display, pixels=head.run.spec.contents.inputs)
    name, beside = backbone["name"], path.parent / backbone.get("beside", "")
    if "beside" in backbone and not Path(name).is_dir() and beside.is_dir():  # they were moved together
        name = str(beside.resolve())
    packed = backbone["files"] and mj.backbones.Packed(backbone["files"], storage.within(arrays, "backbone"))
    return Pictures(display, mj.backbones.Source(name, backbone["revision"], packed))


def _cached(digest: str) -> Path:
    return cache_folder() / "examples" / f"{Path(digest).name}.safetensors"
