"""Rows of text as a table. Whatever a user named a class or a run stays plain text in each format."""

import csv
import io
import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str | float]]  # the first is the header
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # within a word, an underscore is plain
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


def printable(cell: str | float) -> str:
    """Control characters are spelt out, so they neither start a line nor steer a terminal."""
    text = str(cell)
    return text if text.isprintable() else CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some_of(names: Sequence[object], most: int = 12) -> str:
    """The first few names, and how many follow."""
    return ", ".join(map(printable, map(str, names[:most]))) + f" and {len(names) - most:,} more" * (len(names) > most)


def as_csv(rows: Rows) -> str:
    def guarded(cell: str | float) -> str | float:
        """A spreadsheet would run text that starts like a formula."""
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(cell)) if isinstance(cell, str) else cell

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([map(guarded, row) for row in rows])
    return text.getvalue().rstrip("\n")


def as_markdown(rows: Rows) -> str:
    lines = [[MARKDOWN.sub(r"\\\g<0>", printable(cell)) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def latex_text(cell: str | float) -> str:
    return printable(cell).translate(str.maketrans(LATEX))


FORMATS = {"markdown": as_markdown, "csv": as_csv}
