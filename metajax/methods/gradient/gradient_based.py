"""A learner from three independent choices: what adapts, how it steps, and how that is differentiated."""

from collections.abc import Callable
from dataclasses import dataclass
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
from metajax.core.rules import Rule, as_rule
from metajax.core.types import Aux, Batch, Episode, Learner, Metrics, Network, Tree
from metajax.methods.norm import Norm, check_norm, update_running
from metajax.models.network import as_network


class Adapted(NamedTuple):
    """A model that has learned one task."""

    weights: Tree
    statistics: Tree  # for batch norm; None lets the queries supply their own
    present: Array | None  # bool[ways]: the classes that may be predicted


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
        model: a Linen module, an NNX module or a `Model`.
        loss: `loss(outputs, y)`, for both the support set and the queries.
        inner: an optax optimizer or a `Rule`.
        steps: inner steps in `loss`, and in `adapt` unless there are `test_steps`.
        adapt: the weights that the inner loop changes; see `metajax.adapters`.
        learn: the weights that are meta-learned. None freezes all, leaving the rule or the adapters.
        gradient: see `metajax.gradients`.
        norm: whose statistics normalise the queries. "running" ones also serve the inner loop.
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
    if learn is None and not (rule.init or adapter.init):
        raise InputError("With learn=None, and neither a learned rule nor adapters, nothing is meta-learned.")

    train_loop = partial(InnerLoop, inner=rule, steps=steps, batch_size=batch_size, gradient=gradient)
    test_steps = steps if test_steps is None else test_steps
    test_loop = partial(train_loop, steps=test_steps, batch_size=test_batch_size or batch_size)
    method = _Method(
        as_network(model),
        loss,
        rule,
        adapter,
        learn,
        norm,
        train_loop,
        test_loop,
        carry_inner_state,
        step_weights,
        prepare,
    )
    adapts_with_state = norm == "running" or carry_inner_state
    return Learner(
        method.init,
        method.adapt,
        method.predict,
        method.loss,
        init_state=method.init_state if adapts_with_state or step_weights else None,
        frozen=method.frozen,
        score=partial(losses.score, loss=loss),
        adapts_with_state=adapts_with_state,
        exact=rule.exact and gradient.exact_steps is None and not gradient.estimator,
        transductive=norm == "transductive",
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
    rule: Rule
    adapter: adapters.Adapter
    learn: adapters.Selection | None
    norm: Norm
    train_loop: Callable[..., InnerLoop]
    test_loop: Callable[..., InnerLoop]
    carry_inner_state: bool
    step_weights: Callable[[Array], Array] | None
    prepare: Callable[[Tree, Batch], Tree]

    def init(self, key: Array, episode: Episode) -> Tree:
        support = batches.checked_episode(episode).support
        weights = self.network.init(key, support.x)
        chosen = self._chosen(self.prepare(weights, support), support)
        extras = {}
        if self.adapter.init:
            extras["adapters"] = self.adapter.init(jax.random.fold_in(key, 1), chosen)
        if self.rule.init:
            extras["rule"] = self.rule.init(jax.random.fold_in(key, 2), extras.get("adapters", chosen))
        return {"weights": weights, **extras} if extras else weights

    def init_state(self, params: Tree, episode: Episode) -> Tree:
        support = batches.checked(episode.support)
        return self._fresh_state(self._task(params, support), support)

    def frozen(self, params: Tree, episode: Episode) -> Tree:
        weights = self._named(params)["weights"]
        if self.learn is None:
            frozen = jax.tree.map(lambda _: True, weights)
        else:
            frozen = jax.tree.map(lambda flag: not flag, self._select(self.learn, weights, episode.support))
        return frozen if weights is params else {**jax.tree.map(lambda _: False, params), "weights": frozen}

    def adapt(self, params: Tree, support: Batch, key: Array, state: Tree = None) -> Adapted:
        support = batches.checked(support)
        task = self._task(params, support)
        state = self._fresh_state(task, support) if state is None else state
        present = self._present(task, Episode(support, support))
        loop = self.test_loop(partial(self._support_loss, task, state, present, False))
        end = loop.run(task.start, support, key, rule_params=task.rule_params, rule_state=state.get("rule"))
        return self._adapted(task.weights_at(end.weights), support, state, present, None)

    def predict(self, adapted: Adapted, x: Tree, mask: Array | None = None, key: Array | None = None) -> Array:
        x = batches.zero_padding(x, mask)
        outputs, _ = self.network.apply(adapted.weights, x, statistics=adapted.statistics, mask=mask, key=key)
        return losses.hide_absent(outputs, adapted.present)

    def loss(self, params: Tree, episode: Episode, key: Array, state: Tree = None) -> tuple[Array, Aux]:
        support, query, _ = episode = batches.checked_episode(episode)
        params = jax.tree.map(lambda f, p: lax.stop_gradient(p) if f else p, self.frozen(params, episode), params)
        task = self._task(params, support)
        state = self._fresh_state(task, support) if state is None else state
        present = self._present(task, episode)
        inner_key, support_key, query_key = jax.random.split(key, 3)

        def query_loss(fast: Tree, step: Any = 0) -> tuple[Array, Metrics]:
            adapted = self._adapted(task.weights_at(fast), support, state, present, support_key)
            outputs = self.predict(adapted, query.x, query.mask, jax.random.fold_in(query_key, step))
            return losses.over_batch(self.task_loss, outputs, query), losses.score(outputs, query, self.task_loss)

        loop = self.train_loop(partial(self._support_loss, task, state, present, True))
        rule = {"rule_params": task.rule_params, "rule_state": state.get("rule")}
        if self.step_weights:
            end = loop.run(task.start, support, inner_key, watch=query_loss, **rule)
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
        return params if self.rule.init or self.adapter.init else {"weights": params}

    def _select(self, selection: adapters.Selection, weights: Tree, support: Batch) -> Tree:
        return adapters.select(selection, weights, lambda w: self.network.apply(w, support.x))

    def _chosen(self, weights: Tree, support: Batch) -> Tree:
        return adapters.keep(self._select(self.adapter.where, weights, support), weights)

    def _task(self, params: Tree, support: Batch) -> _Task:
        named = self._named(params)
        weights = self.prepare(named["weights"], support)
        chosen = self._chosen(weights, support)
        return _Task(
            named.get("adapters", chosen),
            named.get("rule"),
            lambda fast: adapters.fill(weights, self.adapter.merge(chosen, fast)),
        )

    def _fresh_state(self, task: _Task, support: Batch) -> dict[str, Tree]:
        state = {}
        if self.norm == "running":
            state["statistics"] = self._measure(task.weights_at(task.start), support)
        if self.carry_inner_state:
            state["rule"] = self.rule.start(task.rule_params, task.start)
        if self.step_weights:
            state["step"] = jnp.zeros((), jnp.int32)
        return state

    def _measure(self, weights: Tree, batch: Batch, key: Array | None = None) -> Tree:
        return self.network.apply(weights, batch.x, mask=batch.mask, key=key)[1]

    def _present(self, task: _Task, episode: Episode) -> Array | None:
        support, query, classes = episode
        outputs, _ = jax.eval_shape(self.network.apply, task.weights_at(task.start), support.x)
        if not losses.classifies(outputs, support.y, self.task_loss):
            return None
        ways = outputs.shape[-1]
        if classes is not None and len(classes) > ways:
            raise InputError(f"The episodes have {len(classes)} ways, but the model has {ways} outputs.")
        jax.eval_shape(losses.accuracy, outputs, support.y)  # names a mismatch of shapes
        # Hiding a class that only the queries have would make the loss infinite.
        return losses.present_classes(support, ways) | losses.present_classes(query, ways)

    def _support_loss(
        self, task: _Task, state: Tree, present: Any, training: bool, fast: Tree, batch: Batch, key: Array
    ) -> Array:
        model = Adapted(task.weights_at(fast), state.get("statistics"), present)
        outputs = self.predict(model, batch.x, batch.mask, key if training else None)
        return losses.over_batch(self.task_loss, outputs, batch)

    def _adapted(self, weights: Tree, support: Batch, state: Tree, present: Any, key: Any) -> Adapted:
        statistics = self._measure(weights, support, key) if self.norm == "support" else state.get("statistics")
        return Adapted(weights, statistics, present)
