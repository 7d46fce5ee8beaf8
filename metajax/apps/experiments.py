"""Reproducing a paper: its rows, the files that hold their results, and the command of its script."""

import json
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax

from metajax import runs as recipes
from metajax.apps.console import program
from metajax.core import storage
from metajax.core.errors import InputError
from metajax.core.learner import Learner, given
from metajax.core.metrics import decimals, standard
from metajax.core.sources import Tasks
from metajax.core.tabulate import as_markdown
from metajax.training import hosts
from metajax.training.evaluate import evaluate
from metajax.training.folder import versions
from metajax.training.score import Score
from metajax.training.setup import Setup
from metajax.training.train import Run

TEST_SEED = 2017


class Trial(NamedTuple):
    """What a row runs with: the script's options, and a record of the training that it does."""

    runs: Path
    steps: int | None
    max_minutes: float | None
    episodes: int | None
    seed: int
    trained: list[Run]
    notes: dict[str, Any]  # JSON values that the row adds to its results file, such as a curve

    def train(self, name: str, setup: Setup, **options: Any) -> Run:
        """Train, or resume, the model of that name. Rows that use one name share a model."""
        folder = self.runs / f"{name}-seed{self.seed}"
        setup = setup._replace(steps=self.steps or setup.steps, key=jax.random.key(self.seed))
        self.trained.append(setup.train(folder=folder, max_minutes=self.max_minutes, **options))
        return self.trained[-1]

    def recipe(self, method: str, data: str, **choices: Any) -> recipes.Trained:
        """Train as the command line does, with any `choices`. Rows that make the same ones share a model."""
        spec = recipes.resolve(method, data, seed=self.seed, **choices)
        setup, name = recipes.setup(spec), "-".join([method, data, *(f"{k}={v}" for k, v in choices.items())])
        run = self.train(name, setup, settings=recipes.lasting(spec))
        return recipes.Trained(setup.learner, run.params, run.state, spec, run.best_step)

    def test(self, learner: Learner, run: Run | recipes.Trained | None, tasks: Tasks, episodes: int = 1_000) -> Score:
        """The score on test episodes that are the same for every learner. An untrained one has no `run`."""
        key = jax.random.key(TEST_SEED)
        params, state = (run.params, run.state) if run else (learner.init(key, tasks.sample(key)), None)
        return evaluate(learner, params, tasks, self.episodes or episodes, key, state=state)

    def compare(self, score: Score, baseline: Score, name: str) -> None:
        """Record the paired difference from a baseline that was scored on the same episodes."""
        self.notes.setdefault("gain_over", {})[name] = _figures(score.minus(baseline))


class Row(NamedTuple):
    """One number of a paper. `published` accuracies are in percent."""

    measure: Callable[[Trial], Score]
    published: float | None = None
    paper_steps: int | None = None
    deviations: Sequence[str] = ()


@dataclass(frozen=True)
class Recipe:
    """A row that is a spec: the command line's `method` on `data` with `choices`, scored as `metajax eval` does.

    A method with one output for each way is trained at `ways` and `shots`. Any other has one model for them all.

    Attributes:
        test: other tasks to score it on.
        decays_with_steps: whether `--steps` shortens the decay of the rate too.
    """

    method: str
    data: str
    ways: int | None = None
    shots: int | None = None
    choices: Mapping[str, Any] = field(default_factory=dict)
    test: Callable[[], Tasks] | None = None
    decays_with_steps: bool = False

    def settings(self, steps: int | None = None) -> dict[str, Any]:
        episode = given(ways=self.ways, shots=self.shots) if recipes.METHODS[self.method].fixed_ways else {}
        return {**episode, **self.choices, **(given(steps=steps, decay_steps=steps) if self.decays_with_steps else {})}

    def __call__(self, trial: Trial) -> Score:
        trained = trial.recipe(self.method, self.data, **self.settings(trial.steps))
        if self.test:
            return trial.test(trained.learner, trained, self.test())
        return trained.evaluate(trial.episodes or 1_000, ways=self.ways, shots=self.shots)


def measure(row: Row, trial: Trial) -> dict[str, Any]:
    """Run a row, and return the contents of its results file."""
    began = time.monotonic()
    score = row.measure(trial)
    return {
        "metric": score.metric,
        "published": row.published,
        **_figures(score),
        "episodes": len(score.values),
        "transductive": score.transductive,
        "steps": sum(run.step for run in trial.trained),
        "paper_steps": row.paper_steps,
        "seed": trial.seed,
        "hardware": hardware(),
        "versions": versions(),
        # A resumed run also counts its earlier sittings.
        "wall_seconds": round(max(time.monotonic() - began, sum(run.seconds for run in trial.trained)), 1),
        "deviations": list(row.deviations),
        **trial.notes,
    }


def _figures(score: Score) -> dict[str, float]:
    unit = 100 if score.meaning.percent else 1
    digits = 4 if score.meaning.percent else decimals(score.mean, 4)
    return {"measured": round(unit * score.mean, digits), "ci95": round(unit * score.ci95, digits)}


def table(rows: Mapping[str, Row], results: Path, yours: Mapping[str, list[Any]] | None = None) -> str:
    """Markdown: each row's published number beside its recorded result, and beside the user's own results."""
    lines = [
        [
            "row",
            "published",
            "measured",
            *["yours"] * bool(yours),
            "queries",
            "steps",
            "minutes",
            "hardware",
            "deviations",
        ]
    ]
    for name, row in rows.items():
        cells, file = ["not run", "", "", "", "", ""], results / f"{name}.json"
        if file.exists():
            result = json.loads(file.read_bytes())
            share = f" of {row.paper_steps:,} ({result['steps'] / row.paper_steps:.0%})" if row.paper_steps else ""
            cells = [
                _shown(result),
                "transductive" if result["transductive"] else "inductive",
                f"{result['steps']:,}{share}",
                f"{result['wall_seconds'] / 60:.1f}",
                result["hardware"],
                "; ".join(result["deviations"]),
            ]
        if yours:
            own = (f"{_shown(each)} (seed {each['seed']}, {each['steps']:,} steps)" for each in yours.get(name, ()))
            cells.insert(1, "; ".join(own))
        lines.append([name, str(row.published or ""), *cells])
    return as_markdown(lines)


