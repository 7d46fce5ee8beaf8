"""Defaults for the gradient-based methods, chosen on validation classes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optax

from metajax import losses
from metajax.learners.anil import anil, boil
from metajax.learners.imaml import imaml
from metajax.learners.maml import fomaml, maml
from metajax.learners.maml_plus_plus import maml_plus_plus
from metajax.learners.meta_sgd import meta_sgd
from metajax.learners.reptile import reptile
from metajax.recipes.method import (
    CHARACTERS,
    FEATURES,
    PHOTOS,
    REGRESSION,
    Method,
    Settings,
    by_kind,
    decaying,
)
from metajax.recipes.networks import network
from metajax.types import Learner

# fmt: off
MAML = {
    REGRESSION: {"model": "mlp", "width": 40, "zero_head": False, "inner_rate": 0.01, "inner_steps": 1, "test_steps": 1,
                 "outer_rate": 3e-3, "steps": 20_000, "tasks_per_step": 24, "queries": 10},
    CHARACTERS: {"model": "conv4-strided", "width": 64, "zero_head": True, "inner_rate": 0.4, "inner_steps": 1, "test_steps": 3,
                 "outer_rate": 3e-3, "steps": 5_000, "tasks_per_step": 8, "queries": 4},
    PHOTOS: {"model": "conv4", "width": 32, "zero_head": True, "inner_rate": 0.05, "inner_steps": 5, "test_steps": 10,
             "outer_rate": 2e-3, "steps": 10_000, "tasks_per_step": 4, "queries": 10},
    FEATURES: {"model": "mlp", "width": 128, "zero_head": True, "inner_rate": 0.1, "inner_steps": 3, "test_steps": 5,
               "outer_rate": 2e-3, "steps": 3_000, "tasks_per_step": 16, "queries": 1},
}
# fmt: on


def common_arguments(settings: Settings) -> dict[str, Any]:
    regression = settings["kind"] == REGRESSION
    return {
        "model": network(settings, 1 if regression else settings["ways"]),
        "loss": losses.mse if regression else losses.cross_entropy,
        "steps": settings["inner_steps"],
        "test_steps": settings["test_steps"],
        "norm": settings["norm"],
    }


def _with_sgd(make: Callable[..., Learner], settings: Settings, *own: str) -> Learner:
    options = {name: settings[name] for name in own}
    return make(inner=optax.sgd(settings["inner_rate"]), **common_arguments(settings), **options)


def _with_learned_rates(make: Callable[..., Learner], settings: Settings, *own: str) -> Learner:
    options = {name: settings[name] for name in own}
    return make(rate=settings["inner_rate"], **common_arguments(settings), **options)


def _reptile(settings: Settings) -> Learner:
    shared = {**common_arguments(settings), "batch_size": settings["inner_batch"]}
    if settings["inner"] == "sgd":
        return reptile(inner=optax.sgd(settings["inner_rate"]), **shared)
    return reptile(inner=optax.adam(settings["inner_rate"], b1=0.0), carry_inner_state=True, **shared)


METHODS = {
    "maml": Method("learn an initialisation, through the inner steps", partial(_with_sgd, maml), MAML),
    "fomaml": Method(
        "MAML without second derivatives",
        partial(_with_sgd, fomaml),
        by_kind(MAML, characters={"inner_steps": 2, "test_steps": 5}),
    ),
    "reptile": Method(
        "move the initialisation towards each task's solution",
        _reptile,
        by_kind(
            MAML,
            {
                "zero_head": False,
                "inner": "adam",
                "inner_rate": 1e-3,
                "inner_batch": 10,
                "inner_steps": 5,
                "test_steps": 50,
                "outer_rate": 1.0,
                "tasks_per_step": 4,
                "train_shots": 10,
                "queries": 1,
            },
            regression={
                "inner": "sgd",
                "inner_rate": 0.005,
                "inner_steps": 10,
                "test_steps": 32,
                "train_shots": 50,
            },
            characters={"steps": 10_000},
            photos={"inner_steps": 8, "train_shots": 15, "steps": 30_000},
        ),
        optimizer=lambda settings: optax.sgd(decaying(settings)),
    ),
    "meta-sgd": Method(
        "MAML with a learned rate for every weight",
        partial(_with_learned_rates, meta_sgd),
        by_kind(MAML, {"inner_steps": 1, "test_steps": 1}),
    ),
    "anil": Method(
        "MAML that adapts only the head",
        partial(_with_sgd, anil),
        by_kind(MAML, {"inner_steps": 3, "test_steps": 5}),
    ),
    "boil": Method(
        "MAML that adapts only the body",
        partial(_with_sgd, boil),
        by_kind(MAML, {"zero_head": False}, characters={"inner_rate": 0.5}),
    ),
    "maml-plus-plus": Method(
        "MAML with rates learned for each layer and step, and a loss after every step",
        lambda settings: _with_learned_rates(maml_plus_plus, settings, "anneal_steps"),
        by_kind(
            MAML,
            {"inner_steps": 3, "test_steps": 3, "anneal_steps": 1_000},
            characters={"inner_steps": 2, "test_steps": 2},
        ),
    ),
    "imaml": Method(
        "MAML by implicit gradients, in memory that does not grow with the steps",
        lambda settings: _with_sgd(imaml, settings, "proximal", "solver_steps", "adapt"),
        by_kind(
            MAML, {"inner_steps": 8, "test_steps": 8, "proximal": 2.0, "solver_steps": 2, "adapt": "all"}
        ),
    ),
}
