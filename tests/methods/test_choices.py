"""What adapts, how it steps, and how that is differentiated."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.flatten_util import ravel_pytree

import metajax as mj
from metajax.core.tracing import primitives
from tests.helpers import (
    KEY,
    assert_close,
    assert_identical,
    assert_matches_finite_differences,
    blobs,
    distance,
    meta_gradient,
    random_episode,
    smooth_net,
)

NET = mj.models.MLP(3, (4, 4))
PARTS = {"all": "all", "head": "head", "pattern": "dense0", "low-rank": mj.adapters.low_rank(1)}
RULES = {"adam": optax.adam(0.05), "rates": mj.rules.learned_rates(0.2), "layer rates": mj.rules.layer_rates(0.2, 2)}
GRADIENTS = {
    "checkpointed": mj.gradients.unrolled(checkpoint=True),
    "truncated": mj.gradients.truncated(1),
    "first-order": mj.gradients.first_order(),
    "implicit": mj.gradients.implicit(2.0, solver_steps=40),
    "reptile": mj.gradients.reptile(),
}


@pytest.mark.parametrize(("part", "rule", "gradient"), list(itertools.product(PARTS, RULES, GRADIENTS)))
def test_every_combination_equals_a_hand_written_loop_or_is_refused(part, rule, gradient, float64):
    options = {"inner": RULES[rule], "steps": 2, "adapt": PARTS[part], "gradient": GRADIENTS[gradient]}
    if gradient in ("implicit", "reptile") and "rates" in rule:
        with pytest.raises(mj.InputError, match="learned rule"):
            mj.maml(smooth_net(), **options)
        return
    learner, episode = mj.maml(smooth_net(), **options), random_episode()
    params = optax.tree.cast(learner.init(KEY, episode), jnp.float64)
    params = optax.tree.add_scale(params, 0.05, optax.tree.random_like(KEY, params))  # no factor is zero
    assert_close(meta_gradient(learner, params, episode), by_hand(part, rule, gradient, params, episode), 1e-5, 1e-8)


def by_hand(part, rule, gradient, params, episode):
    """The meta-gradient of two steps, in plain Flax and optax."""
    layers = {"all": ("dense0", "head"), "head": ("head",), "pattern": ("dense0",)}.get(part)
    proximal = 2.0 * (gradient == "implicit")
    params = params if "weights" in params else {"weights": params}

    def start(params):
        return params["adapters"] if layers is None else {name: params["weights"][name] for name in layers}

    def loss(fast, params, batch):
        weights = {**params["weights"], **fast}
        if layers is None:
            changes = {name: layer["kernel"]["a"] @ layer["kernel"]["b"] for name, layer in fast.items()}
            weights = {name: {**w, "kernel": w["kernel"] + changes[name]} for name, w in params["weights"].items()}
        logits = smooth_net().apply({"params": weights}, batch.x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y).mean()

    def end(params):
        fast, opt_state = start(params), RULES["adam"].init(start(params))
        for step in range(2):
            grads = jax.grad(loss)(fast, params, episode.support)
            grads = optax.tree.add_scale(grads, proximal, optax.tree.sub(fast, start(params)))
            if gradient == "first-order" or (gradient == "truncated" and step == 0):
                grads = jax.lax.stop_gradient(grads)
            if rule == "adam":
                updates, opt_state = RULES["adam"].update(grads, opt_state)
            else:
                rates = {name: params["rule"][name] for name in fast}
                updates = jax.tree.map(lambda r, g, t=step: -(r[t] if rule == "layer rates" else r) * g, rates, grads)
            fast = optax.apply_updates(fast, updates)
        return fast

    def surrogate(params):
        if gradient not in ("implicit", "reptile"):
            return loss(end(params), params, episode.query)
        solved, fixed = jax.lax.stop_gradient((end(params), params))
        if gradient == "reptile":
            return optax.tree.vdot(optax.tree.sub(start(fixed), solved), start(params))
        flat, unravel = ravel_pytree(solved)
        hessian = jax.hessian(lambda flat: loss(unravel(flat), fixed, episode.support))(flat)
        slope = jax.grad(lambda flat: loss(unravel(flat), fixed, episode.query))(flat)
        weight = unravel(jnp.linalg.solve(jnp.eye(len(flat)) + hessian / proximal, slope))
        moved = optax.tree.add_scale(start(params), -1 / proximal, jax.grad(loss)(solved, params, episode.support))
        return loss(solved, params, episode.query) + optax.tree.vdot(weight, moved)

    grads = jax.jit(jax.grad(surrogate))(params)
    return grads if len(grads) > 1 else grads["weights"]


@pytest.mark.parametrize(
    ("adapt", "expected"),
    [
        ("head", {"head/kernel", "head/bias"}),
        ("body", {"dense0/kernel", "dense0/bias", "dense1/kernel", "dense1/bias"}),
        (["dense1", "*0/bias"], {"dense1/kernel", "dense1/bias", "dense0/bias"}),
        (lambda path: path == "head/bias", {"head/bias"}),
        ({"dense0": False, "dense1": {"kernel": True, "bias": False}, "head": False}, {"dense1/kernel"}),
        (mj.adapters.low_rank(1, "dense1"), {"dense1/kernel"}),
    ],
)
def test_only_the_chosen_weights_adapt_even_under_weight_decay(adapt, expected):
    learner, episode = mj.maml(NET, inner=optax.adamw(0.1, weight_decay=0.5), adapt=adapt), random_episode()
    params = learner.init(KEY, episode)
    before, after = params.get("weights", params), learner.adapt(params, episode.support, KEY).weights
    moved = jax.tree.leaves(jax.tree.map(lambda a, b: bool((a != b).any()), before, after))
    assert set(itertools.compress(mj.adapters.paths(before), moved)) == expected


def test_a_low_rank_change_has_that_rank():
    learner, episode = mj.maml(NET, steps=5, adapt=mj.adapters.low_rank(2)), random_episode()
    params = learner.init(KEY, episode)
    change = optax.tree.sub(learner.adapt(params, episode.support, KEY).weights, params["weights"])
    assert jnp.linalg.matrix_rank(change["dense0"]["kernel"], rtol=1e-4) == 2


@pytest.mark.parametrize("learn", ["head", None])
def test_weights_that_are_not_learned_stay_identical_under_outer_weight_decay(learn):
    learner, tasks = mj.meta_sgd(NET, learn=learn), mj.data.episodes(blobs().train, 3)
    start = learner.init(KEY, tasks.sample(KEY))
    end = mj.train(learner, tasks, optax.adamw(0.1, weight_decay=0.5), 3, 2, params=start, devices=1).params
    assert_identical(end["weights"]["dense0"], start["weights"]["dense0"])
    assert (distance(end["weights"]["head"], start["weights"]["head"]) > 0) == (learn == "head")
    assert distance(end["rule"], start["rule"]) > 0


@pytest.mark.parametrize("selection", ["haed", ["head", "nothing"], lambda path: False, {"head": True}])
def test_a_selection_that_matches_nothing_lists_the_weights(selection):
    with pytest.raises(mj.InputError, match="dense0/kernel"):
        mj.maml(NET, adapt=selection).init(KEY, random_episode())


@pytest.mark.parametrize(
    "options", [{"norm": "batch"}, {"steps": -1}, {"batch_size": 0}, {"inner": 0.1}, {"learn": None}]
)
def test_senseless_options_are_refused_when_built(options):
    with pytest.raises(mj.InputError, match=next(iter(options))):
        mj.maml(NET, **options)


@pytest.mark.parametrize(
    "inner", [optax.adam(0.01), optax.rmsprop(0.01), optax.adamw(0.01), optax.adagrad(0.1), optax.lamb(0.01)]
)
def test_adaptive_optimizers_with_dead_units_and_unused_weights(inner):
    def init(key, x):
        return {"in": jax.random.normal(key, (6, 4)), "out": jax.random.normal(key, (4, 3)), "unused": jnp.ones(2)}

    model = mj.Model(init, lambda w, x: jax.nn.relu(x @ w["in"] - jnp.array([0, 0, 0, 1e3])) @ w["out"])
    params, episode = init(KEY, None), random_episode()
    exact, first = (
        meta_gradient(method(model, inner=inner, steps=3), params, episode) for method in (mj.maml, mj.fomaml)
    )
    assert 0 < distance(exact, first) < optax.tree.norm(first)


def test_inner_adam_is_still_exact_elsewhere(float64):
    assert_matches_finite_differences(mj.maml(smooth_net(), inner=optax.adam(0.05), steps=5), random_episode())


def test_soft_labels_and_any_loss_agree_with_the_defaults():
    episode = random_episode()
    soft = mj.Episode(*(batch._replace(y=jax.nn.one_hot(batch.y, 3)) for batch in episode[:2]))
    params = mj.maml(NET).init(KEY, episode)
    expected = meta_gradient(mj.maml(NET), params, episode)
    assert_close(meta_gradient(mj.maml(NET), params, soft), expected)
    assert_close(
        meta_gradient(mj.maml(NET, optax.softmax_cross_entropy_with_integer_labels), params, episode), expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e._replace(query=e.query._replace(y=e.query.y[:2])), "one row per example"),
        (lambda e: e._replace(query=e.query._replace(x=e.query.x[:, :2])), "queries have shape"),
        (lambda e: e._replace(support=e.support._replace(y=e.support.y * 1.0)), "whole-number labels"),
        (lambda e: random_episode(ways=5), "5 ways, but the model has 3 outputs"),
        (lambda e: e._replace(classes=jnp.arange(5)), "one id for each way"),
        (lambda e: e._replace(query=e.query._replace(mask=jnp.ones((6, 2), bool))), "A mask has a flag"),
        (lambda e: tuple(e), "takes a metajax.Episode"),
    ],
)
def test_mismatched_shapes_are_named(change, message):
    learner = mj.maml(NET)
    with pytest.raises(mj.InputError, match=message):
        learner.loss(learner.init(KEY, random_episode()), change(random_episode()), KEY)


def test_anil_runs_the_body_once_per_task():
    calls = []

    def apply(w, x):
        features = jax.pure_callback(lambda x: calls.append(1) or x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        return features @ w["body"] @ w["head"]

    learner = mj.anil(mj.Model(None, apply), steps=7, norm="transductive")
    params, support = {"body": jnp.ones((6, 4)), "head": jnp.ones((4, 3))}, random_episode().support
    with jax.disable_jit():  # so that it is not XLA that moves it out of the loop
        learner.adapt(params, support, KEY)
    assert len(calls) == 1


def compiled_bytes(steps, function="loss", **options):
    learner = mj.maml(mj.models.Conv4(5, 32), steps=steps, **options)
    episode = random_episode((32, 32, 3), ways=5, shots=5, queries=5)
    params = jax.eval_shape(learner.init, KEY, episode)
    call = jax.grad(learner.loss, has_aux=True) if function == "loss" else learner.adapt
    lowered = jax.jit(call).lower(params, episode if function == "loss" else episode.support, KEY)
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("options", "growth"),
    [
        ({"gradient": mj.gradients.unrolled(checkpoint=True)}, 1.5),
        ({"gradient": mj.gradients.first_order()}, 1.01),
        ({"function": "adapt"}, 1.01),
    ],
    ids=["checkpointed", "first-order", "evaluation"],
)
def test_memory_from_5_to_50_steps(options, growth):
    assert compiled_bytes(50, **options) < growth * compiled_bytes(5, **options)


def test_the_program_does_not_grow_with_the_steps():
    episode = random_episode()
    params = mj.maml(NET).init(KEY, episode)
    few, many = (primitives(jax.grad(mj.maml(NET, steps=n).loss, has_aux=True), params, episode, KEY) for n in (6, 50))
    assert few == many