def _shown(result: Mapping[str, Any]) -> str:
    unit, digits = (
        ("%", 2) if standard(result["metric"]).percent else (f" {result['metric']}", decimals(result["measured"]))
    )
    gains = [
        f" ({gain['measured']:+.{digits}f} ± {gain['ci95']:.{digits}f} over {baseline})"
        for baseline, gain in result.get("gain_over", {}).items()
    ]
    gains += [f"; {name} {value}" for name, value in result.get("also", {}).items()]
    return f"{result['measured']:.{digits}f} ± {result['ci95']:.{digits}f}{unit}" + "".join(gains)


def falls_short(result: Mapping[str, Any]) -> bool:
    """By over two points of accuracy, or by over a tenth of a loss or a return."""
    published, measured, metric = result["published"], result["measured"], standard(result["metric"])
    if not published:
        return False
    shortfall = published - measured if metric.higher_is_better else measured - published
    return shortfall > (2 if metric.percent else abs(published) / 10)


def hardware() -> str:
    device = jax.devices()[0]
    kind = f"{platform.machine()} CPU core" if device.platform == "cpu" else device.device_kind
    return f"{jax.device_count()} x {kind}"


def main(
    script: str, rows: Mapping[str, Row], figures: Callable[[dict[str, Any]], dict[str, Any]] | None = None
) -> None:
    """The command line of the script at that path. `figures` turns results by row into figures by name."""
    paper, count = Path(script).stem, click.IntRange(min=1)
    recorded = Path(script).parent / "results" / paper

    @click.command(help="Run the named rows, and print the table. Every row runs for 'all', or for a budget alone.")
    @click.argument("names", nargs=-1, metavar="[ROW]...", type=click.Choice([*rows, "all"]))
    @click.option("--steps", type=count, help="Outer steps, in place of the row's schedule.")
    @click.option("--max-minutes", type=click.FloatRange(min=0), help="Training time for each model.")
    @click.option("--episodes", type=count, help="Test episodes, in place of the row's.")
    @click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0)
    @click.option("--runs", type=Path, default=Path("runs"), help="Where models are kept and resumed.")
    @click.option("--results", type=Path, help="Where your results go.  [default: results, in the folder of --runs]")
    @click.option("--record", is_flag=True, help="Make them the project's recorded results.")
    @click.option("--spec", is_flag=True, help="Print a row's spec, for `metajax train --spec`, and run nothing.")
    def command(
        names: tuple[str, ...], runs: Path, results: Path | None, record: bool, spec: bool, **options: Any
    ) -> None:
        every = "all" in names or (not names and (options["steps"] or options["max_minutes"]))
        own = recorded if record else (results or runs / "results") / paper
        with program():
            if spec:
                return _print_spec([rows[name] for name in names if name in rows], options["seed"])
            if (own.resolve() == recorded.resolve()) != record or (record and options["seed"]):
                raise InputError(f"{recorded} holds the recorded results. Only --record writes there, with seed 0.")
            for name in rows if every else names:
                click.echo(f"{paper} {name}", err=True)
                try:
                    result = measure(rows[name], Trial(runs / paper, trained=[], notes={}, **options))
                except InputError as error:
                    if not every:
                        raise
                    click.echo(f"Not run: {error}", err=True)  # most often, its data is not at hand
                else:
                    _keep(result, own / f"{name}{_seed_suffix(options['seed'])}.json")
            stored = {file.stem: json.loads(file.read_bytes()) for file in sorted(own.glob("*.json"))}
            suffix = _seed_suffix(options["seed"])
            of_seed = {name: stored[name + suffix] for name in rows if name + suffix in stored}
            if figures and of_seed and hosts.is_first() and (names or every):
                for name, figure in figures(of_seed).items():
                    figure.savefig(own / f"{name}{suffix}.png", dpi=80)
        yours: dict[str, list[Any]] = {}
        for stem, result in () if record else stored.items():
            yours.setdefault(stem.removesuffix(_seed_suffix(result["seed"])), []).append(result)
        return click.echo(table(rows, recorded, yours))

    command()


def _seed_suffix(seed: int) -> str:
    return f"-seed{seed}" if seed else ""


def _print_spec(rows: list[Row], seed: int) -> None:
    if len(rows) != 1 or not isinstance(recipe := rows[0].measure, Recipe):
        raise InputError("Name one row that is a spec. Rows with a network or a protocol of their own are not.")
    spec = recipes.resolve(recipe.method, recipe.data, seed=seed, **recipe.settings())
    click.echo(json.dumps(spec.choices(), indent=2))


def _keep(result: dict[str, Any], file: Path) -> None:
    """A quick trial must not replace hours of work."""
    if not hosts.is_first():
        return
    earlier = json.loads(file.read_bytes()) if file.exists() else result
    if any(result[effort] < earlier[effort] for effort in ("steps", "episodes")):
        click.echo(f"{result['metric']} {result['measured']} after {result['steps']} steps.")
        click.echo(f"{file} holds a longer run and is kept; delete it, or pass --results, to keep this one.")
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    storage.write_json(file, result)
