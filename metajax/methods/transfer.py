"""Baselines that do not meta-learn: ordinary supervised training, and then a new head for each task.

`ids` bounds the numbers in `episode.classes`; for a data set, it is `len(data.all)`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from metajax.core import adapters, batches, losses
from metajax.core.errors import InputError, require_at_least
from metajax.core.fields import Amount, Whole
from metajax.core.inner_loop import InnerLoop
from metajax.core.learner import Learner
from metajax.core.metrics import ACCURACY
from metajax.core.rules import stable_sgd
from metajax.core.types import Aux, Episode, Tree
from metajax.methods.gradient.maml import maml
from metajax.methods.metric.heads import Head, unit
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.metric.protonet import protonet, prototypes
from metajax.methods.norm import update_running
from metajax.methods.recipe import Method, Task, by_kind, table
from metajax.models.wrappers import flattened, with_head

DEFAULT_INNER = optax.sgd(0.01, momentum=0.9)
SUPERVISED = table(
    ("model", "width", "train_ways", "steps"),
    characters=("conv4", 64, 64, 2_000),
    photos=("conv4", 64, 32, 10_000),
    features=("mlp", 128, 32, 2_000),
)
SUPERVISED = by_kind(SUPERVISED, {"norm": "running", "queries": 1, "outer_rate": 3e-3, "tasks_per_step": 2})


def pretraining(
    tested: Learner,
    model: Any,
    ids: int,
    *,
    outputs: Callable[[Array, Array], Array] = jnp.inner,
    head_per_task: bool = False,
) -> Learner:
    """`tested`, with its embedding trained to name every example's class in the whole data set.

    Args:
        tested: adapts and predicts. It keeps the model's weights in `params["embedding"]`, with running statistics.
        outputs: the logits, from embeddings and a learned row for each class.
        head_per_task: choose among the episode's own classes only.
    """
    require_at_least(1, ids=ids)
    network = flattened(model)

    def init(key: Array, episode: Episode) -> Tree:
        params = tested.init(key, episode)
        width = jax.eval_shape(network.apply, params["embedding"], episode.support.x)[0].shape[1]
        return {**params, "classes": jax.random.normal(key, (ids, width)) / width**0.5}

    def frozen(params: Tree, episode: Episode) -> Tree:
        own = _without_classes(params)
        return {
            **(tested.frozen(own, episode) if tested.frozen else jax.tree.map(lambda _: False, own)),
            "classes": False,
        }

    def loss(params: Tree, episode: Episode, key: Array, state: Tree = None) -> tuple[Array, Aux]:
        support, query, classes = batches.checked_episode(episode)
        params = adapters.stop_gradient_at(frozen(params, episode), params)
        if classes is None:
            raise InputError("Pre-training needs episode.classes: the data set's id of the class behind each label.")
        batch = batches.concatenated(support, query)._replace(y=jnp.concatenate([support.y, query.y]))
        z, statistics = network.apply(params["embedding"], batch.x, mask=batch.mask, key=key)
        if head_per_task:
            logits = outputs(z, jnp.take(params["classes"], classes, 0))  # NaN for an id beyond the bound
            logits = losses.hide_absent(logits, losses.present_classes(batch, len(classes)))
        else:
            logits, batch = outputs(z, params["classes"]), batch._replace(y=classes[batch.y])
        state = {"statistics": update_running(state["statistics"] if state else statistics, statistics)}
        return losses.over_batch(losses.cross_entropy, logits, batch), Aux(ACCURACY(logits, batch), state)

    def adapt(params: Tree, *args: Any, **state: Tree) -> Tree:
        return tested.adapt(_without_classes(params), *args, **state)

    # A metric learner reads only its own parameters, and stays one that can embed each example once.
    own_adapt = tested.adapt if isinstance(tested, MetricLearner) else adapt
    return tested._replace(init=init, loss=loss, frozen=frozen, adapt=own_adapt)


def _without_classes(params: Tree) -> Tree:
    return {name: params[name] for name in params if name != "classes"}


def fine_tune(
    model: Any, ids: int, ways: int, inner: Any = DEFAULT_INNER, steps: int = 50, adapt: Any = "all", **options: Any
) -> Learner:
    """Pre-train, then train a new linear head and the weights in `adapt`. `options` go to `pretraining`."""
    tested = maml(with_head(model, ways), inner=inner, steps=steps, adapt=adapt, norm="running")
    return pretraining(tested, model, ids, **options)


def multi_task(model: Any, ids: int, ways: int, inner: Any = DEFAULT_INNER, steps: int = 50) -> Learner:
    """Train shared layers under a head for each task (Caruana 1997), then freeze them and fit a new head.

    A task's head consists of its classes' rows, so tasks that share a class share that row.
    """
    return fine_tune(model, ids, ways, inner, steps, "head/*", head_per_task=True)


def baseline_plus_plus(
    model: Any, ids: int, inner: Any = DEFAULT_INNER, steps: int = 50, scale: float = 10.0, **options: Any
) -> Learner:
    """Baseline++ (Chen et al. 2019): logits are scale·cos(f(x), wₖ), in pre-training and in each task's head.

    That head starts from the class means. `options` go to `metric_based`.
    """

    def cosines(z: Array, rows: Array) -> Array:
        return scale * jnp.inner(unit(z), unit(rows))

    def fit(_: Tree, z: Array, labels: Array) -> Array:
        def support_loss(rows: Array, *_: Any) -> Array:
            logits = losses.hide_absent(cosines(z, rows), (labels != 0).any(0))
            return losses.cross_entropy(logits, labels, (labels != 0).any(1))

        return InnerLoop(support_loss, inner, steps).run(prototypes(unit(z), labels), None, jax.random.key(0)).weights

    head = Head(fit, lambda _, rows, queries: cosines(queries, rows), transductive=False)
    return pretraining(metric_based(model, head, norm="running", **options), model, ids, outputs=cosines)


def simple_shot(model: Any, ids: int, scale: float = 4.0, **options: Any) -> Learner:
    """SimpleShot (Wang et al. 2019): the nearest class mean of unit(f(x) − μ), with μ the training mean.

    μ is kept like a batch norm's running mean. `scale` only sharpens the probabilities. `options` go to
    `metric_based`.
    """
    network = flattened(model)

    def apply(centre: bool, weights: Tree, x: Tree, statistics: Tree = None, mask: Any = None, key: Any = None) -> Tree:
        z, inside = network.apply(weights, x, statistics=statistics and statistics["model"], mask=mask, key=key)
        mean = statistics["mean"] if statistics else jax.vmap(batches.masked_mean, (1, None))(z, mask)
        return scale * unit(z - mean) if centre else z, {"model": inside, "mean": mean}

    centred, raw = (network._replace(apply=partial(apply, centre)) for centre in (True, False))
    return pretraining(protonet(centred, norm="running", **options), raw, ids)


class _Baseline(Method, frozen=True):
    defaults = SUPERVISED

    norm: Literal["running"] = "running"  # it keeps the statistics of its pre-training


class SimpleShot(_Baseline, frozen=True):
    """Pre-train, then take the nearest mean of centred features."""

    name = "simple-shot"
    title = "SimpleShot"
    fixed_ways = False

    def learner(self, task: Task) -> Learner:
        return simple_shot(task.network(None), task.classes)


class _NewHead(_Baseline, frozen=True):
    defaults = by_kind(SUPERVISED, {"validation_episodes": 100})

    inner_rate: Amount = 0.01
    test_steps: Whole = 20


class BaselinePlusPlus(_NewHead, frozen=True):
    """Pre-train, then fit a cosine classifier."""

    name = "baseline-plus-plus"
    title = "Baseline++"
    fixed_ways = False

    def learner(self, task: Task) -> Learner:
        inner = optax.sgd(self.inner_rate, momentum=0.9)
        return baseline_plus_plus(task.network(None), task.classes, inner, self.test_steps)


class FineTune(_NewHead, frozen=True):
    """Pre-train, then train every weight on the task."""

    name = "fine-tune"
    title = "Fine-tuning"

    def learner(self, task: Task) -> Learner:
        return fine_tune(task.network(None), task.classes, task.ways, stable_sgd(self.inner_rate), self.test_steps)


class MultiTask(_NewHead, frozen=True):
    """Train under a head for each task, then fit a new head."""

    name = "multi-task"
    title = "Multi-task"

    def learner(self, task: Task) -> Learner:
        return multi_task(task.network(None), task.classes, task.ways, stable_sgd(self.inner_rate), self.test_steps)
