"""The errors that the command line prints without a traceback."""


class InputError(ValueError):
    """A file, flag or config field is wrong. The message says what, where, and how to fix it.

    The command line prints it without a traceback and exits with status 2.
    """


class TrainingError(RuntimeError):
    """A run cannot go on: it diverges, or its folder cannot be written. Its checkpoints are intact."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)
