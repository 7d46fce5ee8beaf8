"""Predictions as the command line writes them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from metajax.apps.classifier.classifier import Prediction
from metajax.core import storage, tabulate
from metajax.core.errors import InputError

MAKER = {"Software": "metajax"}


def as_text(predictions: Sequence[Prediction], form: str | None) -> str:
    """JSON lines, CSV, or else tab-separated lines."""
    regression = predictions[0].value is not None
    if form == "json":
        fields = ("input", "value") if regression else ("input", "label", "probabilities")
        return "\n".join(json.dumps({name: getattr(each, name) for name in fields}) for each in predictions)
    if form == "csv":
        header = (
            ["input", "value"] if regression else ["input", "label", *(f"p({n})" for n in predictions[0].probabilities)]
        )
        rows = (
            [p.input, p.label or "" if p.value is None else p.value, *p.probabilities.values()] for p in predictions
        )
        return tabulate.as_csv([header, *rows])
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


def _answer(prediction: Prediction) -> list[str]:
    if prediction.value is not None:
        return [f"{prediction.value:.6g}"]
    label = prediction.label
    return ["(none of these)"] if label is None else [label, f"{prediction.probabilities[label]:.1%}"]
