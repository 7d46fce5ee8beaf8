"""Predictions as the command line writes them."""

import json
from pathlib import Path
from typing import Any

from PIL import Image

from metajax.apps.classifier.predictions import Prediction, Predictions
from metajax.core import storage, tabulate
from metajax.core.errors import InputError

MAKER = {"Software": "metajax"}


def as_text(predictions: Predictions, form: str | None, header: bool) -> str:
    """JSON lines, CSV, or else tab-separated lines."""
    extras = ["familiarity"] * (predictions.familiarity is not None)
    extras += ["candidates"] * (predictions.least_probability is not None)
    regression = predictions.values is not None
    if form == "json":
        fields = ("input", "value") if regression else ("input", "label", "probabilities", *extras)
        return "\n".join(json.dumps({name: getattr(each, name) for name in fields}) for each in predictions)
    if form == "csv":
        titles = ["value"] if regression else ["label", *(f"p({name})" for name in predictions.classes), *extras]
        return tabulate.as_csv([["input", *titles]] * header + [[each.input, *_cells(each)] for each in predictions])
    return "\n".join("\t".join(map(tabulate.printable, [each.input, *_answer(each)])) for each in predictions)


def require_sheet_path(path: Path) -> None:
    """A sheet may replace another, but never one of the user's pictures."""
    if path.suffix.lower() != ".png":
        raise InputError(f"The picture's name must end in .png, and {path} does not.")
    if path.exists():
        with Image.open(path) as earlier:
            if earlier.info.get("Software") != MAKER["Software"]:
                raise InputError(f"{path} exists and was not drawn by metajax, so it is kept. Choose another name.")


def save_sheet(figure: Any, path: Path) -> None:
    with storage.replacing(path) as partial:
        figure.savefig(partial, metadata=MAKER)


def _cells(prediction: Prediction) -> list[Any]:
    _, label, probabilities, value, familiarity, candidates = prediction
    extras = [familiarity, None if candidates is None else "; ".join(candidates)]
    return (
        [value] if value is not None else [label or "", *probabilities.values(), *(e for e in extras if e is not None)]
    )


def _answer(prediction: Prediction) -> list[str]:
    _, label, probabilities, value, _, candidates = prediction
    if value is not None:
        return [f"{value:.6g}"]
    if label is None:
        return ["(none of these)"]
    return [label, f"{probabilities[label]:.1%}", *([] if candidates is None else [f"{{{', '.join(candidates)}}}"])]
