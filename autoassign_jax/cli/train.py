"""`autoassign train`."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from autoassign_jax.config.files import load_config
from autoassign_jax.config.records import functions_of, with_fields
from autoassign_jax.config.stored import RUN_RECORD, read_run_record, stored_config
from autoassign_jax.config.training import Config
from autoassign_jax.errors import require
from autoassign_jax.remote import Place, place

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
  --config FILE-or-NAME    A Python file, a run's config.json, or one of finetune_auto (the
                           default), finetune, finetune_coco, quickstart, autoassign_1x and dw_1x
  --backbone SPEC          A hub name, URL or file of a ResNet or DINOv2, or "none"
  --init-from PATH         Start from a run, a saved model, an mmdetection checkpoint or "coco"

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

Every field of the config has a flag. --help-all lists them, with the defaults of --config."""
_OF_ONE_LAUNCH = ("runtime.coordinator", "runtime.num_processes", "runtime.process_id")
_SHORT_FORMS = {"--data": "--data.path", "--images": "--data.images", "--steps": "--schedule.steps"}


def main(argv: Sequence[str]) -> int:
    """Train, and print the result."""
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    config = parse_config(argv)

    from autoassign_jax.training.collectives import is_leader
    from autoassign_jax.training.loop import train
    from autoassign_jax.training.outputs import PICTURE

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
    parser = argparse.ArgumentParser(prog="autoassign train", add_help=False, allow_abbrev=False)
    for name in ("--config", "--backbone", "--resume"):
        parser.add_argument(name)
    first, rest = parser.parse_known_args(argv)
    parts = [argument.partition("=") for argument in rest]
    flags = [
        (_SHORT_FORMS | {"--help-all": "--help"}).get(name, name) + equals + value
        for name, equals, value in parts
    ]
    given = _given(flags)
    config = _starting_config(first.config, first.resume, given)
    if "schedule.epochs" in given:  # nothing in the config may overrule the flag
        config = with_fields(
            config, {"schedule.steps": None, "schedule.min_steps": 1, "schedule.max_steps": None}
        )
        given.add("schedule.steps")
    if first.backbone is not None:
        weights = None if first.backbone.lower() == "none" else first.backbone
        derived: dict[str, Any] = dict.fromkeys(("depth", "width", "style", "build")) if weights else {}
        backbone = dataclasses.replace(config.model.backbone, weights=weights, **derived)
        config = with_fields(config, {"model.backbone": backbone})
    functions = functions_of(config)  # they have no flags, and tyro would take a dataclass for a section
    plain = with_fields(config, dict.fromkeys(functions))
    parsed = tyro.cli(
        Config, default=plain, args=flags, prog="autoassign train", description="Every field of the config."
    )
    return with_fields(parsed, functions | {"auto": [name for name in parsed.auto if name not in given]})


def _given(flags: Sequence[str]) -> set[str]:
    """The dotted names that the flags set."""
    names = (flag.partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--"))
    return {name.removeprefix("__").replace(".no_", ".") for name in names}


def _if_taken(given: set[str]) -> "IfTaken":
    if "resume" in given:
        return "continue"
    return "refuse" if "out" in given else "new_folder"


def _starting_config(source: str | None, resume: str | None, given: set[str]) -> Config:
    """The config before the flags, whose fields are `given`, change it."""
    if resume is not None:
        require(
            "out" not in given,
            "--resume goes on in the run's own folder. Leave out --out, or use --init-from.",
        )
        return _resumed(place(resume), load_config(source) if source else None)
    if source or "data.path" in given:
        return load_config(source or DEFAULT_CONFIG)
    require(
        "help" in given,
        "Give your data with --data PATH, or a config: --config FILE, or --config quickstart.",
    )
    return Config()


def _resumed(folder: Place, code: Config | None) -> Config:
    """The run's stored config. Its relative paths start from where the run began, if they are still there."""
    path = folder / RUN_RECORD
    require(path.exists(), f"{folder} holds no run to resume: there is no {RUN_RECORD}. Give a run's --out.")
    config, began_in = stored_config(path, code), Path(read_run_record(path).get("working_directory", ""))
    places = {"data.path": config.data.path, "data.images": config.data.images}
    found = {name: began_in / path for name, path in places.items() if path and (began_in / path).exists()}
    return with_fields(config, {"out": folder, **found, **dict.fromkeys(_OF_ONE_LAUNCH)})
