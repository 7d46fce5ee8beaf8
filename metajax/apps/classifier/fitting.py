"""A classifier from a few examples of each class."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import metajax as mj
from metajax.apps.classifier import descriptions, inputs, over_backbone, reading
from metajax.apps.classifier.classifier import Classifier, Reader
from metajax.apps.classifier.examples import Examples
from metajax.apps.classifier.heads import CALIBRATED, Calibration, calibrate
from metajax.apps.classifier.held_out import HeldOut, accuracy_with_interval
from metajax.apps.classifier.inputs import Input, Labelled, Pictures, Rows
from metajax.apps.classifier.linear_head import COLUMNS, EMBEDDINGS, LinearHead, fit_head
from metajax.apps.classifier.reading import Place
from metajax.apps.classifier.report import Report
from metajax.apps.classifier.run_head import RunHead
from metajax.apps.classifier.texts import Texts
from metajax.core.errors import InputError
from metajax.data.classes import by_class
from metajax.data.inputs import folders, images, pictures, preparation, table_files
from metajax.data.inputs.columns import Columns
from metajax.runs.trained import Trained, open_run

log = logging.getLogger(__name__)


class _Choices(NamedTuple):
    run: Trained | None
    embeddings: bool  # whether a table's rows are the user's own embeddings
    equal_priors: bool
    keep_examples: bool
    described: Mapping[str, str]
    calibration: Calibration | None = None
    fine_tune: bool = False


def fit(
    support: Input = None,
    y: Any = None,
    *,
    backbone: Place | None = None,
    run: Place | Trained | None = None,
    columns: Columns | None = None,
    classes: descriptions.Classes | None = None,
    fine_tune: bool = False,
    validation: Place | None = None,
    embeddings: bool = False,
    priors: Literal["observed", "equal"] | None = None,
    keep_examples: bool = False,
    add_to: Classifier | None = None,
) -> Classifier:
    """Fit to labelled pictures or texts in a folder or a zip file, to a table, or to a list or an array and `y`.

    Args:
        y: each example's class, for an array of rows, a list of pictures or texts, or a table without a label column.
        backbone: a name on Hugging Face, or a folder. Without a `run`, pictures get DINOv2-small and texts MiniLM.
        run: a folder that `metajax train` wrote, to adapt in place of a backbone.
        columns: the roles of a table's columns.
        classes: descriptions by class name, or a table of them. With no examples, these or a list of names are all
            that the classifier goes by.
        fine_tune: first train adapters in the backbone on the examples, which takes minutes.
        validation: a folder of other classes, which set the temperature and threshold if each class has one picture.
        embeddings: the rows are embeddings of your own, whose directions count and whose columns share one scale.
        priors: whether classes are as common as among the examples, which is the default for rows and texts, or
            equally common, which is the default for pictures.
        keep_examples: put the examples in the classifier's file, so that more can be added later.
        add_to: a classifier that has its examples, to which these are added.
    """
    columns, described = columns or Columns(), descriptions.given(classes)
    if priors not in (None, "observed", "equal"):
        raise InputError(f"priors must be observed or equal, not {priors!r}.")
    if support is None:
        if not described or y is not None or any((run, fine_tune, validation, embeddings, add_to, *columns)):
            raise InputError("There are no examples. Without any, fit takes the classes' names and a backbone alone.")
        return _from_names(described, backbone)
    if isinstance(support, str | PathLike) and not (support := Path(support).expanduser()).exists():
        raise InputError(f"There is no folder or file {support}.")
    if add_to:
        if backbone or run or validation or embeddings or fine_tune:
            raise InputError("Examples that are added are read as the classifier's own were, with its backbone or run.")
        return _extended(add_to, support, y, columns, described, priors, keep_examples)
    table = reading.as_rows(support, columns)
    if (run and (backbone or validation)) or (validation and table is not None):
        raise InputError("A backbone takes the place of a run, and its validation classes are for pictures.")
    if run and priors:
        raise InputError("A run's learner weighs the classes in its own way, so it takes no priors.")
    trained = None if run is None else (run if isinstance(run, Trained) else open_run(run)).inductive()
    equal = priors == "equal" if priors else table is None
    choices = _Choices(trained, embeddings, equal, keep_examples, described, fine_tune=fine_tune)
    if table is None:
        return _from_pictures(inputs.picture_items(support, y, columns), backbone, validation, choices)
    reader, labelled = reading.read_rows(table, y, columns, trained, backbone)
    if isinstance(reader, Texts) and not (run or fine_tune):
        choices = choices._replace(calibration=CALIBRATED.get(reader.network.name))
    _require_fitting(reader, choices)
    return _fitted(reader, labelled, choices)


def _require_fitting(reader: Reader, choices: _Choices) -> None:
    """Refuse a choice that would have no effect on these examples."""
    backbone = None if choices.run or isinstance(reader, Rows) else reader.network
    if choices.embeddings and (choices.run or not isinstance(reader, Rows)):
        raise InputError("Only rows that are fitted without a run can be embeddings.")
    if choices.fine_tune and not backbone:
        raise InputError("Fine-tuning is for the backbone of pictures or texts, and takes the place of a run.")
    if choices.described and not (backbone and backbone.knows_names):
        raise InputError("Descriptions are for texts, or for pictures with a backbone such as SigLIP, and for no run.")


def _from_names(described: Mapping[str, str], backbone: Place | None) -> Classifier:
    names = tuple(sorted(described))
    _require_classes(set(names), None)
    network = mj.backbones.load(backbone or mj.backbones.DEFAULT_FOR_TEXT)
    source = reading.source_of(network)
    reader = (Texts(source) if network.takes == "texts" else Pictures(images.Display(), source)).changed(network)
    head = over_backbone.zero_shot(reader, names, descriptions.in_words(names, described))
    return Classifier(names, reader, head, HeldOut(), {}, True, None, None, False, "", dict(described))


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
        if (network := run.spec.backbone) and run.spec.model and run.spec.model.tune == "frozen":
            reader = reader.changed(network, backbone=reading.source_of(network, run.spec.source.size or None))
    else:
        network = mj.backbones.require_for(mj.backbones.load(backbone or mj.backbones.DEFAULT), "pictures")
        reader = Pictures(pictures.display_for(files), reading.source_of(network)).changed(network)
        if choices.fine_tune and validation:
            raise InputError("Validation classes calibrate a frozen backbone, so they do not go with fine-tuning.")
        choices = choices._replace(calibration=None if choices.fine_tune else _calibration(reader, validation))
        reader = reader.changed(as_crops=choices.fine_tune)
    _require_fitting(reader, choices)
    labelled = reader.of_items(fitted)
    folders.name_contradictions(fitted, [row.tobytes() for row in labelled.encoded.x])
    classifier = _fitted(reader, labelled, choices)
    for split, held_out in sorted(parts.items()):
        assert isinstance(classifier.reader, Pictures)
        asked = classifier.reader.of_items(held_out)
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


def _extended(
    old: Classifier, support: Input, y: Any, columns: Columns, described: dict[str, str], priors: str | None, keep: bool
) -> Classifier:
    if not old.examples:
        raise InputError("The classifier has not kept its examples. Fit them all anew, with --keep-examples.")
    reader, head = old.reader, old.head
    if not isinstance(reader, Rows) and reader.backbone and reader.backbone.factors:
        raise InputError("A fine-tuned classifier takes no more examples. Fit them all anew.")
    run = head.run if isinstance(head, RunHead) else None
    if isinstance(reader, Pictures):
        labelled = reader.labelled(support, y, columns)
    else:
        if isinstance(support, Path) and table_files.is_table(support):
            support = table_files.read(support, columns.sheet)
        reader = reader if run else reader.with_levels_of(support)
        labelled = reader.labelled(support, y, columns, regression=old.is_regression)
    equal = priors == "equal" if priors else old.equal_priors
    embeddings = isinstance(reader, Rows) and isinstance(head, LinearHead) and head.directions
    choices = _Choices(run, embeddings, equal, keep or old.keeps_examples, old.described | described, old.calibration)
    _require_fitting(reader, choices)
    return _fitted(reader, labelled, choices, old)


def _fitted(reader: Reader, labelled: Labelled, choices: _Choices, old: Classifier | None = None) -> Classifier:
    run, embeddings, equal_priors, keep_examples, described, calibration, fine_tune = choices
    names, examples = Examples.of(labelled, old.examples, old.names) if old else Examples.of(labelled)
    reader, y = _scaled(reader, examples.x, choices), examples.y
    head: LinearHead | RunHead
    if run and examples.targets is not None:
        x = reader.inputs(np.hstack([examples.x, examples.targets]))
        head, held_out = RunHead.of(run, x[:, :-1], y, x[:, -1:]), HeldOut()
    else:
        _require_classes(set(names), run)
        groups = examples.left_out_together(isinstance(reader, Rows))
        if run:
            head = RunHead.of(run, x := reader.inputs(examples.x), y, None)
            held_out = head.held_out(x, y, groups)
        elif isinstance(reader, Rows):
            geometry = EMBEDDINGS if embeddings else COLUMNS
            head, held_out = fit_head(reader.inputs(examples.x), y, groups, geometry, equal_priors)
        else:
            words, temperature = descriptions.in_words(names, described), calibration.temperature if calibration else 0
            problem = over_backbone.Problem(examples.x, y, groups, words, equal_priors, temperature)
            reader, head, held_out = (over_backbone.fine_tuned if fine_tune else over_backbone.frozen)(reader, problem)
            if isinstance(reader, Pictures) and reader.as_crops:
                examples, reader = examples._replace(x=reader.inputs(examples.x)), reader.changed(as_crops=False)
        if not run:
            _say_priors(np.bincount(y), equal_priors)
    estimate = "held-out" if fine_tune else "leave-one-out"
    scores = {estimate: accuracy_with_interval(held_out.right, held_out.groups)} if held_out.groups else {}
    kept = examples, keep_examples, examples.digest()
    return Classifier(names, reader, head, held_out, scores, equal_priors, calibration, *kept, dict(described))


def _scaled(reader: Reader, x: np.ndarray, choices: _Choices) -> Reader:
    if isinstance(reader, Rows):
        return replace(reader, columns=reading.scaling_for(reader.columns, x, choices.run, choices.embeddings))
    if isinstance(reader, Texts) and reader.others:
        return reader.changed(others=_scaled(reader.others, reader.parts(x)[1], choices))
    return reader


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
