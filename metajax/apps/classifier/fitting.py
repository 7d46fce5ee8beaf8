"""A classifier from a few examples of each class."""

import logging
import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

import metajax as mj
from metajax.apps.classifier import inputs
from metajax.apps.classifier.classifier import Classifier
from metajax.apps.classifier.examples import Examples
from metajax.apps.classifier.heads import CALIBRATED, Calibration, calibrate
from metajax.apps.classifier.held_out import HeldOut, accuracy_with_interval
from metajax.apps.classifier.inputs import Input, Labelled, Pictures, Rows
from metajax.apps.classifier.linear_head import COLUMNS, EMBEDDINGS, LinearHead, fit_head
from metajax.apps.classifier.report import Report
from metajax.apps.classifier.run_head import RunHead
from metajax.core.errors import InputError
from metajax.data.classes import by_class
from metajax.data.inputs import folders, pictures, preparation, rows, table_files, tables
from metajax.data.inputs.columns import Columns
from metajax.runs.trained import Trained, open_run

LARGEST_SQUARE = 4_096  # a table may have more rows than this, or more inputs, but not both
Place = str | PathLike[str]
log = logging.getLogger(__name__)


class _Choices(NamedTuple):
    run: Trained | None
    directions: bool  # whether the examples are embeddings
    equal_priors: bool
    keep_examples: bool
    calibration: Calibration | None = None


def fit(
    support: Input,
    y: Any = None,
    *,
    backbone: Place | None = None,
    run: Place | Trained | None = None,
    columns: Columns | None = None,
    validation: Place | None = None,
    embeddings: bool = False,
    priors: Literal["observed", "equal"] | None = None,
    keep_examples: bool = False,
    add_to: Classifier | None = None,
) -> Classifier:
    """Fit to labelled pictures in a folder or a zip file, to a table in a file or a DataFrame, or to arrays and `y`.

    Args:
        y: each example's class, for an array of rows, a list of pictures, or a table without a label column.
        backbone: a name on Hugging Face, or a folder. Pictures get DINOv2-small unless there is a `run`.
        run: a folder that `metajax train` wrote, to adapt in place of a backbone.
        columns: the roles of a table's columns.
        validation: a folder of other classes, which set the temperature and threshold if each class has one picture.
        embeddings: the rows are embeddings of your own, whose directions count and whose columns share one scale.
        priors: whether classes are as common as among the examples, which is the default for rows, or equally
            common, which is the default for pictures.
        keep_examples: put the examples in the classifier's file, so that more can be added later.
        add_to: a classifier that has its examples, to which these are added.
    """
    columns = columns or Columns()
    if priors not in (None, "observed", "equal"):
        raise InputError(f"priors must be observed or equal, not {priors!r}.")
    if isinstance(support, str | PathLike) and not (support := Path(support).expanduser()).exists():
        raise InputError(f"There is no folder or file {support}.")
    if add_to:
        if backbone or run or validation or embeddings:
            raise InputError("Examples that are added are read as the classifier's own were, with its backbone or run.")
        return _extended(add_to, support, y, columns, priors, keep_examples)
    table = _as_rows(support, columns)
    if (backbone or validation) and (run or table is not None):
        raise InputError("A backbone and its validation classes are for pictures, and take the place of a run.")
    if run and priors:
        raise InputError("A run's learner weighs the classes in its own way, so it takes no priors.")
    if embeddings and (run or table is None):
        raise InputError("Only rows that are fitted without a run can be embeddings.")
    trained = None if run is None else (run if isinstance(run, Trained) else open_run(run)).inductive()
    equal = priors == "equal" if priors else table is None
    choices = _Choices(trained, embeddings or table is None, equal, keep_examples)
    if table is None:
        return _from_pictures(inputs.picture_items(support, y, columns), backbone, validation, choices)
    return _fitted(*_read_rows(table, y, columns, trained), choices)


