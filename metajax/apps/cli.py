"""The `metajax` command. JAX is imported inside each command, so that help is instant."""

import ast
import json
import runpy
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

import metajax as mj
from metajax.apps.classifier import commands
from metajax.apps.options import COLUMNS, COUNT, SEED, options, running
from metajax.core import tabulate
from metajax.core.errors import InputError

EPISODES = options(
    click.option("--episodes", type=COUNT, default=1_000),
    click.option("--data", help="Another data set than the run's."),
    click.option("--split", type=click.Choice(["train", "val", "test", "all"]), default="test"),
    click.option("--ways", type=COUNT),
    click.option("--shots", type=COUNT),
    click.option("--queries", type=COUNT, help="For each class."),
    click.option("--concentration", type=float, help="Share the queries unequally, by this Dirichlet. 2 is usual."),
    click.option("--absent", type=int, help="Share them unequally, and leave this many classes without any."),
    click.option("--seed", type=SEED, default=0, help="Which episodes to draw."),
    click.option("--new-classes", is_flag=True, help="Classes of --data are new, though named like training classes."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="metajax")
@click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="FILE.py",
    envvar="METAJAX_IMPORT",
    type=click.Path(),
    help="A file or module with your own methods.",
)
def main(imports: tuple[str, ...]) -> None:
    """Fast meta-learning and few-shot learning in JAX."""


for command in (commands.fit, commands.predict, commands.score):
    main.add_command(command)

SETTINGS = options(
    click.option("--method", help="See `metajax list`."),
    click.option("--data", help="A name from `metajax list`, tfds:NAME, a folder of classes or a table."),
    click.option("--ways", type=COUNT, help="Classes in an episode.  [default: 5]"),
    click.option("--shots", type=COUNT, help="Support examples of each class.  [default: 1; 10 for regression]"),
    click.option("--steps", type=COUNT, help="Train up to this outer step."),
    click.option("--seed", type=SEED, help="[default: 0]"),
    click.option("--norm", help="Statistics for the queries: support (the default), running or transductive."),
    click.option("--backbone", metavar="NAME", help="Start from a pretrained network, on Hugging Face or in a folder."),
    click.option("--tune", type=click.Choice(["lora", "frozen", "whole"]), help="What of it learns.  [default: lora]"),
    COLUMNS,
    click.option("--set", "extra", multiple=True, metavar="NAME=VALUE", help="Any setting of `metajax list METHOD`."),
    click.option("--spec", "file", type=Path, metavar="FILE", help="Settings as `metajax spec` prints them."),
)


def chosen(file: Path | None, extra: tuple[str, ...], **named: Any) -> dict[str, Any]:
    """The settings in a file, then in options, and then in --set. Later ones replace earlier."""
    try:
        choices = json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise InputError(f"{file} is not JSON, as `metajax spec` prints it ({error}).") from error
    if not isinstance(choices, dict):
        raise InputError(f"{file} must hold one JSON object of settings.")
    choices |= {name: value for name, value in named.items() if value is not None}
    for name, _, value in (item.partition("=") for item in extra):
        if not value:
            raise click.BadParameter(f"expected a setting as NAME=VALUE, not {name!r}.", param_hint="--set")
        choices[name.replace("-", "_")] = value
    if reserved := choices.keys() & {"out", "max_minutes", "progress_bar", "seeds", "over"}:
        raise InputError(f"{reserved.pop()} is no setting of a run.")
    return choices


@main.command()
@click.option("--out", required=True, type=Path, metavar="RUN", help="The run folder; an existing one resumes.")
@SETTINGS
@click.option("--max-minutes", type=click.FloatRange(min=0), help="Save and stop after this long.")
@click.option("--seeds", type=COUNT, help="Train this many seeds in one program, each in a folder inside RUN.")
@click.option("--sweep", metavar="NAME=A,B,...", help="Likewise for these values of a rate, such as outer_rate.")
def train(out: Path, max_minutes: float | None, seeds: int | None, sweep: str | None, **settings: Any) -> None:
    """Meta-train a method, keeping the weights that score best on validation classes."""
    name, _, values = (sweep or "").partition("=")
    if sweep is not None and not (name and values):
        raise click.BadParameter(f"expected values as NAME=A,B,..., not {sweep!r}.", param_hint="--sweep")
    with running():
        from metajax.runs.sweeping import folders_in
        from metajax.training.folder import RunFolder
        from metajax.training.hosts import is_first

        choices = {"max_minutes": max_minutes, "progress_bar": True, **chosen(**settings)}
        if seeds or sweep or folders_in(out):
            over = {name.replace("-", "_"): values.split(",")} if sweep else None
            runs = mj.recipes.sweep(out, seeds=seeds, over=over, **choices)  # type: ignore[arg-type]
            lines = [summary(folder.path, runs[point]) for point, folder in folders_in(out).items() if point in runs]
            stopped = "" if runs else "stopped in its pre-training"
        else:
            run = mj.recipes.train(out, **choices)
            lines, pretraining = [summary(out, run)], is_first() and not RunFolder(out).has_checkpoint()
            stopped = f"stopped at step {run.step} of its pre-training" * pretraining
    click.echo(f"{out}: {stopped}. Run `metajax train --out {out}` to go on." if stopped else "\n".join(lines))


