"""How the command line and the experiment scripts behave as programs."""

import gc
import io
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from metajax.core.errors import DivergenceError, InputError

MOST_PIXELS = 500_000_000  # above any camera's; Pillow's own limit is below some phones'


@contextmanager
def program() -> Iterator[None]:
    """Use every core and host, keep compiled code between runs, and report a user's mistake as one message."""
    gc.set_threshold(200_000)  # importing and tracing make many objects and little garbage
    import jax
    from PIL import Image

    from metajax.data.benchmarks.archives import cache_folder
    from metajax.training import hosts
    from metajax.training.devices import use_all_cores

    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it refuses at twice this
    with suppress(InputError):  # called from a program that already uses JAX
        use_all_cores()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    try:
        hosts.join_hosts()
        if jax.distributed.is_initialized() and not hosts.is_first():
            sys.stdout = io.StringIO()  # every host has the same results, and the first prints them
        yield
    except BrokenPipeError:
        raise  # click ends quietly
    except Exception as error:
        expected = isinstance(error, InputError | DivergenceError | OSError)
        if jax.distributed.is_initialized():  # an orderly exit would wait for hosts that wait for this one
            lost = (
                "" if expected else f"{traceback.format_exc()}If another host has stopped, start all again to resume."
            )
            click.ClickException(lost or str(error)).show()
            os._exit(1)
        if expected:
            raise click.ClickException(str(error)) from error
        raise
