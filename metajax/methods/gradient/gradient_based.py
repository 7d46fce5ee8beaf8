"""A learner from three independent choices: what adapts, how it steps, and how that is differentiated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import adapters, batches, losses
from metajax.core.errors import InputError, require_at_least
from metajax.core.gradients import Gradient, unrolled
from metajax.core.inner_loop import InnerLoop
from metajax.core.learner import Learner
from metajax.core.metrics import Metric, default_score
from metajax.core.rules import Rule, as_rule
from metajax.core.types import Aux, Batch, Episode, Metrics, Network, Tree
from metajax.methods.norm import Norm, check_norm, first_running, require_state, update_running
from metajax.models.factored import factored
from metajax.models.network import as_network


class Adapted(NamedTuple):
    """A model that has learned one task."""

    factors: Tree  # its weights, with any low-rank changes kept apart
    statistics: Tree  # for batch norm; None lets the queries supply their own
    present: Array | None  # bool[ways]: the classes that may be predicted

    @property
    def weights(self) -> Tree:
        return adapters.dense(self.factors)


def gradient_based(
    model: Any,
    loss: losses.Loss,
    inner: Rule | optax.GradientTransformation,
    steps: int,
    *,
    adapt: adapters.Adapter | adapters.Selection = "all",
    learn: adapters.Selection | None = "all",
    gradient: Gradient = unrolled(),  # noqa: B008 (immutable)
    norm: Norm = "support",
    score: Metric | None = None,
    test_steps: int | None = None,
    batch_size: int | None = None,
    test_batch_size: int | None = None,
    carry_inner_state: bool = False,
    step_weights: Callable[[Array], Array] | None = None,
    prepare: Callable[[Tree, Batch], Tree] = lambda weights, support: weights,
) -> Learner:
    """Adapt a model to the support set by gradient descent, and meta-learn where that starts.

    `params` are the model's weights. If the rule or the adapter has meta-parameters, they are
    `{"weights": ..., "rule": ..., "adapters": ...}`.

    Args:
        model: a Linen, NNX or Equinox module, or a `Model`.
        loss: `loss(outputs, y)`, for both the support set and the queries.
        inner: an optax optimizer or a `Rule`.
        steps: inner steps in `loss`, and in `adapt` unless there are `test_steps`.
        adapt: the weights that the inner loop changes; see `metajax.adapters`.
        learn: the weights that are meta-learned. None freezes all, leaving the rule or the adapters.
        gradient: see `metajax.gradients`.
        norm: whose statistics normalise the queries. "running" ones also serve the inner loop.
        score: what it is judged by. The default is accuracy where the loss is `cross_entropy` or the labels
            belong to the episode, and otherwise the loss.
        batch_size: the inner mini-batch in `loss`, and in `adapt` unless there is a `test_batch_size`.
        carry_inner_state: start each task from the shared `state` of the inner optimizer, not afresh.
        step_weights: `outer step -> float[steps]`, to weigh in the query loss after every inner step.
        prepare: `(meta-learned weights, support) -> weights` that the inner loop starts from.
    """
    check_norm(norm)
    require_at_least(0, steps=steps, test_steps=test_steps)
    require_at_least(1, batch_size=batch_size, test_batch_size=test_batch_size)
    rule, adapter = as_rule(inner), adapters.as_adapter(adapt)
    if not isinstance(gradient, Gradient):
        raise InputError(f"gradient= takes, for example, metajax.gradients.first_order(), not {gradient!r}.")
    if gradient.estimator and (rule.init or step_weights):
        raise InputError(
            "Implicit and Reptile gradients ignore the path of the inner loop, so they can train neither a "
            "learned rule nor a multi-step loss. Use an unrolled, truncated or first-order gradient."
        )
    if not gradient.learns_start and isinstance(adapt, str) and adapt == "all":
        raise InputError(
            "With neither proximal nor damping above 0, an implicit gradient does not reach the weights that adapt, "
            "so nothing is meta-learned. Set one of them, or adapt only a part of the model."
        )
    if learn is None and not (rule.init or adapter.has_params):
        raise InputError("With learn=None, and neither a learned rule nor adapters, nothing is meta-learned.")

    train_loop = partial(InnerLoop, inner=rule, steps=steps, batch_size=batch_size, gradient=gradient)
    test_steps = steps if test_steps is None else test_steps
    test_loop = partial(train_loop, steps=test_steps, batch_size=test_batch_size or batch_size)
    if not isinstance(score, Metric | None):
        raise InputError(f"score= takes a metajax.Metric(name, measure, higher_is_better=...), not {score!r}.")
    score = score or default_score(loss)
    method = _Method(
        network=as_network(model),
        task_loss=loss,
        score=replace(score, transductive=score.transductive or norm == "transductive"),
        rule=rule,
        adapter=adapter,
        learn=learn,
        norm=norm,
        train_loop=train_loop,
        test_loop=test_loop,
        carry_inner_state=carry_inner_state,
        step_weights=step_weights,
        prepare=prepare,
    )
    return Learner(
        method.init,
        method.adapt,
        method.predict,
        method.loss,
        init_state=method.init_state if method.adapts_with_state or step_weights else None,
        frozen=method.frozen,
        score=method.score,
        exact=rule.exact and gradient.exact_steps is None and not gradient.estimator,
    )


class _Task(NamedTuple):
    """A learner's parameters, seen from one support set."""

    start: Tree  # where the inner loop starts
    rule_params: Tree
    weights_at: Callable[[Tree], Tree]  # the model's weights at a point of the inner loop


