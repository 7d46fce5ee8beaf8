"""Errors whose message is meant for the user. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

MOST_SHOWN = 50  # problems in one message


class InputError(ValueError):
    """Data, settings or files that cannot be used as they are."""


class DivergenceError(FloatingPointError):
    """A loss, gradient or prediction that is not finite."""


def require_at_least(minimum: int, **counts: int | None) -> None:
    """Refuse any of the named counts that is given and below `minimum`."""
    for name, count in counts.items():
        if count is not None and count < minimum:
            raise InputError(f"{name} must be at least {minimum}, not {count}.")


@contextmanager
def checking(expectation: str) -> Iterator[None]:
    """Report a failed chex assertion as the user's mistake, after a sentence that says what was expected."""
    try:
        yield
    except AssertionError as error:
        found = str(error).partition(" failed: ")[2] or str(error)
        raise InputError(f"{expectation} ({found.strip().rstrip('.')}.)") from error


def first_line(error: Exception) -> str:
    """A library's error, as one sentence."""
    return (str(error).strip().partition("\n")[0] or type(error).__name__).rstrip(".") + "."


class Problems:
    """Gathers the mistakes of the blocks under `noting`, and raises them as one error when its own block ends."""

    def __init__(self, *known: str) -> None:
        self.found = list(known)

    def __enter__(self) -> "Problems":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.found and (error is None or isinstance(error, InputError)):
            lines = [*self.found, *([str(error)] if error else [])]
            more = [f"There are {len(lines) - MOST_SHOWN} more problems."] * (len(lines) > MOST_SHOWN)
            raise InputError("\n".join(lines[:MOST_SHOWN] + more)) from None

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.found.append(str(error))
