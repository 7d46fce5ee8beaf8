"""How the command line and the experiment scripts behave as programs."""

import gc
import importlib
import io
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from metajax.core.errors import DivergenceError, InputError
from metajax.core.tabulate import printable

MOST_PIXELS = 500_000_000  # above any camera's; Pillow's own limit is below some phones'
MOST_COMPILED_BYTES = 2**30


@contextmanager
def program(imports: Sequence[str] = ()) -> Iterator[None]:
    """Use every core and host, keep compiled code between runs, and report a user's mistake as one message.

    Args:
        imports: the user's own files or modules, which define methods.
    """
    gc.set_threshold(200_000)  # importing and tracing make many objects and little garbage
    import jax
    from PIL import Image

    from metajax.core.cache_folder import cache_folder, trim
    from metajax.training import hosts
    from metajax.training.devices import use_all_cores

    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it refuses at twice this
    with suppress(InputError):  # called from a program that already uses JAX
        use_all_cores()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        compiled = cache_folder() / "compiled"
        trim(compiled.glob("*"), MOST_COMPILED_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(compiled))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    try:
        hosts.join_hosts()
        if jax.distributed.is_initialized() and not hosts.is_first():
            sys.stdout = io.StringIO()  # every host has the same results, and the first prints them
        with warnings.catch_warnings(), _saying():
            warnings.showwarning = _show_warning
            for name in imports:
                _import(name)
            yield
    except BrokenPipeError:
        raise  # click ends quietly
    except Exception as error:
        expected = isinstance(error, InputError | DivergenceError | OSError)
        if jax.distributed.is_initialized():  # an orderly exit would wait for hosts that wait for this one
            lost = (
                "" if expected else f"{traceback.format_exc()}If another host has stopped, start all again to resume."
            )
            click.ClickException(lost or _plain(error)).show()
            os._exit(1)
        if expected:
            raise click.ClickException(_plain(error)) from error
        raise


class _Notes(logging.Handler):
    """Each line once, though a command may read its data several times."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (line := printable(record.getMessage())) not in self.said:
            self.said.add(line)
            click.echo(line, err=True)


@contextmanager
def _saying() -> Iterator[None]:
    """Print what is made of the user's files."""
    log, notes = logging.getLogger("metajax"), _Notes()
    level, propagates = log.level, log.propagate
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(notes)
        log.setLevel(level)
        log.propagate = propagates


def _plain(message: object) -> str:
    """It may quote a file's name, which must not steer the terminal."""
    return "\n".join(map(printable, str(message).split("\n")))


def _import(name: str) -> None:
    if name.endswith(".py"):
        if not (file := Path(name).resolve()).is_file():
            raise InputError(f"There is no file {name} to import.")
        sys.path.insert(0, str(file.parent))
        name = file.stem
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"{name} cannot be imported: {error}.") from error


def _show_warning(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
    """One plain line. JAX never replaces a compiled program that it cannot read, so that is deleted."""
    from metajax.core.cache_folder import cache_folder, remove

    if damaged := re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", str(message)):
        for file in (cache_folder() / "compiled").glob(f"{damaged[1]}-*"):
            remove(file)
    else:
        click.echo(f"Warning: {_plain(message)}", err=True)
