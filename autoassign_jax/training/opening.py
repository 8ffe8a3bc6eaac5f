"""From a config to a run: which folder it gets, which images, and whether it begins or resumes."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from autoassign_jax import migrations
from autoassign_jax.config.fields import AUTO
from autoassign_jax.config.records import flatten, to_record, with_fields
from autoassign_jax.config.run_record import DATA_PLACES, FORMAT_VERSION, LENGTH, TEACHING, RunRecord, Status
from autoassign_jax.config.training import Config
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.holdout import Side
from autoassign_jax.data.resolve import open_fields, resolve_cache, resolve_for
from autoassign_jax.errors import require
from autoassign_jax.formats.open import Splits
from autoassign_jax.models.features import token_bytes
from autoassign_jax.remote import Place, place
from autoassign_jax.splits import RunData, is_fetched, load_splits, report_on, select_images
from autoassign_jax.training.hosts import check_same_everywhere, from_leader, join_hosts, training_devices
from autoassign_jax.training.initial import initial_checkpoint, rehearse
from autoassign_jax.training.run import Run
from autoassign_jax.training.store import NEW_RUN, FolderTaken, RunStore, record_in, run_of, stored_sides
from autoassign_jax.training.teaching import Unlabelled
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
    check_same_everywhere(config, "")
    source, wanted = _Source(config, train, val), RunStore(config.out)
    for store in wanted.with_numbers() if if_taken == "new_folder" else [wanted]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(store.claimed())
                here, record = with_fields(config, {"out": store.out}), store.record()
                if record is None:
                    run = _new_run(store, here, source)
                else:
                    run = _resumed_run(store, record, here, source, if_taken)
            except FolderTaken:
                if if_taken == "new_folder":
                    continue
                raise
            if store is not wanted:
                logger.info("This run's folder is %s, since %s was taken.", store.out, config.out)
            yield run
            return


class _Source:
    """The sets that `train` was given, or else the config's. They are read once, for all folders tried."""

    def __init__(self, config: Config, train: Dataset | None, val: Dataset | None) -> None:
        self._config, self.train, self.val = config, train, val

    @functools.cached_property
    def _splits(self) -> Splits:
        return load_splits(self._config.data, self.train, self.val)

    def select(self, earlier_run: Place | None) -> RunData:
        """The images of a run. Each keeps the side of the split that it had in `earlier_run`."""
        is_held_out = self._splits.val is None
        earlier = from_leader(lambda: _sides_in(earlier_run, is_held_out)) if earlier_run else {}
        return select_images(self._splits, self._config, earlier)


def _sides_in(model: Place, is_held_out: bool) -> dict[str, Side]:
    folder = run_of(model)
    sides, record = stored_sides(folder), record_in(folder)
    if sides is None and record and is_held_out:
        return migrations.former_sides(record, folder)
    return sides or {}


def _new_run(store: RunStore, config: Config, source: _Source) -> Run:
    # What can be refused without the data is refused before gigabytes are downloaded.
    if config.batch_size != AUTO:
        training_devices(config.batch_size)
    if source.train is None and is_fetched(config.data):
        from_leader(lambda: rehearse(config))

    data = source.select(place(config.init_from) if config.init_from else None)
    own, labels = data, None
    if config.data.unlabelled:
        unlabelled = Unlabelled(config, own)
        labels = from_leader(unlabelled.labelled_by_teacher)
        data = unlabelled.joined(labels)
    resolved = resolve_for(config, data.train)
    check_same_everywhere(resolved, data.digest)
    report_on(own, resolved)

    start = initial_checkpoint(resolved, data.val.class_names)
    architecture = stored_architecture(start.progress.architecture, resolved.model)
    resolved = resolve_cache(resolved, data.train, data.val, token_bytes(architecture))
    run = Run(resolved, store, data, start)
    unused = from_leader(lambda: record_in(store.folder))  # of a run that ended before its first step
    if labels:
        store.write_model_labels(labels)
    store.write_record(_record_of(config, resolved, data, unused), data)
    return run


