"""Errors whose message is meant for the user. The command line prints them without a traceback."""


class InputError(ValueError):
    """Data, settings or files that cannot be used as they are."""


class DivergenceError(FloatingPointError):
    """A loss, gradient or prediction that is not finite."""


def require_at_least(minimum: int, **counts: int | None) -> None:
    """Refuse any of the named counts that is given and below `minimum`."""
    for name, count in counts.items():
        if count is not None and count < minimum:
            raise InputError(f"{name} must be at least {minimum}, not {count}.")
