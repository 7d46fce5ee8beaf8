"""A fitted classifier: its predictions, its scores and its file."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from metajax.apps.classifier.heads import Calibration, cosine_head, familiarity, gaussian_head
from metajax.apps.classifier.inputs import Encoded, Input, Pictures, Rows
from metajax.core import storage
from metajax.core.errors import DivergenceError, InputError
from metajax.core.types import Batch, Tree
from metajax.data.inputs import folders, preparation, tables
from metajax.methods.metric.heads import unit
from metajax.runs.spec import stored_spec
from metajax.runs.trained import Trained, restored
from metajax.training.evaluate import predictor

CHUNK = 256  # queries per compiled call
HELD_OUT, HELD_OUT_OF_A_RUN = 200, 20  # the most examples that leave-one-out tries; a run adapts anew for each


class Prediction(NamedTuple):
    input: str
    label: str | None  # None is "none of these", or a regression
    probabilities: dict[str, float]  # by class name
    value: float | None = None  # of a regression


class Examples(NamedTuple):
    """The support set, in an order that depends on its contents alone."""

    x: np.ndarray
    y: np.ndarray  # an index into `names`
    groups: np.ndarray  # copies of one example share a group
    targets: np.ndarray | None = None  # of a regression, whose `names` are tasks
    thumbnails: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """What `fit` and `load_classifier` return. No prediction depends on the other inputs."""

    names: tuple[str, ...]
    examples: Examples
    reader: Pictures | Rows
    run: Trained | None = None
    calibration: Calibration | None = None  # with a backbone
    scores: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)  # by how they were estimated

    def predict(self, inputs: Input | Sequence[Input], *, reject: bool = False) -> list[Prediction]:
        """One prediction for each picture or row. With `reject`, an unfamiliar picture gets the label None."""
        return self.predict_encoded(self.encode(inputs), reject)

    def encode(self, inputs: Input | Sequence[Input]) -> Encoded:
        inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]  # type: ignore[list-item]
        if not inputs:
            raise InputError("There is nothing to predict.")
        return self.reader.encode(inputs)

    def predict_encoded(self, encoded: Encoded, reject: bool = False) -> list[Prediction]:
        if reject and (self.calibration is None or self.calibration.threshold is None):
            raise InputError(
                "This classifier has no threshold for none of these. That takes a backbone, and unless metajax "
                "has calibrated it, validation classes when fitting."
            )
        if self.examples.targets is not None:
            return [
                Prediction(name, None, {}, value)
                for name, value in zip(encoded.names, self._values(encoded), strict=True)
            ]
        shares = np.asarray(jax.nn.softmax(self._outputs(self._adapted, encoded.x)[:, : len(self.names)]))
        labels: Any = np.array(self.names, object)[shares.argmax(1)]
        if reject and self.calibration:
            familiar = np.asarray(familiarity(self._support, encoded.x, len(self.names)))
            labels[familiar < self.calibration.threshold] = None
        return [
            Prediction(name, label, dict(zip(self.names, row.tolist(), strict=True)))
            for name, label, row in zip(encoded.names, labels, shares, strict=True)
        ]

    def score(self, labelled: str | PathLike[str], label: str = "") -> dict[str, float]:
        """The accuracy on each class of a folder of classes, or of a CSV file. Classes are matched by name."""
        path = Path(labelled).expanduser()
        if isinstance(self.reader, Rows):
            table = tables.read(path)
            truth = table.text(table.roles(tables.Columns(label, features=self.reader.features)).label)
            encoded = self.reader.encode([table])
        else:
            _, names, files = zip(*folders.listing(path), strict=True)
            truth, encoded = np.array(names), self.reader.encode_files(files)
        if unknown := sorted(set(truth.tolist()) - set(self.names)):
            raise InputError(f"{path} has the class {unknown[0]!r}, which the classifier was not fitted to.")
        right = truth == [prediction.label for prediction in self.predict_encoded(encoded)]
        return {name: float(right[truth == name].mean()) for name in self.names if name in truth}

    def leave_one_out(self) -> dict[str, float] | None:
        """The `accuracy` over some `examples`, each classified without its group. None if no class can spare one."""
        x, y, groups, targets, _ = self.examples
        spare = np.flatnonzero([len(set(groups[y == k])) > 1 for k in range(len(self.names))])
        rows = np.flatnonzero(np.isin(y, spare))
        if targets is not None or not len(rows):
            return None
        count = min(len(rows), HELD_OUT_OF_A_RUN if self.run else HELD_OUT)
        rows = rows[np.linspace(0, len(rows) - 1, count, dtype=int)]
        adapt, predict = self._compiled
        right = [
            predict(adapt(self._support._replace(mask=groups != groups[i])), x[i : i + 1]).argmax() == y[i]
            for i in rows
        ]
        return {"accuracy": float(np.mean(right)), "examples": len(rows)}

    def nearest(self, encoded: Encoded, count: int) -> np.ndarray:
        """`int[n, count]`: the examples most like each input, in a backbone's embeddings or a run's outputs."""

        def described(x: Any) -> Array:
            if self.run:
                x = self._outputs(self._adapted, x)[:, : len(self.names)]
                x = x - x.mean(1, keepdims=True)
            return unit(x)

        return np.argsort(-np.asarray(described(encoded.x) @ described(self.examples.x).T), 1, stable=True)[:, :count]

    def save(self, path: str | PathLike[str]) -> None:
        """One safetensors file. It holds a backbone's name and revision, but a run's whole weights."""
        backbone = isinstance(self.reader, Pictures) and self.reader.backbone and self.reader.network
        storage.save(
            require_replaceable(Path(path)),
            {"examples": self.examples, "run": self.run and {"params": self.run.params, "state": self.run.state}},
            classes=self.names,
            **_stored_reader(self.reader),
            preprocessing=backbone.preprocessing._asdict() if backbone else None,
            run=self.run and self.run.spec.flat(),
            calibration=self.calibration and self.calibration._asdict(),
            scores=self.scores,
        )

    @property
    def _support(self) -> Batch:
        return Batch(self.examples.x, self.examples.y, ways=len(self.names))

    @cached_property
    def _compiled(self) -> tuple[Callable[[Batch], Tree], Callable[[Tree, Any], Array]]:
        if self.run:
            return predictor(self.run.learner, self.run.params, self.run.state)
        ways = len(self.names)
        head = cosine_head(self.calibration.temperature, ways) if self.calibration else gaussian_head(ways)
        return predictor(head, {"embedding": {}, "head": {}}, None)

    @cached_property
    def _adapted(self) -> Tree:
        adapt, _ = self._compiled
        return adapt(self._support)

    def _outputs(self, adapted: Tree, x: np.ndarray) -> np.ndarray:
        _, predict = self._compiled
        size = min(CHUNK, 1 << (len(x) - 1).bit_length())  # few shapes, and so few compilations
        chunks = [np.resize(x[first : first + size], (size, *x.shape[1:])) for first in range(0, len(x), size)]
        outputs = np.concatenate([predict(adapted, chunk) for chunk in chunks])[: len(x)]
        if not np.isfinite(outputs).all():
            raise DivergenceError("The predictions are not finite. The inputs may be far from any seen in training.")
        return outputs

    def _values(self, encoded: Encoded) -> list[float]:
        x, y, _, targets, _ = self.examples
        assert isinstance(self.reader, Rows) and targets is not None and encoded.tasks is not None
        (adapt, _), values = self._compiled, np.zeros(len(encoded.x))
        for task in np.unique(encoded.tasks).tolist():
            if task not in self.names:
                raise InputError(f"There were no examples of the task {task!r} when fitting.")
            own, asked = y == self.names.index(task), encoded.tasks == task
            values[asked] = self._outputs(adapt(Batch(x[own], targets[own])), encoded.x[asked])[:, 0]
        return (self.reader.columns.mean[-1] + self.reader.columns.deviation[-1] * values).tolist()


def load_classifier(path: str | PathLike[str]) -> Classifier:
    """A file that `Classifier.save` wrote. Its backbone, if it has one, is loaded on the first prediction."""
    arrays, details = storage.load(path := Path(path))
    if "classes" not in details:
        raise InputError(f"{path} is not a classifier. `metajax fit` makes one.")
    run = details["run"] and restored(
        stored_spec(details["run"], details["format"]), storage.within(arrays, "run"), path
    )
    return Classifier(
        tuple(details["classes"]),
        Examples(**storage.within(arrays, "examples")),
        _loaded_reader(details, run),
        run,
        details["calibration"] and Calibration(**details["calibration"]),
        details["scores"],
    )


def _stored_reader(reader: Pictures | Rows) -> dict[str, Any]:
    """A run's preparation of pictures is stored with its spec."""
    if isinstance(reader, Pictures):
        return {"pictures": {"backbone": reader.backbone, "revision": reader.revision}}
    scaling = [reader.columns.mean, reader.columns.deviation]
    return {"rows": {"features": reader.features, "scaling": scaling, "task": reader.task}}


def _loaded_reader(details: dict[str, Any], run: Any) -> Pictures | Rows:
    if rows := details.get("rows"):
        mean, deviation = map(tuple, rows["scaling"])
        return Rows(preparation.Rows(tuple(rows["features"]), mean, deviation), rows["task"])
    return Pictures(details["pictures"]["backbone"], details["pictures"]["revision"], run and run.spec.contents.inputs)


def require_replaceable(path: Path) -> Path:
    """A classifier may replace another, but not a photograph or a table that was named by mistake."""
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent} to save in.")
    try:
        if not path.exists() or (path.is_file() and not path.stat().st_size) or "classes" in storage.load(path)[1]:
            return path
    except InputError:
        pass
    raise InputError(f"{path} exists and is not a classifier, so it is kept. Choose another name.")
