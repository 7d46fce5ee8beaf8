"""The commands `fit`, `predict` and `score`. JAX is imported inside each, so that help is instant."""

from pathlib import Path
from typing import Any

import click

import metajax as mj
from metajax.apps.options import COLUMNS, GROUP, LABEL, SHARE, SHEET, running
from metajax.core.errors import InputError
from metajax.core.tabulate import counted, printable

MOVED = click.option("--backbone", type=Path, metavar="FOLDER", help="Where the classifier's backbone has moved to.")


@click.command()
@click.argument("support", type=Path, required=False)
@click.option("--out", required=True, type=Path, metavar="FILE", help="The classifier, as one safetensors file.")
@click.option(
    "--backbone", metavar="NAME", help="On Hugging Face, or a folder.  [default: DINOv2, or for texts MiniLM]"
)
@click.option("--class", "named", multiple=True, metavar="NAME[=WORDS]", help="A class, and a description of it.")
@click.option("--classes", type=Path, metavar="TABLE", help="The same, in the columns label and description.")
@click.option("--fine-tune", is_flag=True, help="First train adapters in the backbone, which takes minutes.")
@click.option("--run", type=Path, help="Adapt a trained run, in place of a backbone.")
@click.option("--validation", type=Path, help="Other classes to calibrate on, if each has one picture.")
@COLUMNS
@click.option("--embeddings", is_flag=True, help="The table's rows are embeddings of your own.")
@click.option(
    "--priors",
    type=click.Choice(["observed", "equal"]),
    help="How common the classes are.  [default: observed for tables and texts, equal for pictures]",
)
@click.option("--keep-examples", is_flag=True, help="Put the examples in the file, so that more can be added.")
@click.option("--add-to", type=Path, metavar="FILE", help="A classifier that has kept its examples.")
@click.option("--with-backbone", is_flag=True, help="Put the backbone in the file, for a machine with no network.")
def fit(
    support: Path | None, out: Path, named: tuple[str, ...], add_to: Path | None, with_backbone: bool, **choices: Any
) -> None:
    """Make a classifier from labelled pictures or texts, from a table, or from the names of classes alone."""
    if named and choices["classes"]:
        raise click.UsageError("Give the classes either with --class or with --classes.")
    choices["classes"] = choices["classes"] or dict(each.partition("=")[::2] for each in named)
    with running():
        from metajax.apps.classifier.files import require_replaceable
        from metajax.apps.classifier.report import shown

        require_replaceable(out)
        roles = {name: choices.pop(name) or "" for name in mj.data.Columns._fields if name in choices}
        earlier = mj.load_classifier(add_to, choices.pop("backbone")) if add_to else None
        classifier = mj.fit(support, columns=mj.data.Columns.parsed(**roles), add_to=earlier, **choices)
        classifier.save(out, with_backbone=with_backbone)
    count = len(classifier.examples.y) if classifier.examples else 0
    kind = ("task", "tasks") if classifier.is_regression else ("class", "classes")
    sizes = f"{counted(len(classifier.names), *kind)}, {counted(count, 'example')}"
    click.echo(f"{printable(str(out))}: {sizes}")
    for name, score in classifier.scores.items():
        click.echo(f"{name} accuracy {shown(score)}")


@click.command()
@click.argument("file", type=Path)
@click.argument("inputs", nargs=-1, type=Path)
@click.option("--string", "strings", multiple=True, metavar="TEXT", help="A text to classify.")
@click.option("--json", "form", flag_value="json", help="Print one JSON object a line.")
@click.option("--csv", "form", flag_value="csv", help="Print a table, with a column for each class.")
@click.option("--reject", is_flag=True, help='Answer "none of these" to an unfamiliar input.')
@click.option("--reject-rate", type=SHARE, help="The same, for this share of known classes' inputs.  [default: 0.05]")
@click.option("--coverage", type=SHARE, help="Also give a set of classes, which has the right one this often.")
@click.option("--picture", type=Path, metavar="FILE.png", help="Draw each input beside its nearest examples.")
@SHEET
@MOVED
def predict(
    file: Path,
    inputs: tuple[Path, ...],
    strings: tuple[str, ...],
    form: str | None,
    reject: bool,
    reject_rate: float | None,
    coverage: float | None,
    picture: Path | None,
    sheet: str | None,
    backbone: Path | None,
) -> None:
    """Classify pictures, .txt files, folders of them, or the rows of tables, with a FILE that fit wrote."""
    if not (inputs or strings):
        raise click.UsageError("Give files or folders to classify, or a text with --string.")
    with running():
        from metajax.apps.classifier import output

        if picture:
            output.require_sheet_path(picture)
        classifier = mj.load_classifier(file, backbone)
        if strings and not classifier.takes_texts:
            raise InputError(f"{file} does not classify texts, so it takes no --string.")
        encoded = classifier.encode([*inputs, *strings], sheet or "", thumbnails=bool(picture))
        for rows in classifier.blocks(encoded):
            predictions = classifier.predict_encoded(encoded.part(rows), reject_rate or reject, coverage)
            click.echo(output.as_text(predictions, form, header=rows.start == 0))
        if picture:
            predictions = classifier.predict_encoded(encoded, reject_rate or reject)
            output.save_sheet(mj.classifier.contact_sheet(classifier, encoded, predictions), picture)


@click.command()
@click.argument("files", nargs=-1, required=True, type=Path, metavar="FILE [OTHER]")
@click.argument("labelled", type=Path)
@click.option("--picture", type=Path, metavar="FILE.png", help="Draw the confusion matrix.")
@LABEL
@GROUP
@SHEET
@MOVED
def score(files: tuple[Path, ...], labelled: Path, picture: Path | None, backbone: Path | None, **roles: Any) -> None:
    """Score a classifier on LABELLED examples, or with an OTHER one, give their paired difference too."""
    if len(files) > 2:
        raise click.UsageError("Give one or two classifiers, and then the labelled examples.")
    with running():
        from metajax.apps.classifier import output
        from metajax.apps.classifier.report import shown

        if picture:
            output.require_sheet_path(picture)
        columns = mj.data.Columns.parsed(**{name: value or "" for name, value in roles.items()})
        report, *others = (mj.load_classifier(file, backbone).report(labelled, columns=columns) for file in files)
        click.echo(str(report))
        for other in others:
            first, second = (printable(str(file)) for file in files)
            gain, half = (100 * each for each in report.minus(other))
            click.echo(f"\n{second}: accuracy {shown(other.accuracy)}")
            click.echo(f"{first} minus {second}: {gain:+.1f} ± {half:.1f} points (95%, paired)")
        if picture:
            output.save_sheet(mj.classifier.confusion_matrix(report), picture)
