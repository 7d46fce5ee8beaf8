"""The episodes of an iterable, read in the background while the device works."""

import itertools
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax
import numpy as np

from metajax.core.sources import Stream, stacked
from metajax.core.types import Tree

BLOCK_BYTES, BLOCK_STEPS = 2**23, 64  # at most, in one compiled call


class Feed:
    """Gives steps `first` to `last`. It passes over the episodes of earlier steps, and reads none beyond."""

    def __init__(self, stream: Stream, tasks_per_step: int, first: int, last: int) -> None:
        step_bytes = tasks_per_step * sum(leaf.nbytes for leaf in jax.tree.leaves(stream.first))
        self.block_steps = max(1, min(BLOCK_STEPS, BLOCK_BYTES // max(1, step_bytes)))
        self._episodes = stream.read(skip=first * tasks_per_step, repeat=True)
        self._tasks, self._steps = tasks_per_step, last - first
        self._ready: queue.Queue[Tree] = queue.Queue(2 * self.block_steps)
        self._closed = threading.Event()
        self.error: Exception | None = None  # what the iterable raised

    def take(self, steps: int) -> tuple[Tree, int]:
        """A block of `block_steps` steps, and how many are real: `steps`, unless the iterable has ended."""
        taken = list(itertools.islice(itertools.takewhile(lambda step: step is not None, self._waiting()), steps))

        def block(*leaves: np.ndarray) -> np.ndarray:
            whole = np.zeros((self.block_steps, *leaves[0].shape), leaves[0].dtype)
            np.stack(leaves, out=whole[: len(leaves)])
            return whole

        return jax.tree.map(block, *taken) if taken else None, len(taken)

    @contextmanager
    def running(self) -> Iterator["Feed"]:
        threading.Thread(target=self._read, args=[jax.config.read("jax_enable_x64")], daemon=True).start()
        try:
            yield self
        finally:
            self._closed.set()

    def _waiting(self) -> Iterator[Tree]:
        while True:
            yield self._ready.get()

    def _read(self, x64: bool) -> None:
        try:
            for _ in range(self._steps):
                with jax.enable_x64(x64):  # a setting of each thread
                    episodes = list(itertools.islice(self._episodes, self._tasks))
                if len(episodes) < self._tasks or not self._put(stacked(episodes)):
                    break
        except Exception as error:
            self.error = error
        finally:
            self._put(None)

    def _put(self, step: Tree) -> bool:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._ready.put(step, timeout=0.1)
                return True
        return False
