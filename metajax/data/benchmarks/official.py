"""The benchmarks in their official formats, read as `(official split, class name, image)` records."""

import gzip
import hashlib
import io
import os
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from metajax.core.errors import InputError
from metajax.data.benchmarks import splits
from metajax.data.benchmarks.archives import local_copy, read_archive
from metajax.data.inputs import images

OMNIGLOT_URL = "https://github.com/brendenlake/omniglot/raw/master/python"
CIFAR_URL = "https://www.cs.toronto.edu/~kriz"
MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist"

# Of the decoded records in any order, so that a repacked archive passes and a changed image does not.
FINGERPRINTS = {
    "images_background.zip": "91d2fac89171412a14544b321252343f",
    "images_evaluation.zip": "ae3624ff8d9394141a0c4406c76807a1",
    "cifar-100-binary.tar.gz": "d81831aadbbc55204dab109bd8a55046",
    "train-images-idx3-ubyte.gz": "3ab17176f249a5aceca8c52795230eb3",
    "t10k-images-idx3-ubyte.gz": "616d5e4eec484d51c19d1bf0bad743e9",
}


class Record(NamedTuple):
    split: str
    name: str  # "family/class" where classes come in families, such as alphabets
    image: np.ndarray
    group: str = ""  # as in `Classes.groups`; empty if the set has none

    def digest(self) -> bytes:
        return hashlib.sha256(f"{self.split} {self.name} ".encode() + self.image.tobytes()).digest()


def fingerprint(records: Iterable[Record]) -> str:
    return hashlib.sha256(b"".join(sorted(record.digest() for record in records))).hexdigest()[:32]


def omniglot() -> list[Record]:
    """105x105, with ink as 255 on a background of 0."""

    def parse(path: Path) -> list[Record]:
        with zipfile.ZipFile(path) as archive:
            files = [PurePosixPath(name) for name in archive.namelist() if name.endswith(".png")]
            return [
                Record(
                    file.parts[0].removeprefix("images_"),
                    "/".join(file.parts[1:3]),
                    255 - images.decode(io.BytesIO(archive.read(str(file))), file, grey=True),
                )
                for file in files
                if file.parts[0] != "__MACOSX"
            ]

    parts = ("background", "evaluation")
    return [record for part in parts for record in _verified(f"{OMNIGLOT_URL}/images_{part}.zip", parse)]


def cifar100() -> list[Record]:
    def parse(path: Path) -> list[Record]:
        with tarfile.open(path, "r|gz") as archive:
            files = {PurePosixPath(m.name).name: file.read() for m in archive if (file := archive.extractfile(m))}
        coarse, fine = (files[f"{level}_label_names.txt"].decode().split() for level in ("coarse", "fine"))
        return [
            Record(split, f"{coarse[row[0]]}/{fine[row[1]]}", row[2:].reshape(3, 32, 32).transpose(1, 2, 0))
            for split in ("train", "test")
            for row in np.frombuffer(files[f"{split}.bin"], np.uint8).reshape(-1, 2 + 3 * 32 * 32)
        ]

    return _verified(f"{CIFAR_URL}/cifar-100-binary.tar.gz", parse)


def mnist() -> list[Record]:
    def idx(path: Path, header: int) -> np.ndarray:
        if not (content := gzip.decompress(path.read_bytes())):
            raise EOFError("no data")
        return np.frombuffer(content, np.uint8, offset=header)

    def part(split: str, prefix: str) -> list[Record]:
        labels = read_archive(f"{MNIST_URL}/{prefix}-labels-idx1-ubyte.gz", lambda path: idx(path, 8))

        def parse(path: Path) -> list[Record]:
            pairs = zip(labels, idx(path, 16).reshape(-1, 28, 28, 1), strict=True)
            return [Record(split, str(label), image) for label, image in pairs]

        return _verified(f"{MNIST_URL}/{prefix}-images-idx3-ubyte.gz", parse)

    return part("train", "train") + part("test", "t10k")


MINI_IMAGENET_PER_CLASS = 600


def mini_imagenet() -> list[Record]:
    """84x84, from JPEG or PNG files at any depth whose names, or whose folders' names, begin with a WordNet id."""
    folder = local_copy("mini-imagenet")
    if folder is None:
        raise InputError(
            "ImageNet's terms allow no download of miniImageNet. Put your copy, or a link to it, in a folder "
            "named mini-imagenet inside the folder that METAJAX_ARCHIVES names."
        )
    wanted = {*splits.MINI_IMAGENET_TRAIN, *splits.MINI_IMAGENET_VAL, *splits.MINI_IMAGENET_TEST}
    paths = sorted(Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    files = [
        (wnid, path)
        for path in paths
        if path.suffix.lower() in (".jpg", ".jpeg", ".png") and not path.name.startswith(".")
        for wnid in wanted.intersection([path.name[:9], path.parent.name[:9]])
    ]
    if not files and any(path.suffix.lower() in (".pkl", ".pickle") for path in paths):
        raise InputError(
            f"{folder} has pickles, which can run any code when they are read. Use a copy with picture files."
        )
    counts = Counter(wnid for wnid, _ in files)
    for wnid in sorted(wanted):
        if counts[wnid] != MINI_IMAGENET_PER_CLASS:
            raise InputError(f"{folder} has {counts[wnid]} images of {wnid}, not {MINI_IMAGENET_PER_CLASS}.")
    return [Record("train", wnid, images.resize(images.decode(path, path), 84)) for wnid, path in files]


def _verified(url: str, parse: Callable[[Path], list[Record]]) -> list[Record]:
    def parse_and_check(path: Path) -> list[Record]:
        records = parse(path)
        if fingerprint(records) != FINGERPRINTS[path.name]:
            raise ValueError(f"its {len(records)} images or their labels are not the official ones")
        return records

    return read_archive(url, parse_and_check)


READERS = {"omniglot": omniglot, "cifar100": cifar100, "mnist": mnist, "mini-imagenet": mini_imagenet}
