"""The files in a folder or a zip file, and which of them are pictures."""

import functools
import logging
import zipfile
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from PIL import Image

from metajax.core.errors import InputError
from metajax.core.tabulate import counted, some_of
from metajax.data.benchmarks.archives import DAMAGE

LARGEST_ZIP = 64 * 2**30  # unpacked bytes
LARGEST_FILE = 2**30
LEFTOVERS = {"__macosx", "thumbs.db", "desktop.ini", "icon\r"}
# A file with such a name must be read or refused, so that no picture is dropped. Any other is known by its contents.
PICTURES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".heic", ".heif", ".avif"}
PICTURES |= {".jxl", ".jp2", ".ppm", ".pgm", ".svg", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf"}
NOT_PICTURES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".pdf"}
NOT_PICTURES |= {".mpg", ".mpeg", ".mov", ".mp4", ".h5", ".hdf", ".eps", ".ps", ".ico"}

Tree = dict[str, Any]  # a folder: its files and folders by name
log = logging.getLogger(__name__)


class Member(NamedTuple):
    """A file in a zip file, with what is needed of a `Path`."""

    archive: zipfile.ZipFile
    at: str

    @property
    def name(self) -> str:
        return self.at.replace("\\", "/").rpartition("/")[2]

    def open(self, mode: str) -> IO[bytes]:
        return self.archive.open(self.at)

    def read_bytes(self) -> bytes:
        return self.archive.read(self.at)

    def stat(self) -> Any:
        return Path(str(self.archive.filename)).stat()

    def is_dir(self) -> bool:
        return False

    def __str__(self) -> str:
        return f"{self.at} in {self.archive.filename}"


def read(path: Path) -> Tree:
    """Without hidden files and a system's leftovers."""
    return _folder_tree(path) if path.is_dir() else _zip_tree(path)


def flat(tree: Tree) -> dict[tuple[str, ...], Any]:
    """Each file, by the parts of its path."""
    found: dict[tuple[str, ...], Any] = {}
    for name, child in tree.items():
        found |= (
            {(name, *at): file for at, file in flat(child).items()} if isinstance(child, dict) else {(name,): child}
        )
    return found


def only_pictures(tree: Tree) -> tuple[Tree, list[Any]]:
    """The same folders without their other files, and those files."""
    kept, others = {}, []
    for name, child in tree.items():
        if isinstance(child, dict):
            kept[name], inner = only_pictures(child)
            others += inner
        elif is_picture(child):
            kept[name] = child
        else:
            others.append(child)
    return kept, others


def say_skipped(files: list[Any], why: str = "no picture") -> None:
    if files:
        log.warning("skipped: %s with %s (%s)", counted(len(files), "file"), why, some_of([f.name for f in files], 5))


def is_picture(file: Any) -> bool:
    if (suffix := PurePath(file.name).suffix.casefold()) in PICTURES or suffix in NOT_PICTURES:
        return suffix in PICTURES
    try:
        with file.open("rb") as content, Image.open(content):
            return True
    except Image.UnidentifiedImageError:
        return False
    except (*DAMAGE, RuntimeError, Image.DecompressionBombError):
        return True  # reading it will name the cause


def _folder_tree(folder: Path) -> Tree:
    children = [child for child in sorted(folder.iterdir()) if _wanted(child.name)]
    return {child.name: _folder_tree(child) if child.is_dir() else child for child in children}


def _zip_tree(path: Path) -> Tree:
    try:
        # Several archivers write UTF-8 names without saying so.
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except (zipfile.BadZipFile, UnicodeDecodeError) as error:
        raise InputError(f"{path} is neither a folder nor a zip file with UTF-8 names ({error}).") from error
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > LARGEST_ZIP or max(sizes, default=0) > LARGEST_FILE:
        limits = f"{LARGEST_ZIP >> 30} GiB in all and {LARGEST_FILE >> 30} GiB a file"
        raise InputError(f"{path} unpacks to more than the limits of {limits}.")
    root: Tree = {}
    for member in sorted(archive.namelist()):
        *parents, name = member.replace("\\", "/").split("/")  # a folder's own entry ends in an empty name
        if all(map(_wanted, parents)):
            tree = functools.reduce(lambda tree, parent: tree.setdefault(parent, {}), parents, root)
            if name and _wanted(name):
                tree[name] = Member(archive, member)
    return root


def _wanted(name: str) -> bool:
    return not (name.startswith(".") or name.casefold() in LEFTOVERS)
