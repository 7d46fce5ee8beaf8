"""Defaults for the gradient-based methods. Those for characters were chosen on validation classes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optax

from metajax.core import losses
from metajax.methods.gradient.anil import anil
from metajax.methods.gradient.anil import boil
from metajax.methods.gradient.imaml import imaml
from metajax.methods.gradient.maml import fomaml
from metajax.methods.gradient.maml import maml
from metajax.methods.gradient.maml_plus_plus import maml_plus_plus
from metajax.methods.gradient.meta_lstm import meta_lstm
from metajax.methods.gradient.meta_sgd import meta_sgd
from metajax.methods.gradient.reptile import reptile
from metajax.runs.method import REGRESSION
from metajax.runs.method import Method
from metajax.runs.method import Settings
from metajax.runs.method import by_kind
from metajax.runs.method import decaying
from metajax.runs.method import table
from metajax.runs.networks import network
from metajax.core.rules import stable_sgd
from metajax.core.learner import Learner

MAML = table(
    ("model", "width", "inner_rate", "inner_steps", "test_steps", "outer_rate", "steps", "tasks_per_step", "queries"),
    regression=("mlp", 40, 0.01, 1, 1, 3e-3, 20_000, 24, 10),
    characters=("conv4-strided", 64, 0.4, 1, 3, 3e-3, 5_000, 8, 4),
    photos=("conv4", 32, 0.05, 5, 10, 2e-3, 10_000, 4, 10),
    features=("mlp", 128, 0.1, 3, 5, 2e-3, 3_000, 16, 4),
)  # fmt: skip
MAML = by_kind(MAML, {"zero_head": True}, regression={"zero_head": False})

# Labels are shuffled, so all that Reptile could teach a classifier's head is noise. It stays at zero.
REPTILE = table(
    ("learn", "inner", "inner_rate", "inner_steps", "test_steps", "train_shots", "steps", "tasks_per_step"),
    regression=("all", "sgd", 0.005, 10, 32, 50, 20_000, 4),
    characters=("body", "adam", 3e-3, 5, 10, 10, 3_000, 2),
    photos=("body", "adam", 1e-3, 8, 20, 15, 30_000, 4),
    features=("body", "adam", 3e-3, 5, 10, 10, 3_000, 4),
)


def common_arguments(settings: Settings) -> dict[str, Any]:
    regression = settings["kind"] == REGRESSION
    return {
        "model": network(settings, 1 if regression else settings["ways"]),
        "loss": losses.mse if regression else losses.cross_entropy,
        "steps": settings["inner_steps"],
        "test_steps": settings["test_steps"],
        "norm": settings["norm"],
    }


def _with_sgd(make: Callable[..., Learner], settings: Settings) -> Learner:
    return make(inner=optax.sgd(settings["inner_rate"]), **common_arguments(settings))


def _with_learned_rates(make: Callable[..., Learner], settings: Settings, *own: str) -> Learner:
    options = {name: settings[name] for name in own}
    return make(rate=settings["inner_rate"], **common_arguments(settings), **options)


def _imaml(settings: Settings) -> Learner:
    options = {name: settings[name] for name in ("proximal", "solver_steps", "adapt")}
    return imaml(inner=stable_sgd(settings["inner_rate"]), **common_arguments(settings), **options)


def _reptile(settings: Settings) -> Learner:
    shared = {**common_arguments(settings), "batch_size": settings["inner_batch"], "learn": settings["learn"]}
    if settings["inner"] == "sgd":
        return reptile(inner=optax.sgd(settings["inner_rate"]), **shared)
    return reptile(inner=optax.adam(settings["inner_rate"], b1=0.0), carry_inner_state=True, **shared)


METHODS = {
    "maml": Method("learn an initialisation, through the inner steps", partial(_with_sgd, maml), MAML),
    "fomaml": Method(
        "MAML without second derivatives",
        partial(_with_sgd, fomaml),
        by_kind(MAML, characters={"inner_rate": 0.1, "inner_steps": 2, "test_steps": 5, "steps": 3_000}),
    ),
    "reptile": Method(
        "move the initialisation towards each task's solution",
        _reptile,
        by_kind(MAML, {"inner_batch": 10, "outer_rate": 0.5, "queries": 1, "validate_every": 1_000}, **REPTILE),
        optimizer=lambda settings: optax.sgd(decaying(settings)),
    ),
    "meta-sgd": Method(
        "MAML with a learned rate for every weight",
        partial(_with_learned_rates, meta_sgd),
        by_kind(MAML, {"inner_steps": 1, "test_steps": 1}, characters={"steps": 4_000}),
    ),
    "anil": Method(
        "MAML that adapts only the head",
        partial(_with_sgd, anil),
        by_kind(MAML, {"inner_steps": 3, "test_steps": 5}, characters={"inner_rate": 0.1, "steps": 2_500}),
    ),
    "boil": Method(
        "MAML that adapts only the body",
        partial(_with_sgd, boil),
        by_kind(MAML, {"zero_head": False}, characters={"inner_rate": 0.5, "steps": 3_000}),
    ),
    "maml-plus-plus": Method(
        "MAML with rates learned for each layer and step, and a loss after every step",
        lambda settings: _with_learned_rates(maml_plus_plus, settings, "anneal_steps"),
        by_kind(
            MAML,
            {"inner_steps": 3, "test_steps": 3, "anneal_steps": 1_000},
            characters={"inner_steps": 2, "test_steps": 2, "steps": 2_000, "tasks_per_step": 4},
        ),
    ),
    "meta-lstm": Method(
        "an LSTM learns the inner steps, from a learned initialisation",
        lambda settings: _with_learned_rates(meta_lstm, settings, "hidden"),
        by_kind(
            MAML,
            {"inner_steps": 2, "test_steps": 2, "hidden": 8},
            characters={"model": "conv4", "width": 32, "inner_rate": 0.1, "steps": 1_200, "tasks_per_step": 4},
        ),
    ),
    # The gradient assumes a converged inner loop, which a few steps give for a head but not for a whole Conv4.
    "imaml": Method(
        "MAML by implicit gradients; a classifier adapts its head unless adapt=all",
        _imaml,
        by_kind(
            MAML,
            {"inner_steps": 16, "test_steps": 16, "proximal": 0.3, "solver_steps": 5, "adapt": "head"},
            regression={"proximal": 2.0, "adapt": "all"},
            characters={"inner_rate": 0.1, "steps": 2_000},
        ),
    ),
}