@dataclass(frozen=True, eq=False)
class _Method:
    network: Network
    task_loss: losses.Loss
    score: Metric
    rule: Rule
    adapter: adapters.Adapter
    learn: adapters.Selection | None
    norm: Norm
    train_loop: Callable[..., InnerLoop]
    test_loop: Callable[..., InnerLoop]
    carry_inner_state: bool
    step_weights: Callable[[Array], Array] | None
    prepare: Callable[[Tree, Batch], Tree]

    @property
    def adapts_with_state(self) -> bool:
        return self.norm == "running" or self.carry_inner_state

    def init(self, key: Array, episode: Episode) -> Tree:
        support = batches.checked_episode(episode).support
        weights = self.network.init(key, support.x)
        adapter, chosen = adapters.attach(self.adapter, self.network, self.prepare(weights, support), support.x)
        extras = {}
        if adapter.init:
            extras["adapters"] = adapter.init(jax.random.fold_in(key, 1), chosen)
        if self.rule.init:
            extras["rule"] = self.rule.init(jax.random.fold_in(key, 2), extras.get("adapters", chosen))
        return {"weights": weights, **extras} if extras else weights

    def init_state(self, params: Tree, episode: Episode) -> Tree:
        support = batches.checked_episode(episode).support
        return self._fresh_state(self._task(params, support), support)

    def frozen(self, params: Tree, episode: Episode) -> Tree:
        weights, support = self._named(params)["weights"], batches.checked_episode(episode).support

        def forward(weights: Tree, x: Tree) -> Tree:
            return self.network.apply(self.prepare(weights, support), x)[0]

        frozen = adapters.not_learned(self.learn, weights, forward, support.x)
        return frozen if weights is params else {**jax.tree.map(lambda _: False, params), "weights": frozen}

    def adapt(self, params: Tree, support: Batch, key: Array, state: Tree = None) -> Adapted:
        if self.adapts_with_state:
            require_state(state)
        support, state = batches.checked(support), state or {}
        task = self._task(params, support)
        present = self._present(task, support)
        loop = self.test_loop(partial(self._support_loss, task, state, present, False))
        end = loop.descend(task.start, support, key, rule_params=task.rule_params, rule_state=state.get("rule"))
        return self._adapted(task.weights_at(end.weights), support, state, present, None)

    def predict(self, adapted: Adapted, x: Tree, mask: Array | None = None, key: Array | None = None) -> Tree:
        rows = batches.row_mask(Batch(x, None, mask))
        return self._outputs(adapted, batches.fill_padding(x, rows), rows, key)

    def loss(self, params: Tree, episode: Episode, key: Array, state: Tree = None) -> tuple[Array, Aux]:
        params = adapters.stop_gradient_at(self.frozen(params, episode), params)
        support, query, _ = batches.checked_episode(episode)
        task = self._task(params, support)
        state = self._fresh_state(task, support) if state is None else state
        present = self._present(task, support)
        inner_key, support_key, query_key = jax.random.split(key, 3)

        def query_loss(fast: Tree, step: Any = 0) -> tuple[Array, Metrics]:
            adapted = self._adapted(task.weights_at(fast), support, state, present, support_key)
            outputs = self._outputs(adapted, query.x, batches.row_mask(query), jax.random.fold_in(query_key, step))
            value, extras = losses.with_metrics(self.task_loss, outputs, query)
            return value, extras | self.score(lax.stop_gradient(outputs), query)

        loop = self.train_loop(partial(self._support_loss, task, state, present, True))
        rule = {"rule_params": task.rule_params, "rule_state": state.get("rule")}
        if self.step_weights:
            end = loop.descend(task.start, support, inner_key, watch=query_loss, **rule)
            each_loss, each_metrics = end.watched
            value = jnp.dot(self.step_weights(state["step"]), each_loss)
            metrics = {name: values[-1] for name, values in each_metrics.items()}
        else:
            value, metrics, end = loop.outer_loss(query_loss, task.start, support, inner_key, **rule)

        advance = {
            "statistics": lambda old: update_running(old, self._measure(task.weights_at(task.start), support)),
            "rule": lambda _: lax.stop_gradient(end.rule_state),
            "step": lambda step: step + 1,
        }
        return value, Aux(metrics, {name: advance[name](old) for name, old in state.items()} or None)

    def _named(self, params: Tree) -> dict[str, Tree]:
        return params if self.rule.init or self.adapter.has_params else {"weights": params}

    def _task(self, params: Tree, support: Batch) -> _Task:
        named = self._named(params)
        weights = self.prepare(named["weights"], support)
        adapter, chosen = adapters.attach(self.adapter, self.network, weights, support.x)
        return _Task(
            named.get("adapters", chosen),
            named.get("rule"),
            lambda fast: adapters.fill(weights, adapter.merge(chosen, fast)),
        )

    def _fresh_state(self, task: _Task, support: Batch) -> dict[str, Tree]:
        state = {}
        if self.norm == "running":
            state["statistics"] = first_running(self.network, adapters.dense(task.weights_at(task.start)), support)
        if self.carry_inner_state:
            state["rule"] = self.rule.start(task.rule_params, task.start)
        if self.step_weights:
            state["step"] = jnp.zeros((), jnp.int32)
        return state

    def _outputs(self, adapted: Adapted, x: Tree, rows: Array | None, key: Array | None) -> Tree:
        apply = factored(self.network.apply)
        outputs, _ = apply(adapted.factors, x, statistics=adapted.statistics, mask=rows, key=key)
        return losses.hide_absent(outputs, adapted.present)

    def _measure(self, weights: Tree, batch: Batch, key: Array | None = None) -> Tree:
        return factored(self.network.apply)(weights, batch.x, mask=batches.row_mask(batch), key=key)[1]

    def _present(self, task: _Task, support: Batch) -> Array | None:
        """Only where labels belong to the episode does a class with no support example not exist."""
        if support.ways is None:
            return None
        outputs, _ = jax.eval_shape(factored(self.network.apply), task.weights_at(task.start), support.x)
        if not losses.classifies(outputs, support.y, self.task_loss, ways=support.ways):
            return None
        jax.eval_shape(losses.accuracy, outputs, support.y)  # names a mismatch of shapes
        if support.ways > outputs.shape[-1]:
            raise InputError(f"The episodes have {support.ways} ways, but the model has {outputs.shape[-1]} outputs.")
        return losses.present_classes(support, outputs.shape[-1])

    def _support_loss(
        self, task: _Task, state: Tree, present: Any, training: bool, fast: Tree, batch: Batch, key: Array
    ) -> Array:
        model = Adapted(task.weights_at(fast), state.get("statistics"), present)
        outputs = self._outputs(model, batch.x, batches.row_mask(batch), key if training else None)
        return losses.with_metrics(self.task_loss, outputs, batch)[0]

    def _adapted(self, weights: Tree, support: Batch, state: Tree, present: Any, key: Any) -> Adapted:
        statistics = self._measure(weights, support, key) if self.norm == "support" else state.get("statistics")
        return Adapted(weights, statistics, present)
