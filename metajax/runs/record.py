"""A spec in a run folder."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from metajax.core.errors import InputError
from metajax.runs.data import is_path
from metajax.runs.spec import Spec
from metajax.runs.stored_spec import is_spec, stored_spec
from metajax.training.folder import RunFolder

NEARBY = "data_from_here"  # the data's path from the run folder, which holds when both are moved together


def lasting(spec: Spec) -> dict[str, Any]:
    """What a run records, and must match on resuming. It may always take more steps."""
    return {name: value for name, value in spec.flat().items() if name != "steps"}


def recorded(spec: Spec, folder: RunFolder) -> dict[str, Any]:
    """`lasting`, with the way from this folder to the data."""
    settings = lasting(spec)
    if is_path(spec.source.name):
        with suppress(ValueError):  # on Windows, they may be on two drives
            settings[NEARBY] = Path(os.path.relpath(spec.source.name, folder.path.resolve())).as_posix()
    return settings


def read_spec(folder: RunFolder) -> Spec:
    """With the most steps that the run has been asked for, and its data where that is now."""
    record = folder.record()
    if not is_spec(record.settings):
        raise InputError(
            f"{folder.path} was trained by a script with its own learner, so use that script. To make that learner "
            "known to the commands, give it a subclass of metajax.recipes.Method."
        )
    try:
        spec = stored_spec(record.settings, record.format).with_steps(record.steps)
    except InputError as error:
        raise InputError(f"{folder.record_file} cannot be used. {error}") from error
    if NEARBY in record.settings and not Path(spec.source.name).exists():
        nearby = (folder.path.resolve() / record.settings[NEARBY]).resolve()
        return spec.at(str(nearby)) if nearby.exists() else spec
    return spec
