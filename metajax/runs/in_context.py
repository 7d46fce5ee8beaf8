"""Defaults for in-context learning."""

from metajax.core.errors import InputError
from metajax.methods.metric.in_context import in_context
from metajax.runs.method import REGRESSION
from metajax.runs.method import Method
from metajax.runs.method import Settings
from metajax.runs.method import by_kind
from metajax.runs.method import table
from metajax.runs.networks import network
from metajax.core.learner import Learner

DEFAULTS = table(
    ("model", "width", "norm", "train_ways", "queries", "layers", "outer_rate", "steps", "tasks_per_step"),
    regression=("mlp", 64, "support", 0, 10, 3, 2e-3, 10_000, 16),
    characters=("conv4", 64, "running", 20, 2, 2, 2e-3, 3_000, 1),
    photos=("conv4", 64, "running", 20, 5, 2, 2e-3, 10_000, 2),
    features=("mlp", 128, "running", 20, 5, 2, 2e-3, 3_000, 2),
)
DEFAULTS = by_kind(DEFAULTS, {"token_width": 64, "heads": 1}, regression={"heads": 4})


def _learner(settings: Settings) -> Learner:
    options = {"layers": settings["layers"], "width": settings["token_width"], "heads": settings["heads"]}
    if settings["kind"] != REGRESSION:
        options |= {"ways": max(settings["ways"], settings["train_ways"]), "norm": settings["norm"]}
    elif settings["norm"] != "support":
        raise InputError(f"In-context regression has only norm=support, not {settings['norm']}.")
    return in_context(network(settings, None), **options)


METHODS = {
    "in-context": Method(
        "a transformer reads the support set, and answers with no weight update", _learner, DEFAULTS, fixed_ways=False
    )
}
