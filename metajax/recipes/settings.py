"""From a method's name, a data set's name and a few choices to a complete `Setup`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from metajax import data
from metajax.data import catalogue, images
from metajax.errors import InputError, require_at_least
from metajax.recipes.method import CHARACTERS, FEATURES, PHOTOS, REGRESSION, TEXT, Settings
from metajax.recipes.methods import method_named
from metajax.training.setup import Setup
from metajax.types import Tasks

SINUSOID = "sinusoid"
TEST_QUERIES = 5  # for each class, where the classes are large enough; more only narrows the interval
REGRESSION_TEST_QUERIES = 100


def resolve(method: str, data: str, **choices: Any) -> Settings:
    """Every setting of a run: the `choices` that are not None, and the method's defaults for the rest."""
    choices = {name: value for name, value in choices.items() if value is not None}
    recipe, data = method_named(method), absolute(data)
    kind, example_shape = _describe(data, choices.get("size"))
    defaults = recipe.defaults.get(kind)
    if defaults is None:
        raise InputError(f"{method} does not do {kind}, which is what {data} needs.")
    settings: Settings = {"ways": 5, "shots": 10 if kind == REGRESSION else 1, "seed": 0, "norm": "support", "size": 0}
    settings |= {"validate_every": 500, "validation_episodes": 500, "train_ways": 0, "train_shots": 0}
    settings |= {"decay_steps": defaults["steps"], **defaults}
    for name, value in choices.items():
        if name not in settings:
            raise InputError(f"{method} has no setting {name!r}. It has: {', '.join(sorted(settings))}.")
        settings[name] = like(settings[name], value, name)
    require_at_least(1, **{name: settings[name] for name in ("shots", "queries", "steps", "decay_steps")})
    require_at_least(2, ways=settings["ways"])
    if settings["train_ways"] not in (0, settings["ways"]) and recipe.fixed_ways:
        raise InputError(f"{method} has one output for each way, so train_ways cannot differ from ways.")

    # Training episodes are at least as large as the test's. Defaults, but not choices, shrink to fit the data.
    wanted = {f"train_{name}": settings[name] for name in ("ways", "shots")}
    settings |= {name: max(settings[name], least) for name, least in wanted.items() if not choices.get(name)}
    if kind != REGRESSION:
        classes = dataset(data, settings["size"]).train
        smallest = int(classes.counts.min()) if len(classes) else 0
        limits = {"train_ways": len(classes), "train_shots": smallest - 1}
        for name in wanted.keys() - choices.keys():
            settings[name] = max(wanted[name], min(settings[name], limits[name]))
        if "queries" not in choices:
            settings["queries"] = max(1, min(settings["queries"], smallest - settings["train_shots"]))
    return {"method": method, "data": data, "kind": kind, "example_shape": example_shape, **settings}


def setup(settings: Settings) -> Setup:
    """The learner, tasks and optimizer of resolved settings. Mistakes surface here, before any training."""
    method, name = method_named(settings["method"]), settings["data"]
    ways, shots = settings["ways"], settings["shots"]
    sizes = settings["train_ways"], settings["train_shots"], settings["queries"]
    validates = name == SINUSOID or len(dataset(name, settings["size"]).val) >= ways
    return Setup(
        learner=method.learner(settings),
        tasks=tasks(settings, name, "train", *sizes),
        optimizer=method.optimizer(settings),
        steps=settings["steps"],
        tasks_per_step=settings["tasks_per_step"],
        validation=tasks(settings, name, "val", ways, shots) if validates else None,
        validate_every=settings["validate_every"],
        validation_episodes=settings["validation_episodes"],
        key=jax.random.key(settings["seed"]),
    )


def tasks(settings: Settings, name: str, split: str, ways: int, shots: int, queries: int | None = None) -> Tasks:
    """Episodes from any data set, in the shape that the model of these settings takes."""
    if (name == SINUSOID) != (settings["kind"] == REGRESSION):
        raise InputError(f"A model for {settings['data']} cannot be used on {name}: only one is a regression.")
    if name == SINUSOID:
        return data.sinusoids(shots, queries or REGRESSION_TEST_QUERIES)
    shape = tuple(settings["example_shape"])
    foreign_pictures = name != settings["data"] and len(shape) == 3
    classes = getattr(dataset(name, shape[0] if foreign_pictures else settings["size"]), split)
    if foreign_pictures:
        classes = replace(classes, x=images.with_channels(classes.x, shape[-1]))
    if classes.x.shape[1:] != shape:
        raise InputError(f"The model takes examples of shape {shape}, but {name} has {classes.x.shape[1:]}.")
    # A transductive model has learned from the make-up of its query sets, so that must not change.
    usual = settings["queries"] if settings["norm"] == "transductive" else TEST_QUERIES
    queries = queries or max(1, min(usual, int(classes.counts.min(initial=usual + shots)) - shots))
    try:
        return data.episodes(classes, ways, shots, queries)
    except InputError as error:
        raise InputError(f"{name}, split {split}: {error}") from error


def absolute(name: str) -> str:
    """A path in a form that still holds when the run is opened from another folder."""
    path = Path(name).expanduser()
    return name if name == SINUSOID or catalogue.is_named(name) or not path.exists() else str(path.resolve())


def dataset(name: str, size: int) -> data.Dataset:
    """Size 0 is the set's usual one."""
    return data.load(name, size=size or None)


def _describe(name: str, size: Any) -> tuple[str, list[int]]:
    if name == SINUSOID:
        return REGRESSION, [1]
    shape = dataset(name, like(0, size or 0, "size")).all.x.shape[1:]
    if name == "ptb":
        return TEXT, list(shape)
    return FEATURES if len(shape) != 3 else CHARACTERS if shape[-1] == 1 else PHOTOS, list(shape)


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
