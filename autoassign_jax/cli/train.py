"""`autoassign train`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from autoassign_jax.config.fields import AUTO, auto_fields, may_be_auto, without_auto
from autoassign_jax.config.records import functions_of, with_fields
from autoassign_jax.config.training import Config
from autoassign_jax.errors import require
from autoassign_jax.remote import Place, place
from autoassign_jax.training.config_files import load_config, stored_config

if TYPE_CHECKING:
    from autoassign_jax.training.opening import IfTaken

DEFAULT_CONFIG = "finetune_auto"
_HELP = """usage: autoassign train [--data PATH] [--config FILE-or-NAME] [OPTIONS]

Train, evaluate and save a detector. To resume a run, give the same command again.

  autoassign train --data path/to/export    fine-tune on your own images
  autoassign train --config quickstart      a small detector on generated scenes

What to train
  --data PATH              A data set's folder or annotation file, in any known format
  --images DIR             The image folder, where it cannot be found from --data
  --data.classes NAME ...  Train on these classes alone
  --data.rename OLD NEW ...
                           Rename classes, or merge them by giving them one name
  --config FILE-or-NAME    A Python file, a run's config.json, or one of finetune_auto (the
                           default), finetune (the fast model), finetune_coco, pretrain,
                           quickstart, autoassign_1x and dw_1x
  --backbone SPEC          A hub name, URL or file of a ResNet, MobileNetV4 or DINOv2, or "none"
  --init-from PATH         Start from a run, a saved model, an mmdetection checkpoint or "coco"
  --init-head PATH         Start the pyramid and head from a run of pretrain, or with None at random
  --teacher RUN            Learn from a detector that was trained on the same classes
  --unlabelled PATH ...    Photos or videos without labels, which the teacher labels

The run
  --out DIR                The run folder. Without it, a second run gets a numbered one
  --resume RUN             Resume the run in this folder with its own stored config. With more
                           --steps, a finished run goes on, on more images if --data has them
  --steps N                The number of training steps
  --batch-size N           The images in one step, over all devices
  --seed N                 Decides the initial weights, the order and the augmentation
  --optimizer.learning-rate RATE

Size and memory
  --data.resize.short-side N --data.resize.long-side N
                           The size at which the network sees an image
  --decode.tile N          Train and predict on tiles of so many pixels; 0 for none
  --model.dtype bfloat16   Mixed precision
  --runtime.micro-batch-size N
                           Gradient accumulation: the images that a device works on at once
  --runtime.remat          Gradient checkpointing

