"""Time metajax beside the fastest PyTorch variant, back to back. It needs the `benchmark` extra.

Each measurement is the fastest of several calls after a warm-up, in a process of its own. Memory is how far
the calls raise that process's peak resident size, so metajax's includes its compiler's.
"""

import functools
import importlib
import json
import multiprocessing
import platform
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import click
from table import speed_table
from workloads import CONVOLUTIONAL, NAMES, SECOND_ORDER, peer_variants

SECONDS, FEWEST_CALLS = 2.0, 3
RESULTS = Path(__file__).parents[2] / "experiments" / "results" / "speed.json"


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def fastest(call):
    """The seconds of the first call, and of the fastest one after it."""
    times = []
    while len(times) <= FEWEST_CALLS or sum(times[1:]) < SECONDS:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return times[0], min(times[1:])


def time_side(side, name, variant):
    call, steps = importlib.import_module(side).prepare(name, variant)
    before = peak_megabytes()
    first, best = fastest(call)
    return {"ms": 1e3 * best / steps, "compile_seconds": first - best, "megabytes": peak_megabytes() - before}


def time_overhead(steps=100):
    """A step of `mj.train`, with sampling, Adam and logs, against the bare meta-gradient of fixed episodes."""
    import ours

    import metajax as mj

    w = CONVOLUTIONAL["omniglot-5w1s"]
    tasks = mj.data.episodes(mj.data.load("glyphs", rotations=True).train, w.ways, w.shots, w.queries)
    bare, _ = ours.convolutional(w)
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


@functools.cache
def time_peers(name):
    return {variant: alone(time_side, "peers", name, variant) for variant in peer_variants(name)}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*NAMES, "overhead"]))
@click.option("--save", is_flag=True, help="Record a full run in experiments/results/speed.json.")
def main(names, save):
    if save and names:
        raise click.UsageError("Only a run of every workload can be saved.")
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "higher", "torchopt"))
    machine = f"{multiprocessing.cpu_count()} {platform.machine()} cores, with {packages}"
    results = {"machine": machine, "second_order": list(SECOND_ORDER), "workloads": {}}
    for name in names or [*NAMES, "overhead"]:
        click.echo(name, err=True)
        if name == "overhead":
            results["overhead"] = alone(time_overhead)
            continue
        results["workloads"][name] = {
            "pytorch": time_peers(name.removesuffix("-stock")),
            "metajax": alone(time_side, "ours", name, None),
        }
    click.echo(speed_table(results))
    if save:
        RESULTS.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
