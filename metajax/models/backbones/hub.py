"""Finding a backbone's files, on Hugging Face or in a folder."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import huggingface_hub.errors
import jax
import numpy as np
import safetensors.numpy

from metajax.core.errors import InputError, first_line
from metajax.core.types import Tree
from metajax.models.backbones import dinov2, resnet
from metajax.models.backbones.checkpoint import Checkpoint

DEFAULT = "facebook/dinov2-small"
WEIGHTS, CONFIG, PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
INDEX = f"{WEIGHTS}.index.json"
FILES = (CONFIG, PROCESSOR, WEIGHTS)
CONVERTERS: dict[str, Callable[[Checkpoint], Any]] = {
    "dinov2": dinov2.convert,
    **dict.fromkeys(resnet.DEPTHS, resnet.convert),
}


class Packed(NamedTuple):
    """All of a backbone's files that are read."""

    files: dict[str, Any]  # JSON values by name
    arrays: dict[str, np.ndarray]

    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.files, sort_keys=True).encode())
        for name in sorted(self.arrays):
            digest.update(name.encode() + self.arrays[name].tobytes())
        return digest.hexdigest()[:40]


def read_backbone(name: str | PathLike[str], revision: str | None) -> tuple[str, str, Packed]:
    """The full name, the revision and the files."""
    locate: Callable[[str], Path]
    if (folder := Path(name).expanduser()).is_dir():
        name, found, locate = str(folder.resolve()), _digest(folder), folder.joinpath
        if revision not in (None, found):
            raise InputError(f"The files in {folder} have changed: they are {found}, and {revision} is needed.")
    elif folder.is_absolute() or PureWindowsPath(name).is_absolute():
        raise InputError(f"There is no folder {name}. If the backbone has moved, say where to with --backbone.")
    else:
        name, found = str(name), _download(str(name), revision, CONFIG).parent.name
        locate = partial(_download, name, found)
    with _reading(name):
        files = {CONFIG: json.loads(locate(CONFIG).read_bytes())}
        _converter(name, files)  # before the weights are downloaded
        if "model_type" in files[CONFIG]:  # timm keeps its preprocessing in the config
            files[PROCESSOR] = json.loads(locate(PROCESSOR).read_bytes())
        return name, found, Packed(files, _arrays(locate))


def converted(name: str, packed: Packed) -> tuple[Any, Tree]:
    """The module and its weights."""
    with _reading(name):
        checkpoint = Checkpoint(packed.files[CONFIG], packed.arrays, packed.files.__getitem__)
        module, weights = _converter(name, packed.files)(checkpoint)
    return module, jax.tree.map(lambda a: np.ascontiguousarray(a, np.float32), weights)


def _converter(name: str, files: dict[str, Any]) -> Callable[[Checkpoint], Any]:
    kind = files[CONFIG].get("model_type") or files[CONFIG].get("architecture")
    if kind not in CONVERTERS:
        raise InputError(f"{name} is a {kind}. The backbones that load are: {', '.join(CONVERTERS)}.")
    return CONVERTERS[kind]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(f"{name} is damaged or incomplete, or no backbone ({error!r}).") from error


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
