"""The data that the COCO recipe trains on when it is given none."""

from pathlib import Path

from autoassign_jax.data.tfds.layout import user_directory
from autoassign_jax.data.tfds.prepare import prepare_coco


def ensure_coco() -> Path:
    """The user's TFDS directory, after downloading and preparing COCO 2017 if it is not there."""
    root = user_directory()
    prepare_coco(root)
    return root
