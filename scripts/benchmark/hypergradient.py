"""Time a hypergradient step, with its outer update, beside the fastest PyTorch variant. It needs PyTorch.

Both sides get the same numbers, in processes of their own, and their gradients are compared.
"""

import importlib
import json
import multiprocessing
import platform
from importlib.metadata import version

import click
import numpy as np
from run import RESULTS, alone, fastest
from table import hypergradient_table

# A logistic regression with a weight decay for each feature: (rows, features, whether its gradient is implicit)
DECAYS = {
    "decay-unrolled": (1_000, 784, False),
    "decay-implicit": (1_000, 784, True),
    "small-decay-unrolled": (100, 40, False),
    "small-decay-implicit": (100, 40, True),
}
NAMES = ("distillation", "reweighting", *DECAYS)
INNER_STEPS, RATE, SOLVER_STEPS = 100, 0.1, 20  # of those regressions
LENET = {"conv0": (5, 5, 1, 6), "conv1": (5, 5, 6, 16), "dense0": (400, 120), "dense1": (120, 84), "head": (84, 10)}


def inputs(name):
    """What the outer step changes, and what is fixed, as NumPy arrays. Layouts are Flax's."""
    random = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (scale * random.normal(size=shape)).astype(np.float32)

    def batch(count, *shape):
        return normal(count, *shape), np.arange(count) % 10

    if name in DECAYS:
        rows, features, _ = DECAYS[name]
        return {"log_decays": normal(features) - 2}, {part: batch(rows, features) for part in ("train", "validation")}
    weights = {
        layer: {"kernel": normal(*shape, scale=np.prod(shape[:-1]) ** -0.5), "bias": normal(shape[-1], scale=0.01)}
        for layer, shape in LENET.items()
    }
    if name == "reweighting":
        return weights, {"train": batch(100, 28, 28, 1), "trusted": batch(10, 28, 28, 1)}
    learned = {"x": normal(10, 28, 28, 1), "log_rates": np.full(3, -3, np.float32)}
    return learned, {"start": weights, "real": batch(64, 28, 28, 1)}


def timed(side, name):
    """For each of the side's variants: the milliseconds of a step, and the first step's gradient as one vector."""
    module, found = importlib.import_module(f"hypergradient_{side}"), {}
    for variant in module.variants(name):
        step, as_vector = module.prepare(name, variant)
        gradient = as_vector(step())
        found[variant] = 1e3 * fastest(step), gradient
    return found


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--save", is_flag=True, help="Record the run in experiments/results.")
def main(names, save):
    workloads = {}
    for name in names or NAMES:
        ((ms, gradient),), peers = alone(timed, "ours", name).values(), alone(timed, "peers", name)
        workloads[name] = {
            "ms": ms,
            "pytorch_ms": {variant: peer_ms for variant, (peer_ms, _) in peers.items()},
            "difference": max(float(np.linalg.norm(g - gradient) / np.linalg.norm(g)) for _, g in peers.values()),
        }
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch"))
    machine = f"{multiprocessing.cpu_count()} {platform.machine()} cores, with {packages}"
    results = {"machine": machine, "workloads": workloads}
    if save:
        RESULTS.with_name("hypergradient.json").write_text(json.dumps(results, indent=2) + "\n")
    click.echo(hypergradient_table(results))


if __name__ == "__main__":
    main()