def _resumed_run(
    store: RunStore, record: RunRecord, config: Config, source: _Source, if_taken: IfTaken
) -> Run:
    """Go on with the run in the folder, or raise `FolderTaken` if it is another. Its data may have moved."""
    config = _with_stored_choices(migrations.with_former_defaults(config, record), record)
    is_longer = _check_settings(store, record, config, may_be_longer=if_taken != "new_folder")

    data = migrations.former_data(record, config, source.train, source.val) or source.select(store.folder)
    resolved = resolve_for(config, data.train)  # only the length of a longer run can still be open
    check_same_everywhere(resolved, data.digest)
    may_differ = data.is_corrected or (is_longer and if_taken == "continue")
    has_other_data = from_leader(lambda: _check_data(store, record, resolved, data, may_differ=may_differ))
    report_on(data, resolved)
    if config.data.unlabelled:
        data = Unlabelled(config, data).joined(store.model_labels())

    start = store.last_checkpoint() or initial_checkpoint(resolved, data.val.class_names)
    run = Run(resolved, store, data, start)
    _check_can_go_on(run, data, is_longer=is_longer)
    if is_longer:
        logger.info("The finished run goes on%s.", ", with changed data" if has_other_data else "")
    if has_other_data:
        run.forget_best()  # the AP so far is that of other labels
    if is_longer or has_other_data or record.format_version < FORMAT_VERSION:
        status = "running" if is_longer else record.status
        store.write_record(_record_of(config, resolved, data, record, status), data)
    return run


def _with_stored_choices(config: Config, record: RunRecord) -> Config:
    """A run keeps the choices that it began with, whatever today's rules would say.

    What it was given is no choice of the data: after a trial with `--steps 20`, "auto" means another run.
    The runtime's fields make no other run, so they keep their values in either case.
    """
    stored, chosen = (
        record.fields,
        {*record.chosen, *(name for name in record.fields if name.startswith("runtime."))},
    )
    if stored["batch_size"] < config.min_images_per_step:
        chosen.discard("batch_size")
    return with_fields(
        config, {name: stored[name] if name in chosen else AUTO for name in open_fields(config)}
    )


def _check_settings(store: RunStore, record: RunRecord, config: Config, *, may_be_longer: bool) -> bool:
    """Whether `config` is the finished run with another length. Any other setting must be the run's."""
    differences = record.differences(config)
    is_longer = may_be_longer and record.is_finished and any(name in LENGTH for name in differences)
    stored, asked = record.fields, dict(flatten(to_record(config)))
    # A teacher and its images may move, but not come or go.
    allowed = [x for x in DATA_PLACES if x not in TEACHING or bool(stored[x]) == bool(asked[x])]
    allowed += LENGTH if is_longer else ()
    refused = [line for name, line in differences.items() if name not in allowed]
    if refused:
        raise _another_run(store, record, refused)
    return is_longer


def _check_data(
    store: RunStore, record: RunRecord, config: Config, data: RunData, *, may_differ: bool
) -> bool:
    """Whether the data has changed. It is refused unless it `may_differ`, and has the same classes."""
    # Other photos can have the same boxes. One image in common is enough, since decoders differ a little.
    known, seen = stored_sides(store.folder), {x.look.fingerprint for x in data.train if x.look}
    has_other_photos = known and seen and seen.isdisjoint(known)
    if record.data_digest == data.digest and not has_other_photos:
        return False
    if may_differ and record.class_names in (None, list(data.val.class_names)):
        return True
    places = [line for name, line in record.differences(config).items() if name in DATA_PLACES]
    changed = "the data: its images, boxes or classes have changed, or which images can be read"
    raise _another_run(store, record, places or [changed])


def _another_run(store: RunStore, record: RunRecord, differences: Iterable[str]) -> FolderTaken:
    resume = f"autoassign train --resume {store.folder}"
    if record.is_finished:
        advice = f"To train it further, also on more images, run: {resume} --steps N --data PATH."
    else:
        advice = f"To resume it, undo the change, or run: {resume}."
    new_run = f"{NEW_RUN}, with --init-from {store.folder} to start from this one's weights."
    lines = [f"{store.folder} holds another run:", *(f"  {line}" for line in differences)]
    return FolderTaken("\n".join([*lines, f"{advice} {new_run}"]))


def _check_can_go_on(run: Run, data: RunData, *, is_longer: bool) -> None:
    folder, done, classes = run.store.folder, run.progress.step, run.architecture.num_classes
    advice = f"choose another --out, with --init-from {folder} to start from this run's weights."
    require(
        classes == len(data.val.class_names),
        f"The run in {folder} has {classes} classes, and the data now has {len(data.val.class_names)}. "
        f"For a new run, {advice}",
    )
    require(
        not is_longer or run.schedule.total_steps > done,
        f"The run in {folder} has finished its {done} steps. Give more --steps than that, or {advice}",
    )


def _record_of(
    config: Config, resolved: Config, data: RunData, earlier: RunRecord | None, status: Status = "running"
) -> RunRecord:
    """What the data chose `earlier` still counts as chosen, as long as it has the same value."""
    chosen = set(open_fields(config))
    if earlier:
        chosen |= set(earlier.chosen) - earlier.differences(resolved).keys()
    return RunRecord(
        status=status,
        config=to_record(resolved),
        chosen=sorted(chosen),
        selection=data.selection,
        data_digest=data.digest,
        class_names=list(data.val.class_names),
    )