def _as_rows(support: Input, columns: Columns) -> tables.Table | np.ndarray | None:
    """None for pictures."""
    if isinstance(support, Path):
        return folders.table_of_rows(support, columns)
    if tables.is_frame(support):
        return tables.from_frame(support)
    first: Any = next(iter(support), None) if np.iterable(support) else None
    if isinstance(first, str | PathLike | Image.Image) or np.ndim(first) > 1:
        return None
    array = inputs.as_array(support)
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size or any(columns):
        raise InputError(
            f"An array must be rows of numbers, not {array.dtype}{list(array.shape)}, and its columns have no roles. "
            "For anything else, pass a DataFrame."
        )
    return array


def _read_rows(table: tables.Table | np.ndarray, y: Any, given: Columns, run: Trained | None) -> tuple[Rows, Labelled]:
    scaling = run.spec.contents.inputs if run and isinstance(run.spec.contents.inputs, preparation.Rows) else None
    if isinstance(table, np.ndarray):
        if scaling or (run and run.spec.regression):
            raise InputError("The run knows its columns by name, so give it a DataFrame or a file.")
        order = tuple(map(str, range(table.shape[1])))
        reader = Rows(preparation.Rows(tuple(map(preparation.Feature, order)), (), ()), order)
        return reader, reader.labelled(table, y, given)
    if run:
        label, task = (name if name in table.cells else "" for name in (run.spec.source.label, run.spec.source.task))
        given = given._replace(label=given.label or label, task=given.task or task)
    names, regression = None if y is None else inputs.class_names(y, len(table)), bool(run and run.spec.regression)
    if regression and y is not None:
        raise InputError("A regression's target must be a column of the table.")
    found = rows.labelled(table, given, scaling.features if scaling else (), names, regression, as_they_are=bool(run))
    if found.columns.task and not regression:
        raise InputError(
            f"{table} has a task column, so it is a regression. Train on it, and name that run. If the column is "
            "something else, name it in --categories or --ignore."
        )
    order = tuple(name for name in table.cells if name in set(found.columns.features))
    return Rows(scaling or preparation.Rows(found.features, (), ()), order, found.columns), inputs.labelled_rows(found)


def _from_pictures(
    items: list[folders.Item], backbone: Place | None, validation: Place | None, choices: _Choices
) -> Classifier:
    taught = {item.name for item in items if item.split == "train"}
    # Where val and test folders repeat the classes of train, they are there to be scored.
    parts: dict[str, list[folders.Item]] = {}
    for item in items:
        parts.setdefault(item.split if item.name in taught else "train", []).append(item)
    fitted, files = parts.pop("train"), [item.file for item in items]
    _require_classes({item.name for item in fitted}, choices.run)
    if run := choices.run:
        if not isinstance(pixels := run.spec.contents.inputs, preparation.Pictures):
            raise InputError(f"The run was trained on {run.spec.source.name}, which is not pictures.")
        reader = Pictures(pictures.display_for(files, pixels.display), pixels=pixels)
    else:
        network = mj.backbones.load(backbone or mj.backbones.DEFAULT)
        reader = Pictures(pictures.display_for(files), mj.backbones.Source(network.name, network.revision))
        vars(reader)["network"] = network  # it is loaded already
        choices = choices._replace(calibration=_calibration(reader, validation))
    labelled = reader.of_items(fitted)
    folders.name_contradictions(fitted, [row.tobytes() for row in labelled.encoded.x])
    classifier = _fitted(reader, labelled, choices)
    for split, held_out in sorted(parts.items()):
        asked = reader.of_items(held_out)
        if (copies := classifier.copies_in(asked.encoded)).any():
            warnings.warn(
                f"{copies.sum()} of the {split} pictures are copies of fitted ones, and are not scored.", stacklevel=3
            )
        if not copies.all():
            right = Report(classifier.predict_encoded(asked.encoded), asked.truth).right
            classifier.scores[split] = accuracy_with_interval(right[~copies])
    return classifier


def _calibration(reader: Pictures, validation: Place | None) -> Calibration | None:
    if not validation:
        return CALIBRATED.get(reader.network.name)
    encoded, names, *_ = reader.labelled(validation, None, Columns())
    order = np.lexsort(encoded.x.T)
    return calibrate(by_class(encoded.x[order], names[order]), shots=(1,))