Every field of the config has a flag. --help-all lists them, with the defaults of --config.
Those that the data can decide also take the value auto."""
_PROGRAM = "autoassign train"
_OF_ONE_LAUNCH = ("runtime.coordinator", "runtime.num_processes", "runtime.process_id")
_SHORT_FORMS = {
    "--data": "--data.path",
    "--images": "--data.images",
    "--unlabelled": "--data.unlabelled",
    "--steps": "--schedule.steps",
    "--help-all": "--help",
}


@dataclasses.dataclass(frozen=True)
class _Start:
    """The flags that say which config the others change."""

    config: str | None = None
    backbone: str | None = None
    resume: str | None = None


def main(argv: Sequence[str]) -> int:
    """Train, and print the result."""
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    config = parse_config(argv)

    from autoassign_jax.training.hosts import is_leader
    from autoassign_jax.training.loop import train
    from autoassign_jax.viz.report import PICTURE

    result = train(config, if_taken=_if_taken(_given(argv)))
    if is_leader():
        print(", ".join(f"{name} {result.metrics[name]:.3f}" for name in ("AP", "AP50", "AP75")))
        print(f"Model: {result.folder / 'model'}")
        if config.runtime.report:
            print(f"Report: {result.folder / 'report.html'}")
        print(f"Detections: {result.folder / PICTURE}")
    return 0


def parse_config(argv: Sequence[str]) -> Config:
    """The config that a command line describes."""
    start, rest = tyro.cli(
        tyro.conf.DisallowNone[_Start], args=argv, prog=_PROGRAM, add_help=False, return_unknown_args=True
    )
    parts = [argument.partition("=") for argument in rest]
    flags = [_SHORT_FORMS.get(name, name) + equals + value for name, equals, value in parts]
    given = _given(flags)
    config = _starting_config(start, given)
    if "schedule.epochs" in given:  # nothing in the config may overrule the flag
        config = with_fields(
            config, {"schedule.steps": None, "schedule.min_steps": 1, "schedule.max_steps": None}
        )
    if start.backbone is not None:
        weights = None if start.backbone.lower() == "none" else start.backbone
        derived: dict[str, Any] = dict.fromkeys(("depth", "width", "style", "build")) if weights else {}
        backbone = dataclasses.replace(config.model.backbone, weights=weights, **derived)
        config = with_fields(config, {"model.backbone": backbone})
    return _with_flags(config, flags)


def _with_flags(config: Config, flags: list[str]) -> Config:
    """tyro sees plain values alone. Functions have no flags, and "auto" is of none of the fields' types."""
    flags, made_auto = _without_auto_flags(flags)
    given = _given(flags)
    if "schedule.steps" in given:  # then the data does not decide the length, even if they are None
        given.add("schedule.epochs")
    still_auto = [name for name in auto_fields(config) if name not in given]
    functions = functions_of(config)
    plain = without_auto(with_fields(config, dict.fromkeys(functions)))
    description = f'Every field of the config. Whatever is shown, these are "auto": {", ".join(still_auto)}.'
    parsed = tyro.cli(Config, default=plain, args=flags, prog=_PROGRAM, description=description)
    return with_fields(parsed, functions | dict.fromkeys(still_auto + made_auto, AUTO))


def _without_auto_flags(flags: list[str]) -> tuple[list[str], list[str]]:
    """The other flags, and the fields that `--NAME auto` or `--NAME=auto` leaves to the data."""
    others, names = [], []
    words = iter(zip(flags, [*flags[1:], ""], strict=False))
    for flag, following in words:
        name, equals, value = flag.partition("=")
        given = value if equals else following
        if given == AUTO and name.startswith("--") and may_be_auto(Config, _field(name)):
            names.append(_field(name))
            if not equals:
                next(words)
        else:
            others.append(flag)
    return others, names


def _given(flags: Sequence[str]) -> set[str]:
    """The dotted names that the flags set."""
    return {_field(flag.partition("=")[0]) for flag in flags if flag.startswith("--")}


def _field(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_").replace(".no_", ".")


def _if_taken(given: set[str]) -> "IfTaken":
    if "resume" in given:
        return "continue"
    return "refuse" if "out" in given else "new_folder"


def _starting_config(start: _Start, given: set[str]) -> Config:
    """The config before the flags, whose fields are `given`, change it."""
    if start.resume is not None:
        require(
            "out" not in given,
            "--resume goes on in the run's own folder. Leave out --out, or use --init-from.",
        )
        return _resumed(place(start.resume), load_config(start.config) if start.config else None)
    if start.config or "data.path" in given:
        return load_config(start.config or DEFAULT_CONFIG)
    require(
        "help" in given,
        "Give your data with --data PATH, or a config: --config FILE, or --config quickstart.",
    )
    return Config()


def _resumed(folder: Place, code: Config | None) -> Config:
    """The run's stored config. Its relative paths start from where the run began, if they are still there."""
    from autoassign_jax.training.store import RECORD, read_record

    path = folder / RECORD
    require(path.exists(), f"{folder} holds no run to resume: there is no {RECORD}. Give a run's --out.")
    config = stored_config(path, code)
    began_in = Path(read_record(path).working_directory)

    def located(path: str) -> str:
        return str(began_in / path) if (began_in / path).exists() else path

    places = {"data.path": config.data.path, "data.images": config.data.images, "teacher": config.teacher}
    found: dict[str, Any] = {name: located(path) for name, path in places.items() if path}
    found["data.unlabelled"] = tuple(map(located, config.data.unlabelled))
    return with_fields(config, {"out": folder, **found, **dict.fromkeys(_OF_ONE_LAUNCH)})
