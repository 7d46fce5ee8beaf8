"""Classifiers of format 1 held their examples, and made a head of them on opening. This makes that same head."""

from pathlib import Path
from typing import Any

import numpy as np

import metajax as mj
from metajax.apps.classifier.examples import Examples
from metajax.apps.classifier.heads import Calibration
from metajax.apps.classifier.held_out import HeldOut
from metajax.apps.classifier.inputs import Pictures, Rows
from metajax.apps.classifier.linear_head import LinearHead
from metajax.apps.classifier.run_head import RunHead
from metajax.apps.classifier.support import Support, unit
from metajax.core import storage
from metajax.data.inputs import images, preparation
from metajax.data.inputs.columns import Columns
from metajax.runs.stored_spec import stored_spec
from metajax.runs.trained import restored

PRIOR_EXAMPLES = 2


def from_format_1(arrays: dict[str, np.ndarray], details: dict[str, Any], path: Path) -> dict[str, Any]:
    """The fields of a `Classifier`."""
    examples = Examples(**storage.within(arrays, "examples"))
    examples = examples._replace(groups=examples.groups.astype(np.int64) + 1)
    x, y, _, targets, _ = examples
    calibration = details["calibration"] and Calibration(**details["calibration"])
    run = details["run"] and restored(stored_spec(details["run"], 1), storage.within(arrays, "run"), path)
    head = RunHead.of(run, x, y, targets) if run else _cosine(x, y, calibration) if calibration else _gaussian(x, y)
    reader: Pictures | Rows
    if rows := details.get("rows"):
        mean, deviation = map(tuple, rows["scaling"])
        columns = preparation.Rows(tuple(map(preparation.Feature, rows["features"])), mean, deviation)
        reader = Rows(columns, tuple(rows["features"]), Columns(task=rows["task"]))
        x = x * np.array(deviation[: x.shape[1]]) + mean[: x.shape[1]]
        examples = examples._replace(x=x, targets=None if targets is None else targets * deviation[-1] + mean[-1])
    elif run and isinstance(pixels := run.spec.contents.inputs, preparation.Pictures):
        reader = Pictures(images.AS_STORED, pixels=pixels)
    else:
        reader = Pictures(
            images.AS_STORED, mj.backbones.Source(*map(details["pictures"].get, ("backbone", "revision")))
        )
    return {
        "names": tuple(details["classes"]),
        "reader": reader,
        "head": head,
        "held_out": HeldOut(),
        "scores": details["scores"],
        "equal_priors": True,
        "calibration": calibration,
        "examples": examples,
        "keeps_examples": True,
        "digest": examples.digest(),
    }


def _cosine(x: np.ndarray, y: np.ndarray, calibration: Calibration) -> LinearHead:
    centres = Support(unit(x.astype(float)), y, []).centres()
    weights = unit(centres).T / calibration.temperature
    return LinearHead(weights, np.zeros(len(centres)), centres, True, None)


def _gaussian(x: np.ndarray, y: np.ndarray) -> LinearHead:
    """Classes that share one covariance, shrunk towards its diagonal."""
    centres = Support(x.astype(float), y, []).centres()
    residuals, width, free = x - centres[y], x.shape[1], len(y) - len(centres)
    prior = PRIOR_EXAMPLES + width * min(1, width / max(free, 1))
    variances = (np.square(residuals).sum(0) + PRIOR_EXAMPLES) / (free + PRIOR_EXAMPLES)
    weights = np.linalg.solve((residuals.T @ residuals + prior * np.diag(variances)) / (free + prior), centres.T)
    return LinearHead(weights, -(centres.T * weights).sum(0) / 2, centres, False, None)
