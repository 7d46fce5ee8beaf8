"""Estimate each workload's time on an H100, on a machine with no GPU. It is a guide for tuning, not a measurement.

JAX's CUDA plugin compiles for a device that is only described. A kernel then costs a launch, its bytes at the
memory's rate, and, if it is a batched product with too few tiles to fill the device, its contraction step by step.
Arithmetic is ignored. docs/speed.md says what to install.
"""

import json
import math
import os
import re
from importlib.util import find_spec
from typing import NamedTuple

import click
from workloads import CONVOLUTIONAL, NETWORKS, SECOND_ORDER

LAUNCH, BYTE, CONTRACTED = 2e-6, 1 / 2.2e12, 10.3e-9  # seconds, fitted to timings of version 0.1.0
PROCESSORS, TILE, LONG_CONTRACTION = 132, 64, 2_048
H100 = {
    "core_count": PROCESSORS,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1_024,
    "threads_per_core_limit": 2_048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
}
FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
PARTIAL_READS = ("slice", "dynamic-slice", "gather")


class Instruction(NamedTuple):
    opcode: str
    shape: list[int]  # of its first result
    size: int  # of its results, in bytes
    operands: list[str]
    rest: str


class Kernel(NamedTuple):
    description: str
    launches: int
    size: int  # bytes that one launch reads and writes
    serial: int = 0  # steps along a contraction that nothing runs beside

    @property
    def seconds(self):
        return self.launches * (LAUNCH + BYTE * self.size + CONTRACTED * self.serial)


def computations(hlo):
    """Instructions by name, for each computation by name. The outermost is called ENTRY."""
    found = {}
    for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) \(.*\n((?:  .*\n)*)\}", hlo, re.MULTILINE):
        lines = re.findall(r"%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(,.*)?$", body, re.MULTILINE)
        found[entry.strip() or name] = {name: instruction(*parts) for name, *parts in lines}
    return found


def instruction(result, opcode, operands, rest):
    arrays = [(int(bits or 8), json.loads(shape)) for bits, shape in re.findall(r"[a-z](\d*)(\[[\d,]*\])", result)]
    results = arrays[:1] if opcode == "custom-call" else arrays  # a library call also returns its scratch space
    size = sum(bits * math.prod(shape) // 8 for bits, shape in results)
    return Instruction(opcode, arrays[0][1] if arrays else [], size, re.findall(r"%([^\s,]+)", operands), rest)


def kernels(program, name="ENTRY", launches=1):
    for label, each in (instructions := program[name]).items():
        callee = re.search(r"(?:body|calls|to_apply)=%([^\s,]+)", each.rest)
        description = f"{label} {each.shape}"
        if each.opcode == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', each.rest)[1]
            yield from kernels(program, callee[1], launches * int(trips))
        elif each.opcode == "call":
            yield from kernels(program, callee[1], launches)
        elif each.opcode == "fusion":
            yield Kernel(description, launches, max(0, each.size + fused_traffic(program[callee[1]])))
        elif each.opcode not in FREE:
            operands = [instructions[operand] for operand in each.operands]
            yield Kernel(description, launches, each.size + sum(o.size for o in operands), serial(each, operands))


def fused_traffic(inside):
    """What a fusion reads, less what an update in place neither reads nor writes."""
    total = 0
    for name, each in inside.items():
        if each.opcode == "parameter":
            readers = [reader for reader in inside.values() if name in reader.operands]
            in_part = readers and all(r.opcode in PARTIAL_READS and r.operands[0] == name for r in readers)
            total += min(each.size, sum(reader.size for reader in readers)) if in_part else each.size
        elif each.opcode == "dynamic-update-slice":
            total += inside[each.operands[1]].size - 2 * each.size
    return total


def serial(product, operands):
    if "gemm_backend_config" not in product.rest:
        return 0
    axes = json.loads(product.rest.partition("backend_config=")[2])["gemm_backend_config"]["dot_dimension_numbers"]
    left = operands[0].shape
    batch = math.prod(left[int(axis)] for axis in axes["lhs_batch_dimensions"])
    contraction = math.prod(left[int(axis)] for axis in axes["lhs_contracting_dimensions"])
    rows = math.prod(left) // (batch * contraction)
    tiles = batch * math.ceil(rows / TILE) * math.ceil(math.prod(product.shape) / (batch * rows * TILE))
    return contraction if batch > 1 and tiles < PROCESSORS and contraction >= LONG_CONTRACTION else 0


def compiled_for_h100(name):
    if not find_spec("jax_cuda12_plugin"):
        raise click.ClickException("This needs JAX's CUDA plugin. docs/speed.md says how to install it.")
    (compiler, *_) = find_spec("nvidia.cuda_nvcc").submodule_search_locations
    flags = f"--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false --xla_gpu_cuda_data_dir={compiler}"
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS=flags, JAX_NUM_CPU_DEVICES="1")
    import jax
    import ours
    from jax.experimental import topologies

    learner, episodes = ours.problem(name)
    jax.default_backend = lambda: "gpu"  # which is how metajax chooses its lowerings
    facts = " ".join(f"{fact}: {value}" for fact, value in H100.items())
    target = 'platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 minor: 10 } '
    target += f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {facts} }}"
    devices = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    key, place = jax.eval_shape(jax.random.key, 0), jax.sharding.SingleDeviceSharding(devices[0])
    params = jax.eval_shape(lambda key, e: learner.init(key, jax.tree.map(lambda a: a[0], e)), key, episodes)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), (params, episodes, key))
    return jax.jit(ours.mj.meta_grad(learner, devices=devices)).lower(*shapes).compile().as_text()


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*CONVOLUTIONAL, *NETWORKS]))
@click.option("--kernels", "listed", default=0, help="List this many of the dearest kernels.")
def main(names, listed):
    for name in names or SECOND_ORDER:
        found = sorted(kernels(computations(compiled_for_h100(name))), key=lambda kernel: -kernel.seconds)
        launches, size = sum(k.launches for k in found), sum(k.launches * k.size for k in found)
        total = sum(kernel.seconds for kernel in found)
        click.echo(f"{name}: {launches:,} launches, {size / 1e9:.1f} GB, an estimated {1e3 * total:.2f} ms")
        for kernel in found[:listed]:
            click.echo(f"  {1e3 * kernel.seconds:.2f} ms, {kernel.launches} of {kernel.description}")


if __name__ == "__main__":
    main()
