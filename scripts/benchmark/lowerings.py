"""Time one workload with each choice that was made for a GPU undone in turn, to see whether it pays."""

from contextlib import nullcontext
from unittest.mock import patch

import click
import ours
from run import fastest
from workloads import CONVOLUTIONAL, NETWORKS

CANDIDATES = {
    "as shipped": nullcontext(),
    "contractions whole": patch("metajax.models.ops.conv.MOST_PARTS", 1),
    "the inner loop not unrolled": patch("metajax.core.inner_loop.MOST_UNROLLED_STEPS", 0),
    "the first norm not folded": patch("metajax.models.conv4.FEW_CHANNELS", 0),
}


@click.command(help=__doc__)
@click.argument("name", type=click.Choice([*CONVOLUTIONAL, *NETWORKS]))
def main(name):
    for candidate, change in CANDIDATES.items():
        ours.jax.clear_caches()
        with change:
            call, _ = ours.prepare(name, None)
            call()
        click.echo(f"{name}, {candidate}: {1e3 * fastest(call):.3g} ms")


if __name__ == "__main__":
    main()
