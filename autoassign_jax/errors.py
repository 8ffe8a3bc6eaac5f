"""The error that bad input raises."""


class InputError(ValueError):
    """A file, flag or config field is wrong. The message says what, where, and how to fix it.

    The command line prints it without a traceback and exits with status 2.
    """


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)
