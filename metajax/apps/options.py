"""What several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from metajax.apps.console import program

COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**32 - 1)
SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


def options(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    return lambda command: functools.reduce(lambda command, option: option(command), reversed(decorators), command)


LABEL = click.option("--label", metavar="COLUMN", help="A table's classes or targets.  [default: label]")
GROUP = click.option("--group", metavar="COLUMN", help="Its patients or videos, say.  [default: group]")
SHEET = click.option("--sheet", metavar="NAME", help="Of a workbook that has several.")
COLUMNS = options(
    LABEL,
    click.option("--task", metavar="COLUMN", help="Its tasks, which make it a regression.  [default: task]"),
    GROUP,
    click.option("--ignore", metavar="COLUMN,...", help="Its columns that are not features."),
    click.option("--categories", metavar="COLUMN,...", help="Its categories, whatever they look like."),
    click.option("--numbers", metavar="COLUMN,...", help="Its measurements, even if they look like row numbers."),
    click.option("--text", metavar="COLUMN,...", help="Its sentences or documents.  [default: text]"),
    SHEET,
)


def running() -> Any:
    return program(click.get_current_context().find_root().params["imports"])
