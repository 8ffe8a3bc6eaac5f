"""`autoassign prepare-coco`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Build COCO 2017 as a TFDS data set, without TensorFlow. To resume, run it again."""

    source: Annotated[Path | None, tyro.conf.arg(name="from", metavar="DIR")] = None
    """A folder with COCO's zips, or with annotations/, train2017/ and val2017/. Without it, COCO is
    downloaded (20.4 GB)."""
    to: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """The TFDS directory. Without it, $TFDS_DATA_DIR or ~/tensorflow_datasets."""


def main(argv: Sequence[str]) -> int:
    """Prepare COCO, and print where it is and how many images each split has."""
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign prepare-coco")

    from autoassign_jax.formats.tfds.layout import read_splits, user_directory
    from autoassign_jax.formats.tfds.prepare import prepare_coco
    from autoassign_jax.remote import place

    root = place(arguments.to) if arguments.to else user_directory()
    folder = prepare_coco(root, arguments.source and arguments.source.expanduser())
    for split, shards in read_splits(folder).items():
        print(f"{split}: {sum(shard.length for shard in shards):,} images")
    print(f"Prepared in {folder}. Train on it with --data {root}")
    return 0
