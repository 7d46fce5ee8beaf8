"""Training a spec into a folder."""

import functools
import time
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from metajax.core.errors import InputError
from metajax.core.learner import given
from metajax.runs.data import absolute, open_for_run
from metajax.runs.record import read_spec, recorded
from metajax.runs.resolving import resolve, setup_from
from metajax.runs.seen import Seen
from metajax.runs.spec import Spec
from metajax.runs.trained import open_run
from metajax.training import hosts
from metajax.training.folder import RunFolder
from metajax.training.setup import Setup
from metajax.training.train import Run


def train(
    out: str | PathLike[str],
    method: str | None = None,
    data: str | None = None,
    *,
    max_minutes: float | None = None,
    progress_bar: bool | None = None,
    **choices: Any,
) -> Run:
    """Train `method` on `data` in the folder `out`. A run that is there supplies what is not chosen."""
    spec = spec_for(out, method, data, **choices)
    return _train(spec, RunFolder(out), time_limit(max_minutes), progress_bar)


def spec_for(
    out: str | PathLike[str] | None, method: str | None = None, data: str | None = None, **choices: Any
) -> Spec:
    """What `train` would run: the folder's own spec, if it has begun and the choices agree, or else a new one."""
    folder = None if out is None else RunFolder(out)
    begun = folder and (folder.has_checkpoint() or (folder.record_file.exists() and _first(folder).has_checkpoint()))
    if not (folder and begun):
        if not (method and data):
            raise InputError("A new run needs a method and a data set. `metajax list` shows them.")
        return resolve(method, data, **choices)
    stored = read_spec(folder)
    if method not in (None, stored.method.name):
        raise folder.conflict([f"method was {stored.method.name} and is now {method}"])
    spec = stored.changed(given(**choices))
    differences = stored.differences(spec)
    if spec.pretrained != stored.pretrained:
        named = read_spec(RunFolder(spec.pretrained)) if spec.pretrained else None
        if not (named and stored.pretraining and named.identity() == stored.pretraining.identity()):
            differences.append(f"pretrained was {stored.pretrained or 'its own'} and is now {spec.pretrained}")
    if differences:
        raise folder.conflict(differences)
    return spec.at(absolute(data)) if data else spec


def _first(folder: RunFolder) -> RunFolder:
    """Where a run's own pre-training is."""
    return RunFolder(f"{folder.path.resolve()}-pretrained")


def time_limit(max_minutes: float | None) -> Callable[[], float | None]:
    """A function that gives the minutes that are left."""
    began = time.monotonic()
    return lambda: None if max_minutes is None else max_minutes - (time.monotonic() - began) / 60


def _train(spec: Spec, folder: RunFolder, left: Callable[[], float | None], progress_bar: bool | None) -> Run:
    ready = prepared(spec, folder, left, progress_bar)
    return (
        ready if isinstance(ready, Run) else ready[0].train(**ready[1], max_minutes=left(), progress_bar=progress_bar)
    )


def prepared(
    spec: Spec, folder: RunFolder, left: Callable[[], float | None], progress_bar: bool | None
) -> tuple[Setup, dict[str, Any]] | Run:
    """The setup, and the arguments that tie it to the folder. If time ends its pre-training first, that run."""
    resumed, settings = folder.has_checkpoint(), recorded(spec, folder)
    pretrained: str | Path | None = None if resumed else spec.pretrained or None
    if spec.pretraining and not (resumed or pretrained):
        setup_from(spec, None)  # a mistake should not wait for the pre-training to end
        if hosts.is_first():
            folder.begin(settings, spec.outer.steps)
        if _first(folder).has_checkpoint():
            stored = read_spec(_first(folder))
            if differences := stored.differences(spec.pretraining):
                raise _first(folder).conflict(differences)
        run = _train(spec.pretraining, _first(folder), left, progress_bar)
        if run.step < spec.pretraining.outer.steps:
            return run
        pretrained = _first(folder).path
    setup = setup_from(spec, pretrained)
    if resumed and hosts.is_first():
        folder.amend(settings)  # its data may have moved, or its format be an earlier one

    @functools.cache
    def record_classes() -> None:
        if splits := open_for_run(spec).splits:
            Seen.of(splits.train).save(folder.path)

    return setup, {
        "folder": folder.path,
        "settings": settings,
        # The checkpoint replaces these. They only spare a resumed run the folder that it once started from.
        "params": open_run(folder.path).params if resumed and spec.method.pretraining else None,
        "callbacks": [lambda event: record_classes()],
    }
