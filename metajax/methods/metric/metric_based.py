"""A learner from two independent choices: an embedding, and a classifier over it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from metajax.core import adapters, batches, losses
from metajax.core.errors import InputError, checking, require_at_least
from metajax.core.inner_loop import InnerLoop
from metajax.core.learner import Learner
from metajax.core.metrics import ACCURACY, Metric
from metajax.core.types import Aux, Batch, Episode, Model, Network, Tree
from metajax.methods.metric.heads import Head, label_matrix, require_inductive
from metajax.methods.norm import Norm, check_norm, first_running, require_state, update_running
from metajax.models.wrappers import flattened

# The inputs as their own embedding.
PIXELS = Model(init=lambda key, x: {}, apply=lambda weights, x: batches.as_inputs(x) * 1.0)


class Fitted(NamedTuple):
    """A head that has learned one task."""

    params: Tree
    statistics: Tree
    summary: Tree  # under a transductive norm, the support set, which is embedded with the queries
    present: Array


@dataclass(frozen=True, kw_only=True)
class MetricLearner(Learner):
    """What `metric_based` returns: a learner whose embedding and head can be reached."""

    method: "_Method"

    @property
    def embedding(self) -> Network:
        """The network whose weights are `params["embedding"]`."""
        return self.method.embedding

    @property
    def head(self) -> Head:
        """The classifier whose parameters are `params["head"]`."""
        return self.method.head

    @property
    def is_plain(self) -> bool:
        """Whether it still adapts and predicts by nothing but its embedding and its head."""
        return (self.adapt, self.predict) == (self.method.adapt, self.method.predict)

    def embeds_alone(self, params: Tree, x: Tree) -> bool:
        """Whether an example's embedding is the same in every episode."""
        has_statistics = jax.tree.leaves(jax.eval_shape(self.embedding.apply, params["embedding"], x)[1])
        return not self.method.fine_tune and (self.method.norm == "running" or not has_statistics)

    def embed(self, params: Tree, x: Tree, state: Tree = None) -> Array:
        """`[n, width]`: the embeddings of examples, outside any episode."""
        if not self.embeds_alone(params, x):
            raise InputError(
                "This learner's embeddings depend on a support set, which adapts or normalises them. Train it with "
                'norm="running", or without batch norm, and without fine_tune.'
            )
        return self.method.embed(params, x, statistics=self.method.statistics(state))[0]

    def head_alone(self) -> "MetricLearner":
        """The learner that takes `embed`'s results as its examples, with the same `params` and no state."""
        return replace(self.method, embedding=flattened(PIXELS), norm="support").learner()


def metric_based(
    model: Any,
    head: Head,
    *,
    ways: int | None = None,
    learn: adapters.Selection | None = "all",
    norm: Norm = "support",
    fine_tune: optax.GradientTransformation | None = None,
    fine_tune_steps: int = 10,
) -> MetricLearner:
    """Classify queries by comparing their embeddings with the support set's.

    `params` are `{"embedding": ..., "head": ...}`, and fit any number of ways.

    Args:
        model: gives the embedding, which is flattened.
        ways: the number of outputs. The default is the support set's `ways`, or if it has none, one output for
            each support example. Absent classes get probability 0.
        learn: the embedding's weights that are meta-learned. None freezes all, leaving the head.
        norm: "running" trains on each episode's statistics and tests on their running mean, so an example's
            embedding is the same in every episode, and `evaluate` computes it once.
        fine_tune: an optimizer with which `adapt` first trains the embedding on the support set.
    """
    check_norm(norm)
    require_at_least(1, ways=ways, fine_tune_steps=fine_tune_steps)
    return _Method(flattened(model), head, ways, learn, norm, fine_tune, fine_tune_steps).learner()


