"""In-context learning: a transformer reads the support set and answers, with no weight update.

Each example is one token, made of its embedding and its label; a query's label is left blank (as in Müller et
al. 2022). Every token attends to the support tokens alone, and there are no positions. So an answer depends
neither on the order of the support set nor on the other queries.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core import batches, losses
from metajax.core.errors import InputError, require_at_least
from metajax.core.fields import Count
from metajax.core.learner import Learner
from metajax.core.metrics import MSE
from metajax.core.types import Aux, Batch, Episode, Network, Tree
from metajax.methods.metric.embedding_method import EmbeddingMethod
from metajax.methods.metric.heads import Head
from metajax.methods.metric.metric_based import metric_based
from metajax.methods.recipe import Task, table
from metajax.models import transformer
from metajax.models.wrappers import flattened


def in_context(
    model: Any, *, ways: int | None = None, layers: int = 3, width: int = 64, heads: int = 4, **options: Any
) -> Learner:
    """A transformer over the embedding that `model` gives. Both are meta-learned.

    Args:
        ways: classify into at most this many classes; `options` then go to `metric_based`. Without it, the
            learner is a regression by squared error, whose batch norm uses the support set's statistics.
    """
    require_at_least(1, ways=ways, layers=layers, width=width, heads=heads)
    if width % heads:
        raise InputError(f"width must be a multiple of heads, but they are {width} and {heads}.")
    init = partial(transformer.init, layers=layers, width=width, heads=heads)
    if ways is not None:
        return metric_based(model, _classifier(init, ways), ways=ways, **options)
    if options:
        raise InputError(f"Only a classifier takes {', '.join(options)}. Pass ways= to make one.")
    return _regression(flattened(model), init)


def _classifier(init: Any, ways: int) -> Head:
    def fit(params: Tree, z: Array, labels: Array) -> Tree:
        if labels.shape[1] > ways:
            raise InputError(f"The episode has {labels.shape[1]} ways, but the learner was built for {ways}.")
        widened = jnp.pad(labels, [(0, 0), (0, ways - labels.shape[1])])
        return transformer.read(params, z, widened, (labels != 0).any(1)), labels

    def logits(params: Tree, summary: Tree, queries: Array) -> Array:
        context, labels = summary
        return transformer.answer(params, context, queries)[:, : labels.shape[1]]

    return Head(fit, logits, lambda key, features: init(key, features, ways), transductive=False)


def _regression(network: Network, init_transformer: Any) -> Learner:
    def embed(params: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        return network.apply(params["embedding"], x, **modes)

    def init(key: Array, episode: Episode) -> Tree:
        x, y, _ = batches.checked_episode(episode).support
        if jnp.issubdtype(y.dtype, jnp.integer):
            raise InputError("The labels are whole numbers. Pass ways= to classify, or make them floats to regress.")
        params = {"embedding": network.init(key, x)}
        features = jax.eval_shape(embed, params, x)[0].shape[1]
        return {**params, "head": init_transformer(jax.random.fold_in(key, 1), features, _rows(y).shape[1])}

    def read(params: Tree, support: Batch, dropout: Array | None) -> Tree:
        x, y, mask = support = batches.checked(support)
        z, statistics = embed(params, x, mask=mask, key=dropout)
        context = transformer.read(params["head"], z, _rows(y), batches.real_rows(support))
        return params, statistics, context, y[:0]

    def predict(adapted: Tree, x: Tree, dropout: Array | None = None) -> Array:
        params, statistics, context, no_targets = adapted
        z, _ = embed(params, x, statistics=statistics, key=dropout)
        return transformer.answer(params["head"], context, z).reshape(len(z), *no_targets.shape[1:])

    def loss(params: Tree, episode: Episode, key: Array) -> tuple[Array, Aux]:
        support, query, _ = batches.checked_episode(episode)
        support_key, query_key = jax.random.split(key)
        outputs = predict(read(params, support, support_key), query.x, query_key)
        error = losses.over_batch(losses.mse, outputs, query)
        return error, Aux({"mse": error})

    return Learner(init, lambda params, support, key: read(params, support, None), predict, loss, score=MSE)


def _rows(a: Array) -> Array:
    return a.reshape(len(a), -1)


class InContext(EmbeddingMethod, frozen=True):
    """A transformer reads the support set, and answers with no weight update."""

    name = "in-context"
    title = "In-context"
    defaults = table(
        ("model", "width", "norm", "train_ways", "queries", "layers", "heads", "outer_rate", "steps", "tasks_per_step"),
        regression=("mlp", 64, "support", 0, 10, 3, 4, 2e-3, 10_000, 16),
        characters=("conv4", 64, "running", 20, 2, 2, 1, 2e-3, 3_000, 1),
        photos=("conv4", 64, "running", 20, 5, 2, 1, 2e-3, 10_000, 2),
        features=("mlp", 128, "running", 20, 5, 2, 1, 2e-3, 3_000, 2),
    )

    layers: Count = 2
    token_width: Count = 64
    heads: Count = 1

    def learner(self, task: Task) -> Learner:
        make = partial(in_context, task.network(None), layers=self.layers, width=self.token_width, heads=self.heads)
        if not task.regression:
            return make(ways=max(task.ways, task.train_ways), norm=self.norm)
        if self.norm != "support":
            raise InputError(f"In-context regression has only norm=support, not {self.norm}.")
        return make()
