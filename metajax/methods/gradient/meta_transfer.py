"""Meta-Transfer Learning (Sun, Liu, Chua and Schiele 2019).

A pre-trained network Θ is frozen, and each layer becomes (W ⊙ Φ₁) ∗ x + b + Φ₂. The inner loop fits a linear
head θ alone, and the outer loop learns Φ and where θ starts. The paper's other two phases are `pretraining`
and `data.hard_tasks`.
"""

from typing import Any

import optax

from metajax.core import adapters
from metajax.core.learner import Learner
from metajax.core.rules import Rule
from metajax.methods.gradient.choices import GradientMethod
from metajax.methods.gradient.maml import maml
from metajax.methods.recipe import Task, by_kind
from metajax.methods.transfer import SUPERVISED
from metajax.models.wrappers import with_adapters, with_head

DEFAULT_INNER = optax.sgd(0.01)
SCALE_AND_SHIFT = adapters.scale_and_shift()


def meta_transfer(
    model: Any,
    ways: int,
    inner: Rule | optax.GradientTransformation = DEFAULT_INNER,
    steps: int = 20,
    *,
    learn: adapters.Adapter | adapters.Selection = SCALE_AND_SHIFT,
    **options: Any,
) -> Learner:
    """Meta-learn light changes to a pre-trained embedding. `options` go to `gradient_based`.

    Args:
        model: a backbone's, or `models.starting_from(module, weights)`. Its weights stay as they are.
        learn: the adapters. A plain selection, such as "all", meta-learns a copy of those weights instead.
    """
    network = with_head(with_adapters(model, adapters.as_adapter(learn)), ways)
    options = {"adapt": "head/*", **options}
    return maml(network, inner=inner, steps=steps, learn=["embedding/adapters", "head"], **options)


class MetaTransfer(GradientMethod, frozen=True):
    """Pre-train, then meta-learn a scale and a shift for each frozen kernel."""

    name = "meta-transfer"
    title = "Meta-Transfer Learning"
    pretraining = "simple-shot"
    defaults = by_kind(
        by_kind(SUPERVISED, {"adapt": "head/*", "inner": "stable-sgd", "inner_rate": 0.01, "inner_steps": 20}),
        {"norm": "support", "train_ways": 0, "queries": 15, "outer_rate": 1e-3, "steps": 3_000, "hard_tasks": True},
    )

    def learner(self, task: Task) -> Learner:
        return meta_transfer(task.network(None), task.ways, **self.choices())
