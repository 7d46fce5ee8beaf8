"""The `metajax` command. JAX is imported inside each command, so that help is instant."""

import json
from pathlib import Path
from typing import Any

import click

import metajax as mj
from metajax.console import program

COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**32 - 1)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="metajax")
def main() -> None:
    """Fast meta-learning and few-shot learning in JAX."""


@main.command()
@click.option("--method", help="See `metajax list`.")
@click.option("--data", help="A name from `metajax list`, tfds:NAME, or a folder of classes.")
@click.option("--out", required=True, type=Path, metavar="RUN", help="The run folder; an existing one resumes.")
@click.option("--ways", type=COUNT, help="Classes in an episode.  [default: 5]")
@click.option("--shots", type=COUNT, help="Support examples of each class.  [default: 1; 10 for regression]")
@click.option("--steps", type=COUNT, help="Train up to this outer step.")
@click.option("--seed", type=SEED, help="[default: 0]")
@click.option("--norm", help="Statistics for the queries: support (the default), running or transductive.")
@click.option("--max-minutes", type=click.FloatRange(min=0), help="Save and stop after this long.")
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
@click.option("--episodes", type=COUNT, default=1_000)
@click.option("--data", help="Another data set than the run's.")
@click.option("--split", type=click.Choice(["train", "val", "test", "all"]), default="test")
@click.option("--ways", type=COUNT)
@click.option("--shots", type=COUNT)
@click.option("--queries", type=COUNT, help="For each class.")
@click.option("--seed", type=SEED, default=0, help="Which episodes to draw.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate(run: Path, as_json: bool, **options: Any) -> None:
    """Score a run's best weights on classes that it has not seen."""
    with program():
        score = mj.recipes.open_run(run).evaluate(**options)
    fields = {"ci95": score.ci95, "episodes": len(score.values), "transductive": score.transductive}
    click.echo(json.dumps({score.metric: score.mean, **fields}) if as_json else str(score))


@main.command("list")
@click.argument("method", required=False)
def list_names(method: str | None) -> None:
    """Show the methods and data sets, or one METHOD's default settings."""
    with program():
        from metajax.data.catalogue import CATALOGUE
        from metajax.recipes.methods import method_named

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
                },
            }
    formatter = click.HelpFormatter()
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(list(rows.items()))
    click.echo(formatter.getvalue(), nl=False)
