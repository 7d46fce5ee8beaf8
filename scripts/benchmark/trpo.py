"""Time a whole step of MAML with TRPO on 2D navigation, beside the fastest of four PyTorch variants.

Both sides start from the same weights, goals and action noise, so their updates are compared too.
"""

import json
import math
import multiprocessing
import platform
from importlib.metadata import version

import click
import numpy as np
from run import RESULTS, alone, fastest, product_rate

SETTINGS = {"rate": 3e-4, "bound": 0.01, "damping": 1e-2, "solver_steps": 10}
TASKS, TRAJECTORIES, HORIZON = 20, 20, 100
WARM_STEPS = 2  # after which the head is no longer zero


def in_order(params):
    layers = params["weights"]["model"]
    arrays = [layers[layer][name] for layer in ("dense0", "dense1", "head") for name in ("kernel", "bias")]
    return [np.array(array) for array in (*arrays, params["weights"]["log_deviation"])]


def ours(width):
    import jax
    import optax

    import metajax as mj

    mj.use_all_cores()
    tasks, policy = mj.data.navigation(), mj.models.MLP(2, (width, width), head_init=jax.nn.initializers.zeros)
    learner = mj.maml_rl(tasks, policy, optax.sgd(SETTINGS["rate"]), trajectories=TRAJECTORIES)
    optimizer = mj.trpo(SETTINGS["bound"], damping=SETTINGS["damping"], solver_steps=SETTINGS["solver_steps"])
    trainer = mj.trainer(learner, tasks, optimizer, TASKS)
    step = jax.jit(trainer.step, out_shardings=trainer.layout.everywhere)
    progress = trainer.layout.replicate(jax.jit(trainer.init)(jax.random.key(0)))
    for _ in range(WARM_STEPS):
        progress = step(progress)[0]
    new, info = jax.block_until_ready(step(progress))
    seconds = fastest(lambda: jax.block_until_ready(step(progress)))

    samples = jax.jit(lambda progress: trainer.objective(progress)[1](progress.learned)[1].samples)(progress)
    rollouts = jax.device_get([experience.rollouts for experience in (*samples.inner, samples.outer)])
    noise = [(each.choices - each.policy.mean) / np.exp(each.policy.log_deviation) for each in rollouts]
    before, after = in_order(progress.params), in_order(new.params)
    update = np.concatenate([(b - a).ravel() for a, b in zip(before, after, strict=True)])
    tried = 1 + round(math.log(new.opt_state.share, 0.8))
    return seconds, update, tried, {"weights": before, "goals": np.array(info.episodes), "noise": noise}


def pytorch(variant, problem):
    import torch_trpo

    step = torch_trpo.prepare(variant, problem, **SETTINGS)
    update, tried = step()
    return fastest(step, calls=2), update, tried


def floor_flops(width, tried):
    """Of the hidden-to-hidden products alone, if all activations are kept.

    Rollouts and the meta-gradient take 12 such products, a product with the curvature 16, and a length tried 4.
    """
    return (12 + 16 * SETTINGS["solver_steps"] + 4 * tried) * 2 * width**2 * TASKS * TRAJECTORIES * HORIZON


@click.command(help=__doc__)
@click.option("--width", "widths", type=click.IntRange(min=1), multiple=True, default=[100], help="Of both layers.")
@click.option("--save", is_flag=True, help="Record the run in experiments/results.")
def main(widths, save):
    from table import trpo_table
    from torch_trpo import VARIANTS

    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch"))
    results = {"machine": f"{multiprocessing.cpu_count()} {platform.machine()} cores, with {packages}", "widths": {}}
    for width in widths:
        seconds, update, tried, problem = alone(ours, width)
        peers = {}
        for variant in VARIANTS:
            their_seconds, theirs, their_tries = alone(pytorch, variant, problem)
            difference = float(np.linalg.norm(theirs - update) / np.linalg.norm(update))
            name = variant[0] + ", a thread a core" * variant[1]
            peers[name] = {"ms": 1e3 * their_seconds, "tried": their_tries, "difference": difference}
        own = {"ms": 1e3 * seconds, "tried": tried}
        results["widths"][width] = {"metajax": own, "pytorch": peers, "flops": floor_flops(width, tried)}
    results["product_flops"] = alone(product_rate)
    if save:
        RESULTS.with_name("trpo.json").write_text(json.dumps(results, indent=2) + "\n")
    click.echo(trpo_table(results))


if __name__ == "__main__":
    main()