def _extended(old: Classifier, support: Input, y: Any, columns: Columns, priors: str | None, keep: bool) -> Classifier:
    if not old.examples:
        raise InputError("The classifier has not kept its examples. Fit them all anew, with --keep-examples.")
    reader, head = old.reader, old.head
    run = head.run if isinstance(head, RunHead) else None
    if isinstance(reader, Rows):
        if isinstance(support, Path) and table_files.is_table(support):
            support = table_files.read(support, columns.sheet)
        reader = reader if run else reader.with_levels_of(support)
        labelled = reader.labelled(support, y, columns, old.is_regression)
    else:
        labelled = reader.labelled(support, y, columns)
    equal = priors == "equal" if priors else old.equal_priors
    directions = isinstance(head, LinearHead) and head.directions
    return _fitted(reader, labelled, _Choices(run, directions, equal, keep or old.keeps_examples, old.calibration), old)


def _fitted(
    reader: Pictures | Rows, labelled: Labelled, choices: _Choices, old: Classifier | None = None
) -> Classifier:
    run, directions, equal_priors, keep_examples, calibration = choices
    names, examples = Examples.of(labelled, old.examples, old.names) if old else Examples.of(labelled)
    y, targets = examples.y, examples.targets
    if isinstance(reader, Rows):
        reader = replace(reader, columns=_scaling(reader.columns, examples, choices))
    x = reader.inputs(examples.x if targets is None else np.hstack([examples.x, targets]))
    head: LinearHead | RunHead
    if run and targets is not None:
        head, held_out = RunHead.of(run, x[:, :-1], y, x[:, -1:]), HeldOut()
    else:
        _require_classes(set(names), run)
        groups = examples.left_out_together(isinstance(reader, Rows))
        if run:
            head = RunHead.of(run, x, y, None)
            held_out = head.held_out(x, y, groups)
        else:
            temperature = calibration.temperature if calibration else 0
            head, held_out = fit_head(x, y, groups, EMBEDDINGS if directions else COLUMNS, equal_priors, temperature)
            _say_priors(np.bincount(y), equal_priors)
    scores = {"leave-one-out": accuracy_with_interval(held_out.right, held_out.groups)} if held_out.groups else {}
    return Classifier(
        names, reader, head, held_out, scores, equal_priors, calibration, examples, keep_examples, examples.digest()
    )


def _scaling(known: preparation.Rows, examples: Examples, choices: _Choices) -> preparation.Rows:
    """A run's own, none for embeddings or for a run that has none, and otherwise that of the examples."""
    run, width = choices.run, len(known.features)
    if run and known.mean:
        return known
    if run or choices.directions:
        if np.isnan(examples.x).any() or any(feature.levels for feature in known.features):
            raise InputError("These rows are used as they are, so they can have no category and no missing value.")
        if run and run.spec.contents.inputs.shape != (width,):
            raise InputError(
                f"The run takes examples of shape {list(run.spec.contents.inputs.shape)}, not {width} columns."
            )
        width += examples.targets is not None
        return preparation.Rows(known.features, (0.0,) * width, (1.0,) * width)
    scaling = preparation.Rows.of(known.features, examples.x)
    if min(len(examples.y), *scaling.shape) > LARGEST_SQUARE:
        raise InputError(f"Over {LARGEST_SQUARE} rows of over {LARGEST_SQUARE} features take a trained run.")
    return scaling


def _say_priors(counts: np.ndarray, equal: bool) -> None:
    if counts.min() < counts.max():
        taken = "equally common (or pass --priors observed)" if equal else "that common (or pass --priors equal)"
        log.info(
            "priors: the classes have %d to %d examples, and are taken to be %s", counts.min(), counts.max(), taken
        )


def _require_classes(names: set[str], run: Trained | None) -> None:
    if len(names) < 2:
        raise InputError(
            f"There is only the class {min(names)!r}, and a classifier needs at least two. Pictures need a folder for "
            "each class, or a table of file names and labels."
        )
    if run and len(names) > run.most_ways:
        raise InputError(f"The run's model has {run.most_ways} outputs, too few for {len(names)} classes.")
