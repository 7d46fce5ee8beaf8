"""A classifier from a few examples of each class."""

import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

import metajax as mj
from metajax.apps.classifier.classifier import Classifier, Examples
from metajax.apps.classifier.heads import CALIBRATED, calibrate
from metajax.apps.classifier.inputs import Pictures, Rows
from metajax.core.errors import InputError
from metajax.data.classes import by_class
from metajax.data.inputs import folders, preparation, tables
from metajax.runs.trained import Trained, open_run

WIDEST_TABLE = 4_096  # columns of features, whose covariance is inverted
Place = str | PathLike[str]


def fit(
    support: Place,
    *,
    backbone: Place | None = None,
    run: Place | Trained | None = None,
    columns: tables.Columns | None = None,
    validation: Place | None = None,
) -> Classifier:
    """Fit to a folder or zip file with a folder of pictures for each class, or to a CSV file.

    Args:
        backbone: a name on Hugging Face, or a folder. Pictures get DINOv2-small unless there is a `run`.
        run: a folder that `metajax train` wrote, to adapt in place of a backbone.
        columns: the roles of a CSV file's columns.
        validation: a folder of other classes, on which to calibrate a backbone's temperature and threshold.
    """
    path = Path(support).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder or file {path}.")
    if (backbone or validation) and (run or tables.is_table(path)):
        raise InputError("A backbone and its validation classes are for pictures, and take the place of a run.")
    trained = None if run is None else (run if isinstance(run, Trained) else open_run(run)).inductive()
    if tables.is_table(path):
        classifier = _from_table(tables.read(path), columns or tables.Columns(), trained)
    elif columns and any(columns):
        raise InputError(f"Only a CSV file has columns, and {path} is not one.")
    else:
        classifier = _from_pictures(path, backbone or mj.backbones.DEFAULT, trained, validation)
    estimate = classifier.leave_one_out()
    return replace(classifier, scores={"leave-one-out": estimate, **classifier.scores}) if estimate else classifier


def _from_pictures(path: Path, backbone: Place, run: Trained | None, validation: Place | None) -> Classifier:
    items = folders.listing(path)
    taught = {item.name for item in items if item.split == "train"}
    # Where val and test folders repeat the classes of train, they are there to be scored.
    parts: dict[str, list[folders.Item]] = {}
    for item in items:
        parts.setdefault(item.split if item.name in taught else "train", []).append(item)
    _, names, files = zip(*(fitted := parts.pop("train")), strict=True)
    _require_classes(set(names), run, path)
    calibration = None
    if run:
        if not isinstance(inputs := run.spec.contents.inputs, preparation.Pictures):
            raise InputError(f"The run was trained on {run.spec.source.name}, which is not pictures.")
        reader = Pictures(pixels=inputs)
    else:
        reader = Pictures.of(mj.backbones.load(backbone))
        calibration = CALIBRATED.get(str(reader.backbone), CALIBRATED[mj.backbones.DEFAULT]._replace(threshold=None))
        if validation:
            _, other_names, others = zip(*folders.listing(Path(validation).expanduser()), strict=True)
            x = reader.encode_files(others).x
            order = np.lexsort(x.T)
            calibration = calibrate(by_class(x[order], np.array(other_names)[order]))
    encoded = reader.encode_files(files)
    classifier = Classifier(*_ordered(encoded.x, names, thumbnails=encoded.thumbnails), reader, run, calibration)
    folders.name_contradictions(fitted, contents := [row.tobytes() for row in encoded.x])
    for split, held_out in sorted(parts.items()):
        asked, known = reader.encode_files([item.file for item in held_out]), set(contents)
        right = [
            item.name == prediction.label
            for item, row, prediction in zip(held_out, asked.x, classifier.predict_encoded(asked), strict=True)
            if row.tobytes() not in known
        ]
        if copies := len(held_out) - len(right):
            warnings.warn(
                f"{copies} of the {split} pictures are copies of fitted ones, and are not scored.", stacklevel=3
            )
        if right:
            classifier.scores[split] = {"accuracy": float(np.mean(right)), "examples": len(right)}
    return classifier


def _from_table(table: tables.Table, given: tables.Columns, run: Trained | None) -> Classifier:
    regression, inputs = bool(run and run.spec.regression), run.spec.contents.inputs if run else None
    if run:
        label, task = (name if name in table.cells else "" for name in (run.spec.source.label, run.spec.source.task))
        given = given._replace(label=given.label or label, task=given.task or task)
    columns = table.roles(given._replace(features=inputs.features) if isinstance(inputs, preparation.Rows) else given)
    features = tuple(columns.features)
    if columns.task and not regression:
        raise InputError(f"{table.path} has a task column, so it is a regression. Train on it, and name that run.")
    if inputs and inputs.shape != (len(features),):
        raise InputError(f"The run takes examples of shape {list(inputs.shape)}, not {len(features)} columns.")
    if not run and len(features) > WIDEST_TABLE:
        raise InputError(f"{table.path} has {len(features)} features. Over {WIDEST_TABLE} take a trained run.")
    if regression:
        x = table.numbers([*features, columns.label])
        names: Any = table.text(columns.task) if columns.task else [""] * len(x)
        groups = None
    else:
        classes = table.classes(columns)
        _require_classes(set(classes.names), run, table.path)
        x, names = classes.x, np.array(classes.names)[classes.labels]
        groups = classes.kept_apart if columns.group else None
    if not isinstance(inputs, preparation.Rows):
        unscaled = preparation.Rows(features, (0.0,) * x.shape[1], (1.0,) * x.shape[1])
        inputs = unscaled if run else preparation.Rows.of(features, x)
    x, targets = np.split(inputs(x), [len(features)], 1)
    examples = _ordered(x, names, groups, targets=targets if regression else None)
    return Classifier(*examples, Rows(inputs, columns.task), run)


def _ordered(x: np.ndarray, names: Any, groups: Any = None, **extras: Any) -> tuple[tuple[str, ...], Examples]:
    """Sorted by content, so that neither file names nor their order change a single bit of the result."""
    classes, y = np.unique(names, return_inverse=True)
    contents = [b"".join(a[i].tobytes() for a in (x, *extras.values()) if a is not None) for i in range(len(x))]
    if groups is None:
        numbers = {content: i for i, content in enumerate(sorted(set(contents)))}
        groups = np.array([numbers[content] for content in contents])
    order = sorted(range(len(x)), key=lambda i: (y[i], contents[i], groups[i]))
    examples = Examples(x, y.astype(np.int32), groups.astype(np.int32), **extras)
    return tuple(classes.tolist()), jax.tree.map(lambda a: a[order], examples)


def _require_classes(names: set[str], run: Trained | None, path: Path) -> None:
    if len(names) < 2:
        raise InputError(f"{path} has only the class {min(names)!r}. A classifier needs at least two.")
    if run and len(names) > run.most_ways:
        raise InputError(
            f"The run's model has {run.most_ways} outputs, too few for the {len(names)} classes of {path}."
        )
