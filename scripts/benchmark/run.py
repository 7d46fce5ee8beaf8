"""Time metajax beside the fastest PyTorch variant, back to back. It needs the `benchmark` extra.

Each measurement is the fastest of several calls after a warm-up. On a CPU each side has a process of its own.
"""

import ctypes
import importlib
import json
import multiprocessing
import os
import platform
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import click
from table import speed_table
from workloads import CONVOLUTIONAL, NAMES, SECOND_ORDER, floor_flops, peer_of, peer_variants, variants_for_each_core

FEWEST_CALLS = 3
RESULTS = Path(__file__).parents[2] / "experiments" / "results" / "speed.json"


def fastest(call, seconds=1.0, calls=FEWEST_CALLS):
    times = []
    while len(times) < calls or sum(times) < seconds:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def working_megabytes(call):
    """How far a call raises the resident size, from a heap that has handed back all that is free. Linux only."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def warmed(side, name, *variant):
    began = time.perf_counter()
    call, steps = importlib.import_module(side).prepare(name, *variant)
    call()
    return call, steps, time.perf_counter() - began


def time_on_cpu(side, name, variants, together=None):
    """With the barrier `together`, this is one of a process on each core."""
    importlib.import_module(side)
    timings = {}
    for variant in variants:
        call, steps, first = warmed(side, name, variant, *([together.parties] if together else []))
        # Processes that wait for each other must all make the same number of calls.
        seconds = fastest(partial(between, together.wait, call), 0, 5) if together else fastest(call)
        timings[variant] = {"ms": 1e3 * seconds / steps, "first_seconds": first}
        if platform.system() == "Linux":
            timings[variant]["megabytes"] = working_megabytes(call)
    return timings


def between(wait, call):
    """A call lasts until every process has done its share."""
    wait()
    call()
    wait()


def time_peers(name):
    timings, cores = alone(time_on_cpu, "peers", name, peer_variants(name)), multiprocessing.cpu_count()
    if variants := variants_for_each_core(name, cores):
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(cores, context) as pool:
            barrier = manager.Barrier(cores)
            first, *_ = pool.map(partial(time_on_cpu, "peers", name, variants), [barrier] * cores)
        for variant, timing in first.items():
            memory = {"megabytes": cores * timing["megabytes"]} if "megabytes" in timing else {}
            timings[f"{variant}, a process a core"] = timing | memory
    return timings


def warmed_on_gpu(job):
    try:
        call, steps, first = warmed(*job)
    except Exception as error:  # a variant that cannot be captured does not compete
        click.echo(f"{job} failed: {str(error)[:200]}", err=True)
        return lambda: None
    return lambda: {"ms": 1e3 * fastest(call, 0.1) / steps, "first_seconds": first}


def product_rate():
    """FLOP/s of large float32 matrix products on every device."""
    import ours

    size = 2_048 if ours.jax.default_backend() == "cpu" else 8_192
    matrices = [
        ours.jax.device_put(ours.jax.random.normal(ours.jax.random.key(0), (size, size)), d) for d in ours.jax.devices()
    ]
    square = ours.jax.jit(lambda a: a @ a)
    return len(matrices) * 2 * size**3 / fastest(lambda: ours.jax.block_until_ready([square(a) for a in matrices]), 1.0)


def time_overhead(steps=100):
    """A step of `mj.train`, with sampling, Adam and logs, against the bare meta-gradient of fixed episodes."""
    import ours

    import metajax as mj

    w = CONVOLUTIONAL["omniglot-5w1s"]
    tasks = mj.data.episodes(mj.data.load("glyphs", rotations=True).train, w.ways, w.shots, w.queries)
    bare, _ = ours.meta_gradient(*ours.convolutional(w))
    bare()
    began = time.perf_counter()
    for _ in range(steps):
        bare()
    bare_ms = 1e3 * (time.perf_counter() - began) / steps
    with tempfile.TemporaryDirectory() as folder:
        run = mj.train(ours.learner_for(w), tasks, ours.optax.adam(1e-3), 50 + steps, w.tasks, folder=folder)
    first, *_, last = run.history  # the first line's time includes compiling
    return {"bare_ms": bare_ms, "train_ms": 1e3 * (last["seconds"] - first["seconds"]) / steps}


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def take_turns(prepare, jobs, all_warm, turn):
    try:
        timers = {job: prepare(job) for job in jobs}
    finally:
        all_warm.wait()
    with turn:
        return {job: timer() for job, timer in timers.items()}


def together(prepare, shares):
    """Compiling takes far longer than timing, so the shares of the jobs are prepared at once, and timed in turn."""
    context, shares = multiprocessing.get_context("spawn"), [share for share in shares if share]
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        all_warm, turn = manager.Barrier(len(shares)), manager.Lock()
        futures = [pool.submit(take_turns, prepare, share, all_warm, turn) for share in shares]
        return {job: timing for future in futures for job, timing in future.result().items() if timing}


def time_on_gpu(jobs):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    ours, peers = ([job for job in jobs if job[0] == side] for side in ("ours", "peers"))
    return together(warmed_on_gpu, [*(ours[i::6] for i in range(6)), *(peers[i::3] for i in range(3))])


def device_kind():
    import jax

    return jax.devices()[0].device_kind


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*NAMES, "overhead"]))
@click.option("--gpu", is_flag=True, help="Time on the GPU, against PyTorch in CUDA graphs.")
@click.option("--save", is_flag=True, help="Record the run in experiments/results.")
@click.option("--out", type=Path, help="Write it to this file instead.")
def main(names, gpu, save, out):
    chosen = [name for name in names or NAMES if name != "overhead"]
    peers, timings = {name: peer_of(name) for name in chosen}, {}
    if gpu:
        jobs = [("peers", peer, variant) for peer in set(peers.values()) for variant in peer_variants(peer, gpu)]
        for (side, name, variant), timing in time_on_gpu(jobs + [("ours", name, None) for name in chosen]).items():
            timings.setdefault((side, name), {})[variant] = timing
    for name, peer in () if gpu else peers.items():
        click.echo(name, err=True)
        timings["peers", peer] = timings.get(("peers", peer)) or time_peers(peer)
        timings["ours", name] = alone(time_on_cpu, "ours", name, [None])
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", *("higher", "torchopt") * (not gpu)))
    hardware = f"one {alone(device_kind)}" if gpu else f"{multiprocessing.cpu_count()} {platform.machine()} cores"
    results = {"machine": f"{hardware}, with {packages}", "second_order": list(SECOND_ORDER), "workloads": {}}
    results["product_flops"] = alone(product_rate)
    for name, peer in peers.items():
        results["workloads"][name] = {
            "pytorch": timings["peers", peer],
            "metajax": timings["ours", name][None],
            "flops": floor_flops(name),
        }
    if not gpu and (not names or "overhead" in names):
        results["overhead"] = alone(time_overhead)
    if save or out:
        (out or (RESULTS.with_stem("speed-gpu") if gpu else RESULTS)).write_text(json.dumps(results, indent=2) + "\n")
    click.echo(speed_table(results))


if __name__ == "__main__":
    main()
