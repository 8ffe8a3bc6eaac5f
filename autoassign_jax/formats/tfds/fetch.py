"""Copying a split from gs:// to the cache, since a bucket is slow to give records in random order."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from autoassign_jax.download import require_free_space
from autoassign_jax.errors import InputError
from autoassign_jax.files import atomic_path, cache_directory, locked
from autoassign_jax.formats.tfds.layout import Shard
from autoassign_jax.progress import progress_bar
from autoassign_jax.remote import as_os_errors, copy_file

logger = logging.getLogger(__name__)


def local_shards(shards: Sequence[Shard]) -> Sequence[Shard]:
    """The shards themselves, or else their copies. What an earlier call has copied is kept."""
    if isinstance(shards[0].path, Path):
        return shards
    source = shards[0].path.parent
    try:
        with as_os_errors():
            statuses = [shard.path.stat() for shard in shards]
        versions = [(str(shard.path), x.length, x.mtime) for shard, x in zip(shards, statuses, strict=True)]  # type: ignore[union-attr]
        folder = cache_directory() / "tfds" / hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
        with locked(folder / ".lock"):
            _copy_missing(shards, [size for _, size, _ in versions], folder)
    except OSError as error:
        raise InputError(f"Cannot copy the data from {source}: {error}. Run it again to go on.") from error
    return [Shard(folder / shard.path.name, shard.length) for shard in shards]


def _copy_missing(shards: Sequence[Shard], sizes: Sequence[int], folder: Path) -> None:
    for half_written in folder.glob(".*.tmp*"):
        half_written.unlink()
    missing = {
        x.path: size for x, size in zip(shards, sizes, strict=True) if not (folder / x.path.name).exists()
    }
    if not missing:
        return
    total = sum(missing.values())
    require_free_space(folder, total)
    logger.info("Copying %.1f GB from %s to %s, once.", total / 1e9, shards[0].path.parent, folder)
    with progress_bar("Copying", total, counts_bytes=True) as update:
        for path, size in missing.items():
            with atomic_path(folder / path.name) as temporary:
                copy_file(path, temporary)
            update(advance=size)
