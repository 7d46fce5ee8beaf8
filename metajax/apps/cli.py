"""The `metajax` command. JAX is imported inside each command, so that help is instant."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import metajax as mj
from metajax.apps.console import program
from metajax.core import tabulate

COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**32 - 1)


def options(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    return lambda command: functools.reduce(lambda command, option: option(command), reversed(decorators), command)


COLUMNS = options(
    click.option("--label", metavar="COLUMN", help="A CSV file's classes or targets.  [default: label]"),
    click.option("--task", metavar="COLUMN", help="Its tasks, which make it a regression.  [default: task]"),
    click.option("--group", metavar="COLUMN", help="Its patients or videos, say.  [default: group]"),
    click.option("--ignore", metavar="COLUMN,...", help="Its columns that are not features."),
)
EPISODES = options(
    click.option("--episodes", type=COUNT, default=1_000),
    click.option("--data", help="Another data set than the run's."),
    click.option("--split", type=click.Choice(["train", "val", "test", "all"]), default="test"),
    click.option("--ways", type=COUNT),
    click.option("--shots", type=COUNT),
    click.option("--queries", type=COUNT, help="For each class."),
    click.option("--seed", type=SEED, default=0, help="Which episodes to draw."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="metajax")
def main() -> None:
    """Fast meta-learning and few-shot learning in JAX."""


@main.command()
@click.option("--method", help="See `metajax list`.")
@click.option("--data", help="A name from `metajax list`, tfds:NAME, a folder of classes or a CSV file.")
@click.option("--out", required=True, type=Path, metavar="RUN", help="The run folder; an existing one resumes.")
@click.option("--ways", type=COUNT, help="Classes in an episode.  [default: 5]")
@click.option("--shots", type=COUNT, help="Support examples of each class.  [default: 1; 10 for regression]")
@click.option("--steps", type=COUNT, help="Train up to this outer step.")
@click.option("--seed", type=SEED, help="[default: 0]")
@click.option("--norm", help="Statistics for the queries: support (the default), running or transductive.")
@click.option("--max-minutes", type=click.FloatRange(min=0), help="Save and stop after this long.")
@COLUMNS
@click.option("--set", "extra", multiple=True, metavar="NAME=VALUE", help="Any setting of `metajax list METHOD`.")
def train(out: Path, max_minutes: float | None, extra: tuple[str, ...], **choices: Any) -> None:
    """Meta-train a method, keeping the weights that score best on validation classes."""
    for name, _, value in (item.partition("=") for item in extra):
        if not value or name in ("out", "max_minutes", "progress_bar"):
            raise click.BadParameter(f"expected a setting as NAME=VALUE, not {name!r}.", param_hint="--set")
        choices[name.replace("-", "_")] = value
    with program():
        run = mj.recipes.train(out, max_minutes=max_minutes, progress_bar=True, **choices)
    scores = [
        f"validation {name.removeprefix('val_')} {value:.4f}"
        for line in run.history
        for name, value in line.items()
        if line["step"] == run.best_step and name.startswith("val_")
    ]
    click.echo(f"{out}: {run.step} steps; kept step {run.best_step} ({', '.join(scores) or 'no validation classes'})")


@main.command("eval")
@click.argument("run", type=Path)
@EPISODES
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate(run: Path, as_json: bool, **choices: Any) -> None:
    """Score a run's best weights on classes that it has not seen."""
    with program():
        score = mj.recipes.open_run(run).evaluate(**choices)
    fields = {"ci95": score.ci95, "episodes": len(score.values), "transductive": score.transductive}
    click.echo(json.dumps({score.metric: score.mean, **fields}) if as_json else str(score))


