"""From a config to a run: which folder it gets, which images, and which of its settings the data decides."""

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import jax

from autoassign_jax.config.records import to_record, with_fields
from autoassign_jax.config.stored import FORMAT_VERSION, stored_fields
from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.holdout import Side
from autoassign_jax.data.open import Splits
from autoassign_jax.data.recipe import Recipe, with_stored_choices
from autoassign_jax.errors import TrainingError, require
from autoassign_jax.remote import Place, place
from autoassign_jax.training import migrations, run_folder
from autoassign_jax.training.collectives import from_leader
from autoassign_jax.training.datasets import RunData, is_fetched, load_splits, report_on, select_images
from autoassign_jax.training.features import feature_bytes
from autoassign_jax.training.handover import bring_run_to_leader
from autoassign_jax.training.hosts import check_same_everywhere, join_hosts, training_devices
from autoassign_jax.training.initial import rehearse
from autoassign_jax.training.run import Run, starting_point
from autoassign_jax.training.run_folder import FolderTaken, RunChange
from autoassign_jax.weights.folder import stored_architecture

logger = logging.getLogger(__name__)

IfTaken = Literal["refuse", "new_folder", "continue"]


@contextlib.contextmanager
def open_run(
    config: Config, train: Dataset | None = None, val: Dataset | None = None, *, if_taken: IfTaken = "refuse"
) -> Iterator[Run]:
    """The run of `config`, with its folder locked until the last checkpoint is complete."""
    require(isinstance(config, Config), f"train takes a Config, not {config!r}. load_config reads one.")
    require(if_taken in get_args(IfTaken), f"if_taken must be one of {get_args(IfTaken)}, not {if_taken!r}.")
    to_record(config)  # refuses a function that cannot be stored
    join_hosts(config.runtime)
    data = _Data(config, train, val)
    for out in _numbered(config.out) if if_taken == "new_folder" else [config.out]:
        folder = _absolute(out)
        with contextlib.ExitStack() as stack:
            try:
                from_leader(functools.partial(stack.enter_context, run_folder.claimed(folder)))
                stack.enter_context(_disk_errors(folder))
                bring_run_to_leader(folder)
                run = _run_in(folder, with_fields(config, {"out": out}), data, if_taken)
            except FolderTaken:
                if if_taken == "new_folder":
                    continue
                raise
            if out != config.out:
                logger.info("This run's folder is %s, since %s was taken.", out, config.out)
            stack.callback(run.checkpoints.wait)
            yield run
            return


class _Data:
    """Reads the data once, however many folders are tried."""

    def __init__(self, config: Config, train: Dataset | None, val: Dataset | None) -> None:
        self.is_fetched, self._given = train is None and is_fetched(config.data), (train, val)
        self._splits: Callable[[], Splits] = functools.cache(lambda: load_splits(config.data, train, val))

    def selected(self, config: Config, earlier_run: Place | None) -> RunData:
        splits = self._splits()
        earlier = from_leader(lambda: _sides_in(earlier_run, may_reread=splits.val is None))
        return select_images(splits, config, earlier)

    def former(self, config: Config, record: dict[str, Any]) -> RunData | None:
        is_former = record["selection"] == migrations.FIRST_SELECTION
        return migrations.former_data(record, config, *self._given) if is_former else None


def _run_in(folder: Place, config: Config, source: _Data, if_taken: IfTaken) -> Run:
    record = from_leader(lambda: run_folder.record_under_way(folder))
    if record is None:
        return _new_run(folder, config, source)
    # A run keeps the choices that it began with, whatever today's rules would say.
    config = with_stored_choices(migrations.with_former_defaults(config, record), stored_fields(record))
    allowed = RunChange(is_longer=if_taken != "new_folder", has_other_data=if_taken == "continue")
    check_same_everywhere(config, "")
    from_leader(lambda: run_folder.check_same_run(folder, record, config, None, allowed))  # before a download
    former = source.former(config, record)
    data = former or source.selected(config, folder)
    check_same_everywhere(config, data.digest)
    change = from_leader(lambda: run_folder.check_same_run(folder, record, config, data, allowed))
    report_on(data, config)
    run = Run(config, folder, data, from_leader(lambda: starting_point(config, folder, data)), change)
    if any(change) or data.is_corrected or record["format_version"] < FORMAT_VERSION:
        status = "running" if change.is_longer else record["status"]
        selection = migrations.FIRST_SELECTION if former else run_folder.SELECTION
        from_leader(lambda: run_folder.record_run(folder, config, data, status=status, selection=selection))
    return run


def _new_run(folder: Place, config: Config, source: _Data) -> Run:
    recipe = Recipe(config)
    recipe.fit_to_devices(jax.device_count())
    training_devices(recipe.config.batch_size)
    check_same_everywhere(recipe.config, "")
    if source.is_fetched:  # what can be refused without the data is refused before gigabytes are downloaded
        from_leader(lambda: rehearse(config))
    data = source.selected(config, place(config.init_from) if config.init_from else None)
    recipe.fit_to_data(data.train)
    check_same_everywhere(recipe.config, data.digest)
    report_on(data, recipe.config)
    start = from_leader(lambda: starting_point(recipe.config, folder, data))
    architecture = stored_architecture(start.progress.architecture, config.model)
    recipe.fit_cache(data.train, feature_bytes(architecture))
    recipe.log()
    run = Run(recipe.config, folder, data, start, RunChange())
    from_leader(lambda: run_folder.record_run(folder, recipe.config, data))
    return run


def _sides_in(run: Place | None, *, may_reread: bool) -> dict[str, Side]:
    """The split of the run in this folder, or of the one whose saved model it is."""
    if run is None:
        return {}
    folder = run_folder.run_of(run)
    sides, record = run_folder.stored_sides(folder), run_folder.record_if_any(folder)
    if sides is None and record and may_reread:
        return migrations.former_sides(record, folder)
    return sides or {}


def _numbered(out: str) -> Iterator[str]:
    """`out`, `out-2` and so on. Those that exist come first, since one may be this very run."""
    folder, stem = _absolute(out), out.rstrip("/\\")
    names = from_leader(lambda: [path.name for path in folder.parent.glob("*")])
    endings = (re.fullmatch(rf"{re.escape(folder.name)}(?:-([2-9]|[1-9][0-9]+))?", name) for name in names)
    existing = sorted(int(ending[1] or 1) for ending in endings if ending)
    for number in itertools.chain(
        existing, (number for number in itertools.count(1) if number not in existing)
    ):
        yield out if number == 1 else f"{stem}-{number}"


def _absolute(out: str) -> Place:
    folder = place(out)
    return folder.absolute() if isinstance(folder, Path) else folder


@contextlib.contextmanager
def _disk_errors(folder: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"The run in {folder} cannot continue: {error}. Its checkpoints are intact. If the disk is "
            "full, make room; the same command then resumes."
        ) from error
