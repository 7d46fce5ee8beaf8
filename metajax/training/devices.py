"""The only place that knows about `vmap`, micro-batches and devices."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.core.errors import InputError, require_at_least
from metajax.core.types import Tree

AXIS = "tasks"
SMALL_TASK = 20_000  # numbers in the weights and one episode, below which a CPU is better off with vmap
MOST_AT_ONCE = 2**25  # such numbers in a micro-batch, which keeps its activations to a few gigabytes
SHARED_BYTES = 2**22  # above this, an array is not worth copying for each CPU core

Devices = int | Sequence[Any] | None


def use_all_cores() -> None:
    """Make each CPU core a JAX device, which is faster than one device with many threads.

    Call it before any JAX operation. A count that was already chosen is left alone.
    """
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen:
        return
    from joblib import cpu_count

    cores = cpu_count()  # within a container's quota
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError as error:
        raise InputError("Call use_all_cores() before the first JAX operation of the program.") from error
    os.environ.setdefault("PJRT_NPROC", str(cores))  # the threads that the devices share, so few tasks use all cores
    # XLA aborts if one device waits 40 seconds for another, as in a long step or on a sleeping laptop.
    patience = [
        f"--xla_cpu_collective_call_{kind}={10**8}"
        for kind in ("terminate_timeout_seconds", "warn_stuck_timeout_seconds")
    ]
    os.environ["XLA_FLAGS"] = " ".join([*patience, os.environ.get("XLA_FLAGS", "")])


class Layout(NamedTuple):
    """How `tasks` tasks are spread: each device runs `rounds` micro-batches, one after another."""

    tasks: int
    devices: tuple[Any, ...]
    rounds: int
    micro_batch: int

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(self.devices, (AXIS,))

    @property
    def everywhere(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P())

    def replicate(self, tree: Tree) -> Tree:
        """Put a copy on each device now, rather than at every call."""

        def place(leaf: Any) -> Array:
            if not self.everywhere.is_fully_addressable and getattr(leaf, "sharding", None) != self.everywhere:
                copies = [jax.device_put(leaf, device) for device in self.mesh.local_devices]
                return jax.make_array_from_single_device_arrays(copies[0].shape, self.everywhere, copies)
            large = self.devices[0].platform == "cpu" and getattr(leaf, "nbytes", 0) > SHARED_BYTES
            # Given a NumPy view, CPU devices all use its memory.
            return jax.device_put(np.asarray(leaf) if large else leaf, self.everywhere)

        return jax.tree.map(place, tree)

    def all_at_once(self) -> "Layout":
        return self._replace(rounds=1, micro_batch=self.rounds * self.micro_batch)


def listed(devices: Devices) -> list[Any]:
    if isinstance(devices, int) and not 0 < devices <= jax.device_count():
        raise InputError(f"{devices} devices were asked for, but JAX has {jax.device_count()}.")
    return jax.devices()[:devices] if devices is None or isinstance(devices, int) else list(devices)


def plan(tasks: int, one_task: Tree, devices: Devices = None, micro_batch: int | None = None) -> Layout:
    """The fastest layout for the backend. `one_task` holds the arrays that a single task works on."""
    require_at_least(1, tasks=tasks, micro_batch=micro_batch)
    available = listed(devices)
    if (devices is None or isinstance(devices, int)) and jax.process_count() == 1:
        available = available[:tasks]  # a device with no task would only be waited for
    each = math.ceil(tasks / len(available))
    if micro_batch is None:
        # A CPU core is fastest when its one task stays in cache.
        numbers = sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(one_task))
        alone = numbers > SMALL_TASK and available[0].platform == "cpu"
        micro_batch = 1 if alone else max(1, MOST_AT_ONCE // max(1, numbers))
    rounds = math.ceil(each / micro_batch)
    return Layout(tasks, tuple(available), rounds, math.ceil(each / rounds))


def vmap_tasks(function: Callable[..., Tree], *tasks: Tree) -> Tree:
    """`jax.vmap(function)(*tasks)`, without the cost of a batch axis when there is one task."""
    if len(jax.tree.leaves(tasks)[0]) > 1:
        return jax.vmap(function)(*tasks)
    return jax.tree.map(lambda a: jnp.asarray(a)[None], function(*jax.tree.map(lambda a: a[0], tasks)))


def reduce_tasks(
    function: Callable[[Tree, Tree, Array], tuple[Tree, Tree]], shared: Tree, tasks: Tree, layout: Layout
) -> tuple[Tree, Tree]:
    """Run `function(shared, micro-batch, indices) -> (summed, kept)` over all tasks.

    Returns the total of `summed`, and `kept` for each task. Slots that fill up the layout repeat the last
    task and have indices from `layout.tasks` on; `function` must leave them out of `summed`.
    """
    traced = jax.jit(function, inline=True)  # traced once, for both its shapes and its values
    slots = len(layout.devices) * layout.rounds * layout.micro_batch
    indices = jnp.arange(slots)
    if slots > layout.tasks:
        tasks = jax.tree.map(lambda a: jnp.asarray(a)[jnp.minimum(indices, layout.tasks - 1)], tasks)

    def zeros(*arguments: Tree) -> tuple[Tree, Tree]:
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), traced.eval_shape(*arguments))

    def unless_spare(shared: Tree, tasks: Tree, indices: Array) -> tuple[Tree, Tree]:
        if slots - layout.tasks < layout.micro_batch:
            return traced(shared, tasks, indices)
        return lax.cond(indices[0] < layout.tasks, traced, zeros, shared, tasks, indices)

    def on_one_device(shared: Tree, mine: Tree) -> tuple[Tree, Tree]:
        if layout.rounds == 1:
            return unless_spare(shared, *mine)

        def add(total: Tree, micro_batch: Tree) -> tuple[Tree, Tree]:
            summed, kept = unless_spare(shared, *micro_batch)
            return jax.tree.map(jnp.add, total, summed), kept

        mine = jax.tree.map(lambda a: a.reshape(layout.rounds, layout.micro_batch, *a.shape[1:]), mine)
        total, kept = lax.scan(add, zeros(shared, *jax.tree.map(lambda a: a[0], mine))[0], mine)
        return total, jax.tree.map(lambda a: a.reshape(layout.rounds * layout.micro_batch, *a.shape[2:]), kept)

    def on_each_device(shared: Tree, mine: Tree) -> tuple[Tree, Tree]:
        total, kept = on_one_device(shared, mine)
        return lax.psum(total, AXIS), kept

    run = on_one_device
    if len(layout.devices) > 1:
        # With check_vma, JAX would sum the inner gradients of different tasks over the devices.
        specs = (jax.P(), jax.P(AXIS))
        run = jax.shard_map(on_each_device, mesh=layout.mesh, in_specs=specs, out_specs=specs, check_vma=False)
    total, kept = run(shared, (tasks, indices))
    return total, jax.tree.map(lambda a: a[: layout.tasks], kept)


def map_tasks(function: Callable[[Tree, Tree], Tree], shared: Tree, tasks: Tree, layout: Layout) -> Tree:
    """`function(shared, task)` for each task."""

    def each(shared: Tree, micro_batch: Tree, _: Array) -> tuple[None, Tree]:
        return None, vmap_tasks(lambda task: function(shared, task), micro_batch)

    return reduce_tasks(each, shared, tasks, layout)[1]