def summary(out: Path, run: Any) -> str:
    from metajax.core.metrics import decimals

    scores = [
        f"validation {name.removeprefix('val_')} {value:.{decimals(value, 4)}f}"
        for line in run.history
        for name, value in line.items()
        if line["step"] == run.best_step and name.startswith("val_")
    ]
    return f"{out}: {run.step} steps; kept step {run.best_step} ({', '.join(scores) or 'no validation classes'})"


@main.command()
@click.argument("run", type=Path, required=False)
@SETTINGS
def spec(run: Path | None, **settings: Any) -> None:
    """Print every setting of a RUN, or of a new run, as a file for `train --spec`."""
    with running():
        from metajax.runs.record import read_spec
        from metajax.runs.training import spec_for
        from metajax.training.folder import RunFolder

        choices = chosen(**settings)
        found = read_spec(RunFolder(run)) if run else None
        if choices or not found:
            found = spec_for(None, **(found.choices() if found else {}) | choices)
        click.echo(json.dumps(found.choices(), indent=2))


@main.command(context_settings={"ignore_unknown_options": True, "help_option_names": []})
@click.argument("paper", required=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def reproduce(paper: str | None, arguments: tuple[str, ...]) -> None:
    """List the papers, or show a PAPER's table and run the rows that follow its name."""
    scripts = {file.stem: file for file in sorted(Path(str(files("metajax_papers"))).glob("[!_]*.py"))}
    if paper in scripts:
        sys.argv[1:] = arguments
        runpy.run_path(str(scripts[paper]), run_name="__main__")
        return
    if paper not in (None, "-h", "--help"):
        raise click.BadParameter(f"choose one of {', '.join(scripts)}.", param_hint="PAPER")
    summaries = (
        (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0] for file in scripts.values()
    )
    show({"Papers, for `metajax reproduce PAPER [ROW]...`": dict(zip(scripts, summaries, strict=True))})


@main.command("eval")
@click.argument("run", type=Path)
@EPISODES
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--plot", type=Path, metavar="FILE.png", help="In reinforcement learning, also draw the adaptation.")
def evaluate(run: Path, as_json: bool, plot: Path | None, **choices: Any) -> None:
    """Score a run's best weights on classes that it has not seen."""
    with running():
        trained = mj.recipes.open_run(run)
        if plot:
            from metajax.apps.behaviour import save_behaviour

            save_behaviour(trained, plot, choices["episodes"], choices["seed"])
        score = trained.evaluate(**choices)
    fields = {"ci95": score.ci95, "episodes": len(score.values), "transductive": score.transductive}
    click.echo(json.dumps({score.metric: score.mean, **fields}) if as_json else str(score))


@main.command()
@click.argument("runs", nargs=-1, required=True, type=Path, metavar="RUN...")
@EPISODES
@click.option("--format", "form", type=click.Choice([*tabulate.FORMATS, "latex"]), default="markdown")
def compare(runs: tuple[Path, ...], form: str, **choices: Any) -> None:
    """Score runs on the same episodes, against the first. Those that differ only in seed share a row."""
    with running():
        from metajax.runs.comparing import as_rows
        from metajax.runs.latex import as_paper_table

        entries = mj.recipes.compare(runs, **choices)
        click.echo(as_paper_table(entries) if form == "latex" else tabulate.FORMATS[form](as_rows(entries)))


@main.command()
@click.argument("run", type=Path)
@click.option("--data", help="Where the run's data is now.")
def audit(run: Path, data: str | None) -> None:
    """Look for leaks and wrong gradients in a run's learner and data. It exits with 1 if it finds any."""
    with running():
        report = mj.recipes.open_run(run).audit(data)
    click.echo(str(report))
    raise SystemExit(1 if report.failed else 0)


@main.command()
@click.argument("run", type=Path)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1; 0 is any free one.")
def demo(run: Path, port: int) -> None:
    """Serve a page on which you draw classes, and watch a run tell them apart."""
    with running():
        from metajax.apps.demo import serve

        serve(run, port)


@main.command("list")
@click.argument("method", required=False)
def list_names(method: str | None) -> None:
    """Show the methods and data sets, or one METHOD's default settings."""
    with running():
        from metajax.data.benchmarks.catalogue import CATALOGUE
        from metajax.data.environments.catalogue import ENVIRONMENTS
        from metajax.runs.methods import method_named
        from metajax.runs.spec import defaults

        if method:
            recipe = method_named(method)
            sections = {
                f"Defaults for {kind}": {name: str(value) for name, value in sorted(defaults(recipe, kind).items())}
                for kind in recipe.defaults
            }
        else:
            sections = {
                "Methods": {name: method.summary() for name, method in mj.recipes.METHODS.items()},
                "Data": {
                    "sinusoid": "regression on sine waves; no download",
                    **{name: entry.summary for name, entry in CATALOGUE.items()},
                    **{name: entry.summary for name, entry in ENVIRONMENTS.items()},
                    "tfds:NAME": "any labelled set of tensorflow-datasets",
                    "PATH": "a folder or zip file, with a folder of pictures for each class, or a table of labels",
                    "FILE.csv": "or .xlsx or .parquet: a row for each example, with a label, or a task and a target",
                },
            }
    show(sections)


def show(sections: dict[str, dict[str, str]]) -> None:
    formatter = click.HelpFormatter()
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(list(rows.items()))
    click.echo(formatter.getvalue(), nl=False)
