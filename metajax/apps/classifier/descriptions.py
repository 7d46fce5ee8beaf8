"""What classes are called, or how the user describes them, as words for a backbone."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from metajax.core.errors import InputError, Problems
from metajax.data.inputs import table_files, texts
from metajax.data.inputs.columns import Columns, roles

Classes = Mapping[str, str] | Sequence[str] | str | PathLike[str]


def given(classes: Classes | None) -> dict[str, str]:
    """Each class's description, or "". From names, a mapping, or a table with the columns label and description."""
    if isinstance(classes, str | PathLike):
        if not table_files.is_table(path := Path(classes).expanduser()):
            raise InputError(f"{path} is no table of classes. Give a list of names, or a table with a label column.")
        table = table_files.read(path)
        described = [name for name in table.cells if name.casefold() == "description"]
        with Problems(*table.problems):
            label = roles(table, Columns(text=described)).label
        if len(table.cells) > 1 and not described:
            raise InputError(f"{table} has no column named description.")
        words = table.text(described[0]).to_pylist() if described else [""] * len(table)
        pairs = list(zip(table.names(label).tolist(), words, strict=True))
    else:
        pairs = list(classes.items()) if isinstance(classes, Mapping) else [(name, "") for name in classes or ()]
    found: dict[str, str] = {}
    for name, description in pairs:
        if found.setdefault(str(name), description or "") != (description or ""):
            raise InputError(f"The class {name!r} has two descriptions.")
    return found


def in_words(names: Sequence[str], descriptions: Mapping[str, str]) -> list[str]:
    """The description, or else the name as it would be spoken. It is "" if that has no letter, such as 007."""
    if unknown := sorted(descriptions.keys() - set(names)):
        raise InputError(
            f"The class {unknown[0]!r} is described, but has no example. Give it one, or give no class any."
        )
    words = (descriptions.get(name) or texts.spoken(name) for name in names)
    return [each if any(map(str.isalpha, each)) else "" for each in words]
