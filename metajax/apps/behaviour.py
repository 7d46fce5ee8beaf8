"""The figure of how an agent adapts."""

from pathlib import Path

import jax
import numpy as np
from jax import Array
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from metajax.core.errors import InputError, require_at_least
from metajax.core.learner import Learner
from metajax.core.types import Tree
from metajax.data.environments.family import Environments, require_environments
from metajax.methods.reinforcement.agent import Agent, Behaviour
from metajax.runs.trained import Trained
from metajax.training.curves import grid
from metajax.training.evaluate import evaluate

PATHS = 3  # for each stage


def behaviour(
    learner: Learner, params: Tree, tasks: Environments, key: Array, episodes: int = 200, panels: int = 2
) -> Figure:
    """An agent's mean return as it adapts, over `episodes` tasks, and what it does in `panels` single ones.

    Where the tasks declare a `goal`, those panels show its paths at each stage. Otherwise they show its returns.
    """
    if not (isinstance(learner, Agent) and learner.behave):
        raise InputError("Only a learner of reinforcement learning, such as maml_rl or rl2, has behaviour to plot.")
    require_environments(tasks)
    require_at_least(0, panels=panels)
    score, figure, behave = evaluate(learner, params, tasks, episodes, key), grid(1 + panels), jax.jit(learner.behave)
    stages = [score._replace(values=values) for values in score.details["returns"].T]
    overall, *others = figure.axes
    overall.errorbar(range(len(stages)), [s.mean for s in stages], [s.ci95 for s in stages], marker="o")
    _label_curve(overall, f"mean of {episodes:,} tasks", learner)
    for axes, (task_key, own_key) in zip(others, jax.random.split(key, (panels, 2)), strict=True):
        task = tasks.sample(task_key)
        seen = behave(params, task, own_key)
        if tasks.goal:
            _draw_paths(axes, jax.device_get(seen), np.asarray(tasks.goal(task)), learner.stage)
        else:
            axes.plot(seen.returns(len(stages)), "o-")
            _label_curve(axes, "one task", learner)
    return figure


def save_behaviour(trained: Trained, file: Path, episodes: int, seed: int) -> None:
    """A run's `behaviour`, on the tasks that its score is of."""
    if not (tasks := trained.spec.environments):
        raise InputError(f"Only reinforcement learning has this plot, and the run is {trained.spec.method.name}.")
    if file.suffix.lower()[1:] not in (formats := Figure().canvas.get_supported_filetypes()):
        raise InputError(f"The plot's name must end in one of {', '.join(formats)}, and {file} does not.")
    behaviour(trained.learner, trained.params, tasks, jax.random.key(seed), episodes).savefig(file)


def _label_curve(axes: Axes, title: str, agent: Agent) -> None:
    axes.set(title=title, xlabel=f"{agent.stage} so far", ylabel="return of an episode")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_paths(axes: Axes, seen: Behaviour, goal: np.ndarray, unit: str) -> None:
    if np.shape(seen.observations)[2:] != (2,) or goal.shape != (2,):
        raise InputError("Tasks that declare a goal must have it, and each observation, as a point of two numbers.")
    last = int(seen.stages.max())
    for stage in range(last + 1):
        for repeat in range(min(PATHS, seen.stages.shape[1])):
            path = seen.observations[seen.stages[:, repeat] == stage, repeat]
            colour = colormaps["viridis"](0.9 * stage / max(last, 1))
            axes.plot(*path.T, color=colour, linewidth=0.7, alpha=0.8, label=None if repeat else str(stage))
    axes.plot(*goal, "r*", markersize=13)
    axes.set_title("one task, with its goal")
    axes.set_aspect("equal", adjustable="datalim")
    axes.legend(title=unit, fontsize="small", title_fontsize="small")
