"""A learner from two independent choices: an embedding, and a classifier over it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import batches, losses
from metajax.core.errors import InputError, require_at_least
from metajax.core.inner_loop import InnerLoop
from metajax.core.types import Aux, Batch, Episode, Learner, Model, Network, Tree
from metajax.methods.norm import Norm, check_norm, update_running
from metajax.models.wrappers import flattened

# The inputs as their own embedding.
PIXELS = Model(init=lambda key, x: {}, apply=lambda weights, x: batches.as_inputs(x) * 1.0)


class Head(NamedTuple):
    """A classifier over embeddings. Its `labels` are `float[n, ways]`, and all zero in padding rows."""

    fit: Callable[[Tree, Array, Array], Tree]  # (params, support embeddings, labels) -> summary
    logits: Callable[[Tree, Tree, Array], Array]  # (params, summary, query embeddings) -> [m, ways]
    init: Callable[[Array, int], Tree] = lambda key, width: {}
    # (params, a whole episode's embeddings, labels) -> the training loss, in place of the cross-entropy
    loss: Callable[[Tree, Array, Array], Array] | None = None


class Fitted(NamedTuple):
    """A head that has learned one task."""

    params: Tree
    statistics: Tree
    summary: Tree  # for a transductive learner, the support set, which is embedded with the queries
    present: Array


def metric_based(
    model: Any,
    head: Head,
    *,
    ways: int | None = None,
    norm: Norm = "support",
    fine_tune: optax.GradientTransformation | None = None,
    fine_tune_steps: int = 10,
) -> Learner:
    """Classify queries by comparing their embeddings with the support set's.

    `params` are `{"embedding": ..., "head": ...}`, and fit any number of ways.

    Args:
        model: gives the embedding, which is flattened.
        ways: a bound on the classes, and the number of outputs. Without it that is as many as the labels
            need, or under `jit` one for each support example. Absent classes get probability 0.
        norm: "running" trains on each episode's statistics and tests on their running mean, so an example's
            embedding is the same in every episode, and `evaluate` computes it once.
        fine_tune: an optimizer with which `adapt` first trains the embedding on the support set.
    """
    check_norm(norm)
    require_at_least(1, ways=ways, fine_tune_steps=fine_tune_steps)
    method = _Method(flattened(model), head, ways, norm, fine_tune, fine_tune_steps)
    on_embeddings = replace(method, network=flattened(PIXELS), norm="support").learner()
    learner = method.learner()._replace(embed=method.embed_alone)
    return learner.with_shortcut(on_embeddings, lambda params: {**params, "embedding": {}})


def label_matrix(batch: Batch, ways: int | None) -> Array:
    """`float[n, ways]`, with rows of zeros for padding. See `metric_based` for the width without `ways`."""
    y = jnp.asarray(batch.y)
    if y.ndim != (1 if jnp.issubdtype(y.dtype, jnp.integer) else 2):
        raise InputError(f"Labels are int[n] classes or float[n, ways] soft labels, not {y.dtype}{list(y.shape)}.")
    if ways is None and y.ndim == 1:
        ways = len(y) if isinstance(y.max(), jax.core.Tracer) else int(y.max()) + 1
    return batches.zero_padding(losses.soft_labels(y, ways or 0), batch.mask)


def unit(z: Array) -> Array:
    """Rows of length 1. A row of zeros stays so, with a finite gradient."""
    return z * lax.rsqrt(jnp.square(z).sum(-1, keepdims=True) + 1e-8)


def squared_distances(a: Array, b: Array) -> Array:
    """`[len(a), len(b)]`, by a matrix product."""
    centre = lax.stop_gradient(b.mean(0))  # far from the origin, the product would lose small distances
    a, b = a - centre, b - centre
    return jnp.square(a).sum(-1)[:, None] - 2 * a @ b.T + jnp.square(b).sum(-1)


@dataclass(frozen=True, eq=False)
class _Method:
    network: Network
    head: Head
    ways: int | None
    norm: Norm
    fine_tune: optax.GradientTransformation | None
    fine_tune_steps: int

    def learner(self) -> Learner:
        running = self.norm == "running"
        return Learner(
            self.init,
            self.adapt,
            self.predict,
            self.loss,
            init_state=self.init_state if running else None,
            score=partial(losses.score, loss=losses.cross_entropy),
            adapts_with_state=running,
            transductive=self.norm == "transductive",
        )

    def init(self, key: Array, episode: Episode) -> Tree:
        x = batches.checked_episode(episode).support.x
        params = {"embedding": self.network.init(key, x)}
        width = jax.eval_shape(self._embed, params, x)[0].shape[1]
        return {**params, "head": self.head.init(jax.random.fold_in(key, 1), width)}

    def init_state(self, params: Tree, episode: Episode) -> Tree:
        support = batches.checked(episode.support)
        return {"statistics": self._embed(params, support.x, mask=support.mask)[1]}

    def adapt(self, params: Tree, support: Batch, key: Array, state: Tree = None) -> Fitted:
        x, _, mask = support = batches.checked(support)
        support = Batch(x, label_matrix(support, self.ways), mask)
        present, statistics = (support.y != 0).any(0), state and state["statistics"]
        if self.fine_tune:

            def support_loss(weights: Tree, *_: Any) -> Array:
                z, _ = self._embed({"embedding": weights}, x, statistics=statistics, mask=mask)
                return losses.over_batch(losses.cross_entropy, self._classify(params, z, support.y, z), support)

            tuned = InnerLoop(support_loss, self.fine_tune, self.fine_tune_steps).run(params["embedding"], None, key)
            params = {**params, "embedding": tuned.weights}
        if self.norm == "transductive":
            return Fitted(params, None, support, present)
        z, statistics = self._embed(params, x, statistics=statistics, mask=mask)
        return Fitted(params, statistics, self.head.fit(params["head"], z, support.y), present)

    def predict(self, fitted: Fitted, x: Tree, mask: Array | None = None) -> Array:
        params, statistics, summary, present = fitted
        if self.norm == "transductive":
            z, queries, _ = self._embed_together(params, summary, Batch(batches.zero_padding(x, mask), None, mask))
            return self._classify(params, z, summary.y, queries)
        queries, _ = self._embed(params, x, statistics=statistics)
        return losses.hide_absent(self.head.logits(params["head"], summary, queries), present)

    def embed_alone(self, params: Tree, x: Tree, state: Tree = None) -> Array | None:
        z, statistics = self._embed(params, x, statistics=state and state["statistics"])
        return None if self.fine_tune or (statistics and state is None) else z

    def loss(self, params: Tree, episode: Episode, key: Array, state: Tree = None) -> tuple[Array, Aux]:
        support, query, classes = batches.checked_episode(episode)
        labels = label_matrix(support, self.ways if classes is None else len(classes))
        if self.norm == "support":
            support_key, query_key = jax.random.split(key)
            z, statistics = self._embed(params, support.x, mask=support.mask, key=support_key)
            queries, _ = self._embed(params, query.x, statistics=statistics, key=query_key)
        else:
            z, queries, statistics = self._embed_together(params, support, query, key)
        logits = self._classify(params, z, labels, queries)
        if self.head.loss:
            all_labels = jnp.concatenate([labels, label_matrix(query, labels.shape[1])])
            value = self.head.loss(params["head"], jnp.concatenate([z, queries]), all_labels)
        else:
            value = losses.over_batch(losses.cross_entropy, logits, query)
        if self.norm == "running":
            state = {"statistics": update_running(state["statistics"] if state else statistics, statistics)}
        return value, Aux(losses.score(logits, query, losses.cross_entropy), state)

    def _embed(self, params: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        return self.network.apply(params["embedding"], x, **modes)

    def _embed_together(self, params: Tree, support: Batch, query: Batch, key: Array | None = None) -> Tree:
        both = batches.concatenated(support, query)
        z, statistics = self._embed(params, both.x, mask=both.mask, key=key)
        return *jnp.split(z, [batches.size(support)]), statistics

    def _classify(self, params: Tree, z: Array, labels: Array, queries: Array) -> Array:
        logits = self.head.logits(params["head"], self.head.fit(params["head"], z, labels), queries)
        return losses.hide_absent(logits, (labels != 0).any(0))
