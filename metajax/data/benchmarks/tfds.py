"""Any labelled set of tensorflow-datasets."""

import importlib.util
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from metajax.core.cache_folder import cache_folder
from metajax.core.errors import InputError
from metajax.data.benchmarks.official import Record
from metajax.data.inputs import images

# ArrayRecord installs on Linux alone. Parquet is no way out: TFDS's writer of it drops most of the examples.
FILE_FORMAT = "array_record" if importlib.util.find_spec("array_record") else "tfrecord"


def stock_records(name: str, per_class: int | None = None) -> Iterator[Record]:
    """Every labelled example of a TFDS set, or the first `per_class` of each class.

    `name` may end in "@SPLIT", to read that split alone.
    """
    name, _, only = name.partition("@")
    builder = _stock_builder(name)
    features = builder.info.features
    inputs, label = (builder.info.supervised_keys or ("image", "label"))[:2]
    labelled = isinstance(label, str) and label in features and isinstance(features[label], tfds.features.ClassLabel)
    if not (
        labelled and inputs in features and isinstance(features[inputs], tfds.features.Tensor | tfds.features.Image)
    ):
        raise InputError(f"tfds:{name} has no image or tensor with a class label. Its features are {features}.")
    if _is_sequential(builder) and importlib.util.find_spec("tensorflow") is None:
        raise InputError(f"Preparing tfds:{name} takes TensorFlow: install metajax with its tensorflow extra.")
    if not builder.is_prepared():
        _prepare(builder)

    # TFDS's own decoder, without TensorFlow, leaves 1-bit pictures as 0 and 1.
    is_image = isinstance(features[inputs], tfds.features.Image)
    images_in = [key for key in features if isinstance(features[key], tfds.features.Image)]
    decoders = dict.fromkeys(images_in, tfds.decode.SkipDecoding()) or None
    room = np.full(features[label].num_classes, per_class or np.inf)
    if only and only not in builder.info.splits:
        raise InputError(f"tfds:{name} has no split {only!r}, only {', '.join(builder.info.splits)}.")
    for split in [only] if only else builder.info.splits:
        for index, example in enumerate(_examples(builder, split, decoders)):
            if not room.any():
                return
            if example[label] < 0 or not room[example[label]]:  # a test split may withhold its labels
                continue
            room[example[label]] -= 1
            x = example[inputs]
            if is_image:
                x = images.decode(io.BytesIO(x), f"tfds:{name} {split}[{index}]", features[inputs].shape[-1] == 1)
            # Where a builder has both, its labels are bare numbers from 0, which no published list agrees with.
            known_as = example.get(f"{label}_name") or features[label].int2str(int(example[label]))
            yield Record(str(split), known_as.decode() if isinstance(known_as, bytes) else known_as, np.asarray(x))


def _stock_builder(name: str) -> Any:
    folder = os.environ.get("TFDS_DATA_DIR") or cache_folder() / "tfds"
    try:
        if ":" in name:  # a community set, whose code would be fetched and run
            raise ValueError("names with a namespace are not supported")
        if prepared := sorted(Path(folder).glob(f"{name}/*/dataset_info.json")):
            return tfds.builder_from_directory(prepared[-1].parent)
        return tfds.builder(name, data_dir=folder, file_format=FILE_FORMAT)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(f"tensorflow-datasets cannot build {name!r}: {str(error).splitlines()[0]}") from error


def _is_sequential(builder: Any) -> bool:
    return builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD)


def _examples(builder: Any, split: str, decoders: Any) -> Iterable[dict[str, Any]]:
    """In their stored order. A copy that was prepared for random access needs no TensorFlow."""
    if _is_sequential(builder):
        in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        return tfds.as_numpy(builder.as_dataset(split, decoders=decoders, read_config=in_order))
    source, expected = builder.as_data_source(split, decoders=decoders), builder.info.splits[split].num_examples
    if len(source) != expected:
        raise InputError(f"{builder.data_dir} has {len(source)} of its {expected} {split} examples. Delete it.")
    return source


def _prepare(builder: Any) -> None:
    config = tfds.download.DownloadConfig(manual_dir=os.environ.get("METAJAX_ARCHIVES"), try_download_gcs=False)
    with redirect_stdout(sys.stderr):  # standard output is for results
        builder.download_and_prepare(download_config=config)
