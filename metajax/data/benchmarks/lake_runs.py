"""The 20 one-shot runs of Lake, Salakhutdinov and Tenenbaum (2015)."""

import hashlib
import io
import zipfile
from pathlib import Path

import numpy as np

from metajax.core.batches import as_inputs
from metajax.core.types import Batch, Episode
from metajax.data.benchmarks import official
from metajax.data.benchmarks.archives import read_archive
from metajax.data.inputs import images
from metajax.data.samplers.listed import Listed

RUNS_SHA256 = "437c1eeab0af8484112e1b4cc0f3d541ec727f7c47b9b202da738af9dfd6c325"


def lake_runs(size: int = 28) -> Listed:
    """Lake et al. 2015: 20 episodes, each 20-way 1-shot within an evaluation alphabet. Ink is 1.

    Score only models that were trained on `omniglot-lake`. The other splits train on these alphabets.
    """

    def parse(path: Path) -> list[Episode]:
        if hashlib.sha256(path.read_bytes()).hexdigest() != RUNS_SHA256:
            raise ValueError("its checksum is not the official one")
        with zipfile.ZipFile(path) as archive:
            return [run(archive, f"run{number:02}") for number in range(1, 21)]

    def run(archive: zipfile.ZipFile, name: str) -> Episode:
        pairs = [line.split() for line in archive.read(f"{name}/class_labels.txt").decode().splitlines()]
        queries, answers = zip(*pairs, strict=True)
        support = sorted(answers)

        def batch(files: list[str], labels: list[int]) -> Batch:
            ink = [255 - images.decode(io.BytesIO(archive.read(file)), file, grey=True) for file in files]
            return Batch(as_inputs(np.stack([images.resize(image, size) for image in ink])), np.array(labels), ways=20)

        return Episode(batch(support, list(range(20))), batch(list(queries), list(map(support.index, answers))))

    runs = read_archive(f"{official.OMNIGLOT_URL}/one-shot-classification/all_runs.zip", parse)
    return Listed(runs)
