"""Several hosts as one program. All run the same steps, and the first alone reads and writes the run folder."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from metajax.core import storage
from metajax.core.errors import InputError
from metajax.core.types import Tree

VARIABLE = "METAJAX_HOSTS"


def join_hosts() -> None:
    """Start `jax.distributed` if METAJAX_HOSTS is set. Call it before any JAX operation.

    "auto" asks Slurm, MPI or the TPU pod. Otherwise it is "ADDRESS:PORT,COUNT,INDEX", with the first host's address.
    """
    if not (setting := os.environ.get(VARIABLE)) or jax.distributed.is_initialized():
        return
    if setting == "auto":
        jax.distributed.initialize()
    elif (given := re.fullmatch(r"(.+:\d+),(\d+),(\d+)", setting)) and int(given[3]) < int(given[2]):
        address, count, index = given[1], int(given[2]), int(given[3])
        jax.distributed.initialize(
            address, count, index, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    else:
        raise InputError(f"{VARIABLE} must be auto or ADDRESS:PORT,COUNT,INDEX with INDEX from 0, not {setting!r}.")


def is_first() -> bool:
    return jax.process_index() == 0


def least(*values: int) -> list[int]:
    """The smallest of each value over the hosts, whose clocks and signals differ."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).min(0).tolist()


def wait_for_all() -> None:
    least(0)


def from_first(tree: Tree) -> Tree:
    """The first host's arrays, bit for bit, on every host."""
    if jax.process_count() == 1:
        return tree
    content = np.frombuffer(safetensors.numpy.save(storage.to_arrays(tree)), np.uint8)
    received = np.asarray(multihost_utils.broadcast_one_to_all(content), np.uint8)
    return storage.from_arrays(safetensors.numpy.load(received.tobytes()), tree, Path("the first host"))
