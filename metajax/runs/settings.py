"""From a method's name, a data set's name and a few choices to a complete `Setup`."""

import math
from typing import Any

import jax

from metajax.data.samplers.hard import hard_tasks
from metajax.core.errors import InputError
from metajax.core.errors import require_at_least
from metajax.runs.data import ROLES
from metajax.runs.data import Data
from metajax.runs.data import absolute
from metajax.runs.data import open_data
from metajax.runs.data import open_for_run
from metajax.runs.method import REGRESSION
from metajax.runs.method import Settings
from metajax.runs.methods import method_named
from metajax.training.setup import Setup
from metajax.core.sources import Tasks

SWITCHES = ("bfloat16", "hard_tasks")  # off, and not recorded, unless they are chosen
DERIVED = ("kind", "example_shape", "features", "scaling", "ids")


def resolve(method: str, data: str, **choices: Any) -> Settings:
    """Every setting of a run: the `choices` that are not None, and the method's defaults for the rest."""
    choices = {name: value for name, value in choices.items() if value is not None}
    recipe, roles = method_named(method), {name: str(choices.pop(name)) for name in ROLES if name in choices}
    opened = open_data(absolute(data), {**roles, "size": like(0, choices.get("size", 0), "size")})
    kind = opened.facts["kind"]
    if roles.keys() - opened.facts.keys():
        raise InputError(f"{' and '.join(roles)} can only name columns of a CSV file, which {data} is not.")
    if (defaults := recipe.defaults.get(kind)) is None:
        raise InputError(f"{method} does not do {kind}, which is what {opened.name} needs.")
    settings: Settings = {"ways": 5, "shots": 10 if kind == REGRESSION else 1, "seed": 0, "norm": "support", "size": 0}
    settings |= {"validate_every": 500, "validation_episodes": 500, "train_ways": 0, "train_shots": 0}
    settings |= {"decay_steps": defaults["steps"], **defaults}
    known = {**dict.fromkeys(SWITCHES, False), **settings}
    for name, value in choices.items():
        if name not in known:
            raise InputError(f"{method} has no setting {name!r}. It has: {', '.join(sorted(known))}.")
        settings[name] = like(known[name], value, name)
    if "model" not in settings and (settings.get("bfloat16") or settings["norm"] != "support"):
        raise InputError(f"{method} has no network to which norm or bfloat16 could apply.")
    require_at_least(1, **{name: settings[name] for name in ("shots", "queries", "steps", "decay_steps")})
    require_at_least(2, ways=settings["ways"])
    if settings["train_ways"] not in (0, settings["ways"]) and recipe.fixed_ways and not defaults.get("train_ways"):
        raise InputError(f"{method} has one output for each way, so train_ways cannot differ from ways.")
    settings = {"method": method, "data": opened.name, **opened.facts, **_fitted_to(opened, settings, choices)}
    return settings | recipe.derive(settings, len(opened.splits.all)) if recipe.derive and opened.splits else settings


def _fitted_to(data: Data, settings: Settings, choices: Settings) -> Settings:
    """Training episodes are at least as large as the test's. Defaults, but not choices, shrink to fit the data."""
    settings, classes = dict(settings), data.splits.train if data.splits else None
    smallest = int(classes.counts.min()) if classes else 0
    if data.splits and "shots" not in choices:
        settings["shots"] = max(1, min(settings["shots"], int(data.splits.all.counts.min()) // 2))
    wanted = {f"train_{name}": settings[name] for name in ("ways", "shots")}
    settings |= {name: max(settings[name], least) for name, least in wanted.items() if not choices.get(name)}
    if classes is not None:
        limits = {"train_ways": len(classes), "train_shots": smallest - 1}
        for name in wanted.keys() - choices.keys():
            settings[name] = max(wanted[name], min(settings[name], limits[name]))
        if "queries" not in choices:
            settings["queries"] = max(1, min(settings["queries"], smallest - settings["train_shots"]))
    return settings


def setup(settings: Settings) -> Setup:
    """The learner, tasks and optimizer of resolved settings. Mistakes surface here, before any training."""
    if missing_pretraining(settings):
        raise InputError(f"{settings['method']} needs pretrained=RUN. `recipes.train` makes that run by itself.")
    method, data = method_named(settings["method"]), open_for_run(settings["data"], settings)
    ways, shots = settings["ways"], settings["shots"]
    tasks = data.tasks("train", settings["train_ways"], settings["train_shots"], settings["queries"])
    validates = data.splits is None or len(data.splits.val) >= (1 if settings["kind"] == REGRESSION else ways)
    return Setup(
        learner=method.learner(settings),
        tasks=hard_tasks(tasks) if settings.get("hard_tasks") else tasks,  # type: ignore[arg-type]
        optimizer=method.optimizer(settings),
        steps=settings["steps"],
        tasks_per_step=settings["tasks_per_step"],
        validation=held_out_tasks(settings, data, "val", ways, shots) if validates else None,
        validate_every=settings["validate_every"],
        validation_episodes=settings["validation_episodes"],
        key=jax.random.key(settings["seed"]),
    )


def missing_pretraining(settings: Settings) -> str | None:
    """The method that has to be trained first, unless there is no need or `pretrained` names its run."""
    return None if settings.get("pretrained") else method_named(settings["method"]).pretraining


def held_out_tasks(settings: Settings, data: Data, split: str, ways: int, shots: int, queries: Any = None) -> Tasks:
    # A transductive model has learned from the make-up of its query sets, so that must not change.
    return data.tasks(split, ways, shots, queries, settings["queries"] if settings["norm"] == "transductive" else None)


def lasting(settings: Settings) -> Settings:
    """What a run records, and must match on resuming. It may always take more steps."""
    return {name: value for name, value in settings.items() if name != "steps"}


def like(default: Any, value: Any, name: str) -> Any:
    """A choice, which may be text from the command line, as the type of its default."""
    try:
        if isinstance(default, bool):
            return {"true": True, "false": False}[str(value).lower()]
        value = type(default)(str(value))
        if isinstance(value, str) or 0 <= value < math.inf:
            return value
    except (KeyError, ValueError):
        pass
    kinds = {bool: "true or false", int: "a whole number, not below 0", float: "a number, not below 0"}
    raise InputError(f"{name} must be {kinds[type(default)]}; got {value!r}.")
