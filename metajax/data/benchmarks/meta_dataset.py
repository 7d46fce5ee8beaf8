"""The ten sources of Meta-Dataset, under the class splits that its authors publish."""

import functools
import itertools
import json
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from metajax.core.cache_folder import cache_folder
from metajax.core.errors import InputError
from metajax.core.storage import write_json
from metajax.data.benchmarks.archives import read_archive
from metajax.data.benchmarks.catalogue import load
from metajax.data.classes import Classes
from metajax.data.inputs import images
from metajax.data.samplers.variable import VariableEpisodes, variable_episodes

URL = (
    "https://raw.githubusercontent.com/google-research/meta-dataset/"
    "167609505780a3dc604f50206253d65839093be9/meta_dataset/dataset_conversion/dataset_specs"
)
# Where the images are without a folder.
SOURCES = {
    "ilsvrc_2012": "tfds:imagenet2012@train",
    "omniglot": "omniglot-lake",
    "aircraft": None,
    "cu_birds": "tfds:caltech_birds2011",
    "dtd": "tfds:dtd",
    "quickdraw": "tfds:quickdraw_bitmap",
    "fungi": None,
    "vgg_flower": "tfds:oxford_flowers102",
    "traffic_sign": None,
    "mscoco": None,
}
SPLITS = {"train": "TRAIN", "val": "VALID", "test": "TEST"}
MOST_LEAVES = 392  # under a WordNet node that an ImageNet episode may come from


def meta_dataset(
    source: str,
    split: str,
    folder: str | PathLike[str] | None = None,
    *,
    size: int = 84,
    per_class: int | None = None,
    **bounds: int,
) -> VariableEpisodes:
    """Colour episodes of one source's "train", "val" or "test" classes. `bounds` go to `variable_episodes`.

    Omniglot's episodes stay within an alphabet, and ImageNet's under a WordNet node.

    Args:
        folder: the images, with a folder for each class; in place of tensorflow-datasets.
        per_class: a cap on the examples of each class, without which the largest sources fit in no memory.
    """
    if source not in SOURCES or split not in SPLITS:
        raise InputError(f"Choose a source from {', '.join(SOURCES)}, and a split from {', '.join(SPLITS)}.")
    if (origin := folder or SOURCES[source]) is None:
        raise InputError(f"tensorflow-datasets lacks {source}, so pass a folder with a folder for each class.")
    if source == "omniglot":
        classes = getattr(load("omniglot-lake", size=size), split)
        return variable_episodes(_in_colour(classes), within=classes.families(), **bounds)  # type: ignore[arg-type]

    spec, everything = specification(source), load(origin, size=size, per_class=per_class).all
    local = _local_names(spec, split, everything, f"{source} in {origin}", by_number=folder is not None)
    classes = _in_colour(everything.subset(local.values()))
    if "split_subgraphs" not in spec:
        return variable_episodes(classes, **bounds)  # type: ignore[arg-type]
    spans = _leaves(spec["split_subgraphs"][SPLITS[split]]).values()
    within = [[local[leaf] for leaf in span] for span in spans if bounds.get("min_ways", 5) <= len(span) <= MOST_LEAVES]
    return variable_episodes(classes, within=within, whole_families=True, **bounds)


def specification(source: str) -> dict[str, Any]:
    """The authors' description of a source, downloaded once."""

    def parse(path: Path) -> dict[str, Any]:
        spec = json.loads(path.read_bytes())
        class_names(spec, "test")
        return spec

    name = f"{source}_dataset_spec.json"
    cached = cache_folder() / "meta-dataset" / name
    if not cached.exists():
        spec = read_archive(f"{URL}/{name}", parse)
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_json(cached, spec)
    return parse(cached)


def class_names(spec: dict[str, Any], split: str) -> list[str]:
    """Classes are numbered through the training, validation and test splits in turn."""
    if "split_subgraphs" in spec:
        return [node["wn_id"] for node in spec["split_subgraphs"][SPLITS[split]] if not node["children_ids"]]
    edges = [0, *itertools.accumulate(spec["classes_per_split"][part] for part in SPLITS.values())]
    at = list(SPLITS).index(split)
    return [spec["class_names"][str(number)] for number in range(edges[at], edges[at + 1])]


def _leaves(nodes: list[dict[str, Any]]) -> dict[str, list[str]]:
    children = {node["wn_id"]: node["children_ids"] for node in nodes}

    @functools.cache
    def under(node: str) -> frozenset[str]:
        return frozenset().union(*map(under, children[node])) or frozenset([node])

    return {node: sorted(under(node)) for node in children if children[node]}


def _local_names(spec: dict[str, Any], split: str, classes: Classes, where: str, by_number: bool) -> dict[str, str]:
    """A published "090.canna lily" may be stored as that, as "Canna_lily", or as "10234_Canna_lily" as Fungi is.

    Only in a folder may it be "00090": tensorflow-datasets numbers classes in its own way.
    """

    def plain(name: str) -> str:
        return str(int(name)) if name.isdecimal() else re.sub(r"[\W_]", "", name.casefold())

    stored: dict[str, list[str]] = {}
    for name in classes.names:
        for spelling in {plain(name), plain(re.sub(r"^\d+_(?=\D)", "", name))}:
            stored.setdefault(spelling, []).append(name)
    published, local = class_names(spec, split), dict[str, str]()
    for name in sorted(published):
        number, words = numbered.groups() if (numbered := re.fullmatch(r"(\d+)\.(.*)", name)) else ("", name)
        found = stored.get(plain(name)) or (by_number and stored.get(plain(number))) or stored.get(plain(words), [])
        # Two of Fungi's names stand for two classes each. Both are for training, so either pairing will do.
        if len(found) > 1 and sum(plain(other.partition(".")[2]) == plain(words) for other in published) != len(found):
            raise InputError(f"In {where}, {' and '.join(found)} could each be the class {name!r}.")
        if free := [each for each in found if each not in local.values()]:
            local[name] = free[0]
    if missing := [name for name in published if name not in local]:
        raise InputError(
            f"{where} lacks {len(missing)} of the split's {len(published)} classes, such as {missing[0]!r}."
        )
    return local


def _in_colour(classes: Classes) -> Classes:
    return replace(classes, x=images.with_channels(classes.x, 3)) if len(classes) else classes