@main.command()
@click.argument("support", type=Path)
@click.option("--out", required=True, type=Path, metavar="FILE", help="The classifier, as one safetensors file.")
@click.option("--backbone", metavar="NAME", help="On Hugging Face, or a folder.  [default: facebook/dinov2-small]")
@click.option("--run", type=Path, help="Adapt a trained run, in place of a backbone.")
@click.option("--validation", type=Path, help="A folder of other classes, to calibrate on.")
@COLUMNS
def fit(support: Path, out: Path, label: str, task: str, group: str, ignore: str, **choices: Any) -> None:
    """Make a classifier from a folder of pictures for each class, or from a CSV file."""
    with program():
        from metajax.apps.classifier.classifier import require_replaceable

        require_replaceable(out)
        columns = mj.data.Columns(label or "", task or "", group or "", mj.data.Columns.listed(ignore or ""))
        classifier = mj.fit(support, columns=columns, **choices)
        classifier.save(out)
    kind = "classes" if classifier.examples.targets is None else "tasks"
    click.echo(f"{out}: {len(classifier.names)} {kind}, {len(classifier.examples.y)} examples")
    for name, score in classifier.scores.items():
        click.echo(f"{name} accuracy {score['accuracy']:.1%} ({score['examples']} examples)")


@main.command()
@click.argument("file", type=Path)
@click.argument("inputs", nargs=-1, required=True, type=Path)
@click.option("--json", "form", flag_value="json", help="Print one JSON object a line.")
@click.option("--csv", "form", flag_value="csv", help="Print a table, with a column for each class.")
@click.option("--reject", is_flag=True, help='Answer "none of these" to an unfamiliar picture.')
@click.option("--picture", type=Path, metavar="FILE.png", help="Draw each input beside its nearest examples.")
def predict(file: Path, inputs: tuple[Path, ...], form: str | None, reject: bool, picture: Path | None) -> None:
    """Classify pictures, folders of them, or the rows of CSV files, with a FILE that fit wrote."""
    with program():
        from metajax.apps.classifier import output

        if picture:
            output.require_sheet_path(picture)
        classifier = mj.load_classifier(file)
        predictions = classifier.predict_encoded(encoded := classifier.encode(inputs), reject)
        click.echo(output.as_text(predictions, form))
        if picture:
            output.save_sheet(mj.classifier.contact_sheet(classifier, encoded, predictions), picture)


@main.command()
@click.argument("runs", nargs=-1, required=True, type=Path, metavar="RUN...")
@EPISODES
@click.option("--format", "form", type=click.Choice(list(tabulate.FORMATS)), default="markdown")
def compare(runs: tuple[Path, ...], form: str, **choices: Any) -> None:
    """Score runs on the same episodes, against the first. Those that differ only in seed share a row."""
    with program():
        from metajax.runs.compare import as_rows

        click.echo(tabulate.FORMATS[form](as_rows(mj.recipes.compare(runs, **choices))))


@main.command()
@click.argument("run", type=Path)
def audit(run: Path) -> None:
    """Look for leaks and wrong gradients in a run's learner and data. It exits with 1 if it finds any."""
    with program():
        report = mj.recipes.open_run(run).audit()
    click.echo(str(report))
    raise SystemExit(1 if report.failed else 0)


@main.command()
@click.argument("run", type=Path)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1; 0 is any free one.")
def demo(run: Path, port: int) -> None:
    """Serve a page on which you draw classes, and watch a run tell them apart."""
    with program():
        from metajax.apps.demo import serve

        serve(run, port)


@main.command("list")
@click.argument("method", required=False)
def list_names(method: str | None) -> None:
    """Show the methods and data sets, or one METHOD's default settings."""
    with program():
        from metajax.data.benchmarks.catalogue import CATALOGUE
        from metajax.runs.methods import method_named

        if method:
            sections = {
                f"Defaults for {kind}": {name: str(value) for name, value in sorted(settings.items())}
                for kind, settings in method_named(method).defaults.items()
            }
        else:
            sections = {
                "Methods": {name: method.summary for name, method in mj.recipes.METHODS.items()},
                "Data": {
                    "sinusoid": "regression on sine waves; no download",
                    **{name: entry.summary for name, entry in CATALOGUE.items()},
                    "tfds:NAME": "any labelled set of tensorflow-datasets",
                    "PATH": "a folder or zip file, with a folder of pictures for each class",
                    "FILE.csv": "a row for each example, with a label column, or a task and a target column",
                },
            }
    formatter = click.HelpFormatter()
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(list(rows.items()))
    click.echo(formatter.getvalue(), nl=False)
