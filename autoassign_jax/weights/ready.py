"""The ready model "coco": mmdetection's published checkpoint, fetched once and kept converted."""

import hashlib
import logging
import os
import shutil

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.download import cached_download
from autoassign_jax.errors import InputError
from autoassign_jax.files import cache_directory, locked
from autoassign_jax.mmdet.checkpoint import read_checkpoint
from autoassign_jax.models.saved import SavedModel
from autoassign_jax.weights.folder import read_folder, save_model

logger = logging.getLogger(__name__)

COCO = "coco"
COCO_URL = (
    "https://download.openmmlab.com/mmdetection/v2.0/autoassign/auto_assign_r50_fpn_1x_coco/"
    "auto_assign_r50_fpn_1x_coco_20210413_115540-5e17991f.pth"
)
MIRROR_VARIABLE = "AUTOASSIGN_COCO_MODEL_URL"


def coco_model(given: ModelConfig | None) -> SavedModel:
    """The detector of COCO's 80 classes. `given` says how to compute, as for any saved model."""
    url = os.environ.get(MIRROR_VARIABLE) or COCO_URL
    folder = cache_directory() / "models" / f"{COCO}-{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    try:
        if folder.exists():  # without the lock, so that a read-only cache will do
            try:
                return read_folder(folder, given)
            except InputError as error:
                logger.warning("The cached COCO model is fetched again. %s", error)
                shutil.rmtree(folder)
        with locked(folder.with_name(f"{folder.name}.lock")):
            if not folder.exists():
                logger.info("Fetching the COCO model. This happens once: it is then kept in %s.", folder)
                with cached_download(url) as checkpoint:
                    saved = read_checkpoint(checkpoint, Config())
                save_model(folder, saved)
                checkpoint.unlink()
    except OSError as error:
        raise InputError(
            f"Cannot keep the COCO model in {folder}: {error.strerror}. Set AUTOASSIGN_CACHE to another "
            "folder."
        ) from error
    return read_folder(folder, given)
