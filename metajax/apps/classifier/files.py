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
from metajax.apps.classifier.texts import Texts
from metajax.core import storage
from metajax.core.cache_folder import cache_folder, trim
from metajax.core.errors import InputError
from metajax.data.inputs import images, preparation
from metajax.data.inputs.columns import Columns
from metajax.runs.stored_spec import stored_spec
from metajax.runs.trained import restored as restored_run

if TYPE_CHECKING:
    from metajax.apps.classifier.classifier import Classifier

MOST_CACHED_BYTES = 2**30  # of examples, for contact sheets
BEGINNING = re.compile(rb'"metajax":"\{\\"format\\": \d+, (\\"crc32\\": \d+, )?\\"classes\\"')  # of any format's header
Fields = dict[str, Any]  # of a `Classifier`


def save(classifier: "Classifier", path: Path, with_backbone: bool) -> None:
    require_replaceable(path)
    arrays, details = stored(classifier, with_backbone)
    if (backbone := details.get("backbone")) and Path(backbone["name"]).is_absolute():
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
        if isinstance(reader := fields["reader"], Rows) or isinstance(fields["head"], RunHead):
            raise InputError(f"{path} has no backbone of its own.")
        fields["reader"] = replace(reader, backbone=reader.backbone._replace(name=os.fspath(moved)))
    return fields


def stored(classifier: "Classifier", with_backbone: bool = False) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    head, reader, held_out = classifier.head, classifier.reader, classifier.held_out
    tree: dict[str, Any] = {"held_out": held_out._replace(groups=None)}  # type: ignore[arg-type]
    tree["examples"] = classifier.examples if classifier.keeps_examples else None
    details: dict[str, Any] = {"classes": classifier.names, "scores": classifier.scores, "groups": held_out.groups}
    details |= {"equal_priors": classifier.equal_priors, "digest": classifier.digest, "described": classifier.described}
    details["calibration"] = classifier.calibration and classifier.calibration._asdict()
    if isinstance(head, RunHead):
        tree |= {"run": {"params": head.run.params, "state": head.run.state}, "adapted": head.adapted}
        details |= {"run": head.run.spec.flat(), "counts": head.counts}
    else:
        tree["head"] = {"weights": head.weights, "bias": head.bias, "centres": head.centres}
        details["head"] = {name: value for name, value in head._asdict().items() if name not in tree["head"]}
    if table := reader if isinstance(reader, Rows) else reader.others if isinstance(reader, Texts) else None:
        details["rows"] = msgspec.to_builtins(
            {"columns": table.columns, "order": table.order, "roles": table.roles[:3]}
        )
    if isinstance(reader, Texts):
        details["texts"] = {"roles": reader.roles[:3], "columns": list(reader.roles.text), "embeds": reader.embeds}
    if isinstance(reader, Pictures):
        details["pictures"] = {"display": msgspec.to_builtins(reader.display)}
    if with_backbone and isinstance(head, RunHead) and head.run.spec.backbone:
        raise InputError("A run finds its backbone by name, so that cannot be put in the classifier's file.")
    if not isinstance(reader, Rows) and reader.backbone:
        name, revision, packed, size, tree["adapters"] = reader.backbone.packed() if with_backbone else reader.backbone
        details["backbone"] = {"name": name, "revision": revision, "files": packed and packed.files, "size": size}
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
        "reader": _reader(details, arrays, head, path),
        "head": head,
        "held_out": HeldOut(**storage.within(arrays, "held_out"), groups=details["groups"]),
        "calibration": details["calibration"] and Calibration(**details["calibration"]),
        "examples": Examples(**examples) if examples else None,
        "keeps_examples": bool(examples),
        **{name: details[name] for name in ("scores", "equal_priors", "digest", "described")},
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


def _reader(details: dict[str, Any], arrays: dict[str, np.ndarray], head: Any, path: Path) -> Any:
    backbone = _backbone(details["backbone"], arrays, path) if "backbone" in details else None
    if pictures := details.get("pictures"):
        pixels: Any = head.run.spec.contents.inputs if isinstance(head, RunHead) else None
        return Pictures(msgspec.convert(pictures["display"], images.Display), backbone, pixels)
    if rows := details.get("rows"):
        rows = Rows(msgspec.convert(rows["columns"], preparation.Rows), tuple(rows["order"]), Columns(*rows["roles"]))
    if backbone and (texts := details.get("texts")):
        return Texts(backbone, Columns(*texts["roles"])._replace(text=texts["columns"]), rows, texts["embeds"])
    return rows


def _backbone(stored: dict[str, Any], arrays: dict[str, np.ndarray], path: Path) -> "mj.backbones.Source":
    name, beside = stored["name"], path.parent / stored.get("beside", "")
    if "beside" in stored and not Path(name).is_dir() and beside.is_dir():  # they were moved together
        name = str(beside.resolve())
    packed = stored["files"] and mj.backbones.Packed(stored["files"], storage.within(arrays, "backbone"))
    return mj.backbones.Source(name, stored["revision"], packed, stored["size"], storage.within(arrays, "adapters"))


def _cached(digest: str) -> Path:
    return cache_folder() / "examples" / f"{Path(digest).name}.safetensors"
