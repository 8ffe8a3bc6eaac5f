"""The progress bar of commands that work through images."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@contextlib.contextmanager
def image_progress(total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on stderr, and yield the function that advances it by a number of images."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        yield functools.partial(progress.advance, progress.add_task("Predicting", total=total))
