"""How the command line and the experiment scripts behave as programs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from metajax.errors import DivergenceError, InputError


@contextmanager
def program() -> Iterator[None]:
    """Use every core, keep compiled code between runs, and report a user's mistake as one message."""
    import jax

    from metajax.data.archives import cache_folder
    from metajax.training.devices import use_all_cores

    with suppress(InputError):  # called from a program that already uses JAX
        use_all_cores()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly
    except (InputError, DivergenceError, OSError) as error:
        raise click.ClickException(str(error)) from error
