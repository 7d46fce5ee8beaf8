"""Meta-train MAML on sine waves, print its score and plot how it adapts."""

from functools import partial

import click
import jax
import optax

import metajax as mj


@click.command()
@click.option("--steps", default=20_000, type=click.IntRange(min=1), show_default=True)
@click.option("--plot", default="sinusoid.png", type=click.Path(dir_okay=False), show_default=True)
def main(steps, plot):
    maml = partial(mj.maml, mj.models.MLP(), loss=mj.losses.mse, inner=mj.rules.stable_sgd(0.01), steps=1)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    run = mj.train(maml(), mj.data.sinusoids(shots=10), optimizer, steps, tasks_per_step=24)

    test = mj.data.sinusoids(shots=5, queries=100)
    print("5 points, 1 step:", mj.evaluate(maml(), run.params, test))
    learners = {f"inner steps: {count}": maml(test_steps=count) for count in (0, 1, 10)}
    mj.plots.adaptation(learners, run.params, test, jax.random.key(1)).savefig(plot)
    print(f"The adaptation is plotted in {plot}.")


if __name__ == "__main__":
    mj.use_all_cores()
    main()
