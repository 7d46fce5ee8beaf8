"""Storage in tensorflow-datasets: builders for the benchmarks that need no TensorFlow, and any stock set."""

import importlib.util
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from metajax.core.errors import InputError
from metajax.data.benchmarks import official
from metajax.data.benchmarks.archives import cache_folder
from metajax.data.benchmarks.official import Record
from metajax.data.inputs import images


class _Benchmark(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Pixels go in a `Tensor` feature, because encoding an `Image` feature takes TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")
    shape: tuple[int, int, int]
    records: Callable[[], list[Record]]

    def _info(self) -> tfds.core.DatasetInfo:
        image = tfds.features.Tensor(shape=self.shape, dtype=np.uint8, encoding="zlib")
        features = tfds.features.FeaturesDict({"image": image, "name": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=("image", "name"))

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[Any]]:
        records = type(self).records()
        return {split: self._generate_examples(records, split) for split in sorted({r.split for r in records})}

    def _generate_examples(self, records: list[Record], split: str) -> Iterator[Any]:
        for key, record in enumerate(records):
            if record.split == split:
                yield key, {"image": record.image, "name": record.name}


class MetajaxOmniglot(_Benchmark):
    """Omniglot (Lake, Salakhutdinov and Tenenbaum 2015)."""

    shape, records = (105, 105, 1), official.omniglot


class MetajaxCifar100(_Benchmark):
    """CIFAR-100 (Krizhevsky 2009)."""

    shape, records = (32, 32, 3), official.cifar100


class MetajaxMnist(_Benchmark):
    """MNIST (LeCun, Cortes and Burges)."""

    shape, records = (28, 28, 1), official.mnist


class MetajaxMiniImagenet(_Benchmark):
    """miniImageNet (Vinyals et al. 2016; split by Ravi and Larochelle 2017)."""

    shape, records = (84, 84, 3), official.mini_imagenet


BENCHMARKS = {
    "omniglot": MetajaxOmniglot,
    "cifar100": MetajaxCifar100,
    "mnist": MetajaxMnist,
    "mini-imagenet": MetajaxMiniImagenet,
}


def benchmark_records(name: str) -> Iterator[Record]:
    builder = BENCHMARKS[name](data_dir=cache_folder() / "tfds", file_format="array_record")
    _prepare(builder)
    for split, source in builder.as_data_source().items():
        for example in source:
            yield Record(str(split), example["name"].decode(), example["image"])


def stock_records(name: str, per_class: int | None = None) -> Iterator[Record]:
    """Every labelled example of a TFDS set, from all of its splits, or the first `per_class` of each class."""
    builder = _stock_builder(name)
    features = builder.info.features
    inputs, label = (builder.info.supervised_keys or ("image", "label"))[:2]
    labelled = isinstance(label, str) and label in features and isinstance(features[label], tfds.features.ClassLabel)
    if not (
        labelled and inputs in features and isinstance(features[inputs], tfds.features.Tensor | tfds.features.Image)
    ):
        raise InputError(f"tfds:{name} has no image or tensor with a class label. Its features are {features}.")
    if not builder.is_prepared():
        if importlib.util.find_spec("tensorflow") is None:
            raise InputError(f"Preparing tfds:{name} takes TensorFlow: install metajax with its tensorflow extra.")
        _prepare(builder)

    # TFDS's own decoder, without TensorFlow, leaves 1-bit pictures as 0 and 1.
    is_image = isinstance(features[inputs], tfds.features.Image)
    decoders = {inputs: tfds.decode.SkipDecoding()} if is_image else None
    room = np.full(features[label].num_classes, per_class or np.inf)
    for split, source in builder.as_data_source(decoders=decoders).items():
        for index, example in enumerate(source):
            if not room.any():
                return
            if example[label] < 0 or not room[example[label]]:  # a test split may withhold its labels
                continue
            room[example[label]] -= 1
            x = example[inputs]
            if is_image:
                x = images.decode(io.BytesIO(x), f"tfds:{name} {split}[{index}]", features[inputs].shape[-1] == 1)
            yield Record(str(split), features[label].int2str(int(example[label])), np.asarray(x))


def _stock_builder(name: str) -> Any:
    folder = os.environ.get("TFDS_DATA_DIR") or cache_folder() / "tfds"
    try:
        if ":" in name:  # a community set, whose code would be fetched and run
            raise ValueError("names with a namespace are not supported")
        if prepared := sorted(Path(folder).glob(f"{name}/*/dataset_info.json")):
            builder = tfds.builder_from_directory(prepared[-1].parent)
            if builder.info.file_format != tfds.core.FileFormat.TFRECORD:
                return builder
            folder = cache_folder() / "tfds"  # that copy has no random access, so prepare another
        return tfds.builder(name, data_dir=folder, file_format="array_record")
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(f"tensorflow-datasets cannot build {name!r}: {str(error).splitlines()[0]}") from error


def _prepare(builder: Any) -> None:
    config = tfds.download.DownloadConfig(manual_dir=os.environ.get("METAJAX_ARCHIVES"), try_download_gcs=False)
    with redirect_stdout(sys.stderr):  # standard output is for results
        builder.download_and_prepare(download_config=config)
