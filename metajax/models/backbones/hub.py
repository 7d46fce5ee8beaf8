"""Finding a backbone's files, on Hugging Face or in a folder."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from huggingface_hub import _CACHED_NO_EXIST
from huggingface_hub.errors import RemoteEntryNotFoundError

from metajax.core.errors import InputError, first_line
from metajax.core.types import Tree
from metajax.models.backbones import encoders, language_models, resnet, siglip, tokens, vision
from metajax.models.backbones.checkpoint import Checkpoint

DEFAULT, DEFAULT_FOR_TEXT = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
# The commits that the tests and the results were made with. Any other name gets its latest.
PINNED = {
    DEFAULT: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    DEFAULT_FOR_TEXT: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "sentence-transformers/all-mpnet-base-v2": "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    "distilbert/distilgpt2": "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}
WEIGHTS, CONFIG = "model.safetensors", "config.json"
INDEX = f"{WEIGHTS}.index.json"
FILES = (CONFIG, vision.PROCESSOR, WEIGHTS, tokens.FILE, *encoders.OPTIONAL)
Converter = Callable[[Checkpoint], tuple[Any, Tree]]


class Family(NamedTuple):
    convert: Converter
    files: tuple[str, ...] = ()  # the JSON files that it reads beside the configuration
    optional: tuple[str, ...] = ()
    captions: Converter | None = None  # of a second network, which embeds words among the first one's pictures


FAMILIES = {
    "dinov2": Family(vision.dinov2, (vision.PROCESSOR,)),
    "vit": Family(vision.vit, (vision.PROCESSOR,)),
    "siglip": Family(siglip.pictures, (vision.PROCESSOR, tokens.FILE, encoders.LIMITS), captions=siglip.captions),
    **dict.fromkeys(resnet.DEPTHS, Family(resnet.convert)),
    "bert": Family(encoders.bert, (tokens.FILE,), encoders.OPTIONAL),
    **dict.fromkeys(("roberta", "xlm-roberta"), Family(encoders.roberta, (tokens.FILE,), encoders.OPTIONAL)),
    "distilbert": Family(encoders.distilbert, (tokens.FILE,), encoders.OPTIONAL),
    "mpnet": Family(encoders.mpnet, (tokens.FILE,), encoders.OPTIONAL),
    "gpt2": Family(language_models.gpt2, (tokens.FILE,)),
    "llama": Family(language_models.llama, (tokens.FILE,)),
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
        name, found = str(name), _download(str(name), revision or PINNED.get(str(name)), CONFIG).parent.name
        locate = partial(_download, name, found)
    with _reading(name):
        files = {CONFIG: json.loads(locate(CONFIG).read_bytes())}
        family = family_of(name, files)  # before the weights are downloaded
        for file in (*family.files, *family.optional):
            with suppress(*(_Absent, FileNotFoundError) * (file in family.optional)):
                files[file] = json.loads(locate(file).read_bytes())
        return name, found, Packed(files, _arrays(locate))


def converted(name: str, packed: Packed, size: int | None = None, convert: Converter | None = None) -> tuple[Any, Tree]:
    """The module and its weights."""
    with _reading(name):
        convert = convert or family_of(name, packed.files).convert
        module, weights = convert(Checkpoint(packed.files[CONFIG], packed.arrays, packed.files, size))
    return module, jax.tree.map(lambda a: np.ascontiguousarray(a, np.float32), weights)


def family_of(name: str, files: dict[str, Any]) -> Family:
    kind = files[CONFIG].get("model_type") or files[CONFIG].get("architecture")
    if kind not in FAMILIES:
        raise InputError(f"{name} is a {kind}. The backbones that load are: {', '.join(FAMILIES)}.")
    return FAMILIES[kind]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(f"{name} is damaged or incomplete, or no backbone ({error!r}).") from error


def _download(name: str, revision: str | None, file: str) -> Path:
    """A commit that is already cached needs no network, even to know which files it lacks."""
    if revision and huggingface_hub.try_to_load_from_cache(name, file, revision=revision) is _CACHED_NO_EXIST:
        raise _Absent(f"{name} has no {file} on Hugging Face.")
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # each HTTP client has errors of its own
        kind = _Absent if isinstance(error, RemoteEntryNotFoundError) else InputError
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
