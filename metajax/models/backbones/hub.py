"""Finding a backbone's files, on Hugging Face or in a folder."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import huggingface_hub.errors
import jax
import numpy as np
import safetensors.numpy

from metajax.core.errors import InputError, first_line
from metajax.core.types import Tree
from metajax.models.backbones import dinov2, resnet
from metajax.models.backbones.checkpoint import Checkpoint

DEFAULT = "facebook/dinov2-small"
WEIGHTS, CONFIG = "model.safetensors", "config.json"
INDEX = f"{WEIGHTS}.index.json"
FILES = (CONFIG, "preprocessor_config.json", WEIGHTS)
CONVERTERS: dict[str, Callable[[Checkpoint], Any]] = {
    "dinov2": dinov2.convert,
    **dict.fromkeys(resnet.DEPTHS, resnet.convert),
}


def read_backbone(name: str | PathLike[str], revision: str | None) -> tuple[str, str, Any, Tree]:
    """The full name, the revision, the module and its weights."""
    locate: Callable[[str], Path]
    if (folder := Path(name).expanduser()).is_dir():
        name, found, locate = str(folder.resolve()), _digest(folder), folder.joinpath
        if revision not in (None, found):
            raise InputError(f"The files in {folder} have changed: they are {found}, and {revision} is needed.")
    else:
        name, found = str(name), _download(str(name), revision, CONFIG).parent.name
        locate = partial(_download, name, found)

    def read(file: str) -> Any:
        return json.loads(locate(file).read_bytes())

    try:
        config = read(CONFIG)
        kind = config.get("model_type") or config.get("architecture")
        if kind not in CONVERTERS:
            raise InputError(f"{name} is a {kind}. The backbones that load are: {', '.join(CONVERTERS)}.")
        module, weights = CONVERTERS[kind](Checkpoint(config, _arrays(locate), read))
    except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(f"{name} is damaged or incomplete, or no backbone ({error!r}).") from error
    return name, found, module, jax.tree.map(lambda a: np.ascontiguousarray(a, np.float32), weights)


def _download(name: str, revision: str | None, file: str) -> Path:
    """A commit that is already cached needs no network."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # each HTTP client has errors of its own
        kind = _Absent if isinstance(error, huggingface_hub.errors.EntryNotFoundError) else InputError
        message = f"{name} is not a folder, and its {file} could not be had from Hugging Face: {first_line(error)}"
        raise kind(message) from error


class _Absent(InputError):
    """The hub has no such file."""


def _arrays(locate: Callable[[str], Path]) -> dict[str, np.ndarray]:
    """From one file, or from the shards that an index lists."""
    try:
        return safetensors.numpy.load_file(locate(WEIGHTS))
    except (_Absent, FileNotFoundError) as absent:
        try:
            shards = set(json.loads(locate(INDEX).read_bytes())["weight_map"].values())
        except (_Absent, FileNotFoundError):
            raise absent from None
    files = (locate(Path(shard).name) for shard in sorted(shards))
    return {name: array for file in files for name, array in safetensors.numpy.load_file(file).items()}


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in [*filter(Path.exists, (folder / name for name in FILES)), *sorted(folder.glob("model-*.safetensors"))]:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:40]
