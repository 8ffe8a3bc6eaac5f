"""Getting COCO 2017 into a TFDS directory, once: from local files or from a download."""

import hashlib
import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from autoassign_jax.download import download, require_free_space
from autoassign_jax.errors import InputError, require
from autoassign_jax.files import cache_directory, locked, write_text
from autoassign_jax.formats.tfds.layout import (
    CONFIG,
    INFO_FILE,
    NAME,
    VERSION,
    import_array_record,
    import_tfds,
    newest_version,
    read_metadata,
    read_splits,
    user_directory,
)
from autoassign_jax.formats.tfds.source import open_source
from autoassign_jax.formats.tfds.writer import write_version
from autoassign_jax.remote import Place, copy_file, files_under

logger = logging.getLogger(__name__)


class Archive(NamedTuple):
    """One of COCO's zips, as TFDS's checksum list describes it."""

    path: str
    size: int
    sha256: str


COCO_URL = "http://images.cocodataset.org"  # plain HTTP, as in TFDS: the hashes vouch for the content
ARCHIVES = (
    Archive(
        "annotations/annotations_trainval2017.zip",
        252_907_541,
        "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
    ),
    Archive(
        "zips/val2017.zip", 815_585_330, "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"
    ),
    Archive(
        "zips/train2017.zip",
        19_336_861_798,
        "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
    ),
)
_COCO_IMAGES = {"train": 118_287, "validation": 5_000}


def ensure_coco() -> Place:
    """The user's TFDS directory, after downloading and preparing COCO 2017 if it is not there."""
    root = user_directory()
    prepare_coco(root)
    return root


def has_local_coco() -> bool:
    """Whether `ensure_coco` would return at once."""
    root = user_directory()
    return isinstance(root, Path) and newest_version(root / NAME / CONFIG) is not None


def prepare_coco(root: Place, source: Path | None = None) -> Place:
    """Build COCO in the TFDS directory `root` unless it is there, and return its version folder.

    `source` holds COCO's zips or their content. Without it they are downloaded, and deleted afterwards.
    """
    try:
        folder = newest_version(root / NAME / CONFIG)
        if folder:
            return _check_existing(folder, source)
        if not isinstance(root, Path):
            return _prepare_and_upload(root / NAME / CONFIG / VERSION, source)
        parent = root / NAME / CONFIG
        require(source is None or source.is_dir(), f"{source} is not a folder. Give the one that holds COCO.")
        import_tfds()  # fail before the download, not after it
        import_array_record()
        with locked(parent / ".prepare.lock"):
            folder = newest_version(parent)
            if folder:  # another process was first
                return _check_existing(folder, source)
            folder = parent / VERSION
            require(
                not any(folder.glob("*")),
                f"{folder} is not empty, but has no dataset_info.json. Move it away, and run this again.",
            )
            downloads = root / "downloads" / "autoassign-coco2017"
            with open_source(source or _download(downloads)) as opened:
                write_version(opened, folder)
            if source is None:
                shutil.rmtree(downloads)
            return folder
    except OSError as error:
        raise InputError(f"Cannot prepare COCO in {root}: {error}.") from error


def _prepare_and_upload(folder: Place, source: Path | None) -> Place:
    """It is built in the cache. Its dataset_info.json goes up last, since that marks it as finished."""
    write_text(folder / "metadata.json", "{}")  # to hear now if the bucket cannot be written
    staging = cache_directory() / "tfds" / f"upload-{hashlib.sha256(str(folder).encode()).hexdigest()[:16]}"
    with locked(staging.with_suffix(".lock")):
        if newest_version(folder.parent) is None:  # else another process was first
            local = prepare_coco(staging, source)
            logger.info("Uploading COCO to %s.", folder)
            for name in sorted(files_under(local), key=lambda name: name == INFO_FILE):
                copy_file(local / name, folder / name)
            shutil.rmtree(staging)
    return folder


def _check_existing(folder: Place, source: Path | None) -> Place:
    splits = read_splits(folder)
    for shard in (shard for shards in splits.values() for shard in shards):
        require(shard.path.exists(), f"{shard.path} is missing. Delete {folder}, and run this again.")
    images = {name: sum(shard.length for shard in shards) for name, shards in splits.items()}
    if source is None and images != _COCO_IMAGES:
        logger.warning(
            "%s is not the whole of COCO 2017: it has %s images. Delete it to download the whole.",
            folder,
            " and ".join(f"{count:,} {name}" for name, count in images.items()),
        )
    fingerprint = source and read_metadata(folder).source
    if source and fingerprint:
        with open_source(source) as opened:
            require(
                opened.fingerprint == fingerprint,
                f"{folder} was prepared from other data than {source}. Delete it, or choose another --to.",
            )
    logger.info("COCO is already prepared in %s, and is left as it is.", folder)
    return folder


def _download(folder: Path) -> Path:
    url = (os.environ.get("AUTOASSIGN_COCO_URL") or COCO_URL).rstrip("/")
    size = sum(archive.size for archive in ARCHIVES)
    logger.info(
        "Downloading COCO 2017 to %s: %.1f GB, and as much again while it is prepared. "
        "If you interrupt this, the next run goes on from there.",
        folder,
        size / 1e9,
    )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if url == COCO_URL:
            staged = folder.parents[1].glob(f"{NAME}/{CONFIG}/.incomplete-*/*")
            written = sum(path.stat().st_size for path in (*folder.iterdir(), *staged))
            require_free_space(folder, 2 * size - written)
        for archive in ARCHIVES:
            address, destination = f"{url}/{archive.path}", folder / Path(archive.path).name
            if url == COCO_URL:
                download(address, destination, sha256_prefix=archive.sha256, size=archive.size)
            else:  # a mirror may have packed its own zips; their CRCs are checked as they are read
                download(address, destination)
    except InputError as error:
        raise InputError(
            f"{error}\nCOCO 2017 is a download of {size / 1e9:.1f} GB. Ways forward without it:\n"
            "  --data PATH                          train on a data set that you have\n"
            "  autoassign prepare-coco --from DIR   use COCO's zips or folders from elsewhere\n"
            "  --config quickstart                  train on generated scenes, with no download\n"
            "  AUTOASSIGN_COCO_URL=URL              download from a mirror"
        ) from error
    return folder