@dataclass(frozen=True, eq=False)
class _Method:
    embedding: Network
    head: Head
    ways: int | None
    learn: adapters.Selection | None
    norm: Norm
    fine_tune: optax.GradientTransformation | None
    fine_tune_steps: int

    @property
    def score(self) -> Metric:
        return replace(ACCURACY, transductive=self.norm == "transductive" or bool(self.head.transductive))

    def learner(self) -> MetricLearner:
        return MetricLearner(
            self.init,
            self.adapt,
            self.predict,
            self.loss,
            init_state=self.init_state if self.norm == "running" else None,
            frozen=self.frozen,
            score=self.score,
            method=self,
        )

    def init(self, key: Array, episode: Episode) -> Tree:
        x = batches.checked_episode(episode).support.x
        params = {"embedding": self.embedding.init(key, x)}
        width = jax.eval_shape(self.embed, params, x)[0].shape[1]
        return {**params, "head": self.head.init(jax.random.fold_in(key, 1), width)}

    def init_state(self, params: Tree, episode: Episode) -> Tree:
        return {"statistics": first_running(self.embedding, params["embedding"], batches.checked(episode.support))}

    def frozen(self, params: Tree, episode: Episode) -> Tree:
        def forward(weights: Tree, x: Tree) -> Array:
            return self.embedding.apply(weights, x)[0]

        frozen = adapters.not_learned(self.learn, params["embedding"], forward, episode.support.x)
        return {**jax.tree.map(lambda _: False, params), "embedding": frozen}

    def adapt(self, params: Tree, support: Batch, key: Array, state: Tree = None) -> Fitted:
        x, _, mask = support = batches.checked(support)
        support = Batch(x, label_matrix(support, self.ways), mask)
        present, statistics = (support.y != 0).any(0), self.statistics(state)
        if self.fine_tune:

            def support_loss(weights: Tree, *_: Any) -> Array:
                z, _ = self.embed({"embedding": weights}, x, statistics=statistics, mask=mask)
                return self.head.query_loss(self._classify(params, z, support.y, z, mask), support.y, mask)

            tuned = InnerLoop(support_loss, self.fine_tune, self.fine_tune_steps).run(params["embedding"], None, key)
            params = {**params, "embedding": tuned.weights}
        if self.norm == "transductive":
            return Fitted(params, None, support, present)
        z, statistics = self.embed(params, x, statistics=statistics, mask=mask)
        return Fitted(params, statistics, self._fit(params, z, support.y), present)

    def predict(self, fitted: Fitted, x: Tree, mask: Array | None = None) -> Array:
        params, statistics, summary, present = fitted
        x = batches.fill_padding(x, mask)
        if self.norm == "transductive":
            z, queries, _ = self._embed_together(params, summary, Batch(x, None, mask))
            return self._classify(params, z, summary.y, queries, mask)
        queries, _ = self.embed(params, x, statistics=statistics)
        return self._logits(params, summary, queries, mask, present)

    def loss(self, params: Tree, episode: Episode, key: Array, state: Tree = None) -> tuple[Array, Aux]:
        support, query, _ = batches.checked_episode(episode)
        params = adapters.stop_gradient_at(self.frozen(params, episode), params)
        labels = label_matrix(support, support.ways or self.ways)
        if self.norm == "support":
            support_key, query_key = jax.random.split(key)
            z, statistics = self.embed(params, support.x, mask=support.mask, key=support_key)
            queries, _ = self.embed(params, query.x, statistics=statistics, key=query_key)
        else:
            z, queries, statistics = self._embed_together(params, support, query, key)
        logits = self._classify(params, z, labels, queries, query.mask)
        if self.head.loss:
            all_labels = jnp.concatenate([labels, label_matrix(query, labels.shape[1])])
            with jax.default_matmul_precision("highest"):
                value = self.head.loss(params["head"], jnp.concatenate([z, queries]), all_labels)
        else:
            value = self.head.query_loss(logits, label_matrix(query, labels.shape[1]), query.mask)
        if self.norm == "running":
            state = {"statistics": update_running(state["statistics"] if state else statistics, statistics)}
        return value, Aux(self.score(logits, query), state)

    def statistics(self, state: Tree) -> Tree:
        if self.norm != "running":
            return None
        require_state(state)
        return state["statistics"]

    def embed(self, params: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        return self.embedding.apply(params["embedding"], x, **modes)

    def _embed_together(self, params: Tree, support: Batch, query: Batch, key: Array | None = None) -> Tree:
        both = batches.concatenated(support, query)
        z, statistics = self.embed(params, both.x, mask=both.mask, key=key)
        return *jnp.split(z, [batches.size(support)]), statistics

    def _classify(self, params: Tree, z: Array, labels: Array, queries: Array, mask: Array | None) -> Array:
        return self._logits(params, self._fit(params, z, labels), queries, mask, (labels != 0).any(0))

    # Distances and solves cancel, so an accelerator's usual rounding would change the answer.
    def _fit(self, params: Tree, z: Array, labels: Array) -> Tree:
        if self.head.transductive is None:
            require_inductive(self.head, z.shape[1], labels.shape[1])
        with jax.default_matmul_precision("highest"):
            return self.head.fit(params["head"], z, labels)

    def _logits(self, params: Tree, summary: Tree, queries: Array, mask: Array | None, present: Array) -> Array:
        real = [batches.real_rows(Batch(queries, None, mask))] if self.head.transductive else []
        with jax.default_matmul_precision("highest"):
            logits = self.head.logits(params["head"], summary, queries, *real)
        with checking("A head's logits have a row for each query and a column for each way."):
            chex.assert_shape(logits, (len(queries), len(present)))
        return losses.hide_absent(logits, present)
