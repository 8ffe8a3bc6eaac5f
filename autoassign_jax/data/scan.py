"""Decoding every image file once before a run, and remembering the good ones."""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence

import cv2
import msgspec
import numpy as np

from autoassign_jax.data.dataset import THUMBNAIL, Dataset, ImageRecord, Look, Sample, file_of, path_of
from autoassign_jax.data.images import REMARKS, ImageFile, ImageMemoryError, cause_of
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError
from autoassign_jax.files import cache_directory, write_text
from autoassign_jax.progress import progress_bar

_MAX_THREADS = 8
_PIXELS_AT_ONCE = 200_000_000
"""Fewer threads decode large photos, each of which takes several bytes a pixel."""


class _Verdict(msgspec.Struct, array_like=True):
    """What decoding one file showed."""

    fingerprint: str = ""
    thumbnail: bytes = b""
    remarks: list[str] = []
    fault: str = ""


def scan_images(dataset: Dataset, problems: Problems) -> Dataset:
    """The samples whose images can be read, each with its `look`. What is wrong is added to `problems`."""
    verdicts = _verdicts(list(dict.fromkeys(filter(None, map(file_of, dataset)))))
    kept, seen = [], set()
    for sample in dataset:
        if isinstance(sample.read_image, ImageRecord):  # it was checked when it was indexed
            kept.append(sample)
            continue
        file, path = file_of(sample), path_of(sample)
        verdict = verdicts[file] if file else _judge(sample)
        if verdict.fault:
            problems.warn("unreadable image", path, "", verdict.fault)
            continue
        for remark in verdict.remarks:
            problems.warn(remark, path, "", REMARKS[remark])
        if file and path in seen:
            message = "It is used once per entry, each time with that entry's boxes. Merge the entries."
            problems.warn("repeated image", path, "", message)
        seen.add(path)
        kept.append(dataclasses.replace(sample, look=Look(verdict.fingerprint, verdict.thumbnail)))
    return dataclasses.replace(dataset, samples=kept)


def _verdicts(files: Sequence[ImageFile]) -> dict[ImageFile, _Verdict]:
    """The verdict on each file. A good file is read only once."""
    if not files:
        return {}
    cache = cache_directory() / "scanned-images" / f"{_digest(min(file.path for file in files))}.json"
    known = {}
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        known = msgspec.json.decode(cache.read_bytes(), type=dict[str, _Verdict])
    stamps = {file: _stamp(file) for file in files}
    verdicts = {file: known[stamp] for file, stamp in stamps.items() if stamp in known}
    new = [file for file in files if file not in verdicts]
    if new:
        try:
            verdicts.update(zip(new, _judge_all(new), strict=True))
        finally:  # also on Ctrl-C, so that a long check resumes
            good = {stamps[file]: verdict for file, verdict in verdicts.items() if not verdict.fault}
            with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
                write_text(cache, msgspec.json.encode(good).decode())
    return verdicts


def _judge_all(files: Sequence[ImageFile]) -> Iterator[_Verdict]:
    largest = max(file.height * file.width for file in files)
    threads = min(_MAX_THREADS, os.cpu_count() or 1, max(1, _PIXELS_AT_ONCE // largest))
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    with pool, progress_bar("Checking images", len(files)) as update:
        try:
            for verdict in pool.map(_judge, files):
                update(advance=1)
                yield verdict
        finally:
            pool.shutdown(cancel_futures=True)


def _judge(image: ImageFile | Sample) -> _Verdict:
    try:
        pixels, remarks = image.read() if isinstance(image, ImageFile) else (image.image, [])
    except ImageMemoryError:  # leaving it out would make the training set depend on the machine
        raise
    except InputError as error:
        return _Verdict(fault=cause_of(error, image.path if isinstance(image, ImageFile) else image.name))
    pixels = np.ascontiguousarray(pixels)
    small = cv2.resize(pixels, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
    fingerprint = _digest((pixels.shape, hashlib.sha256(pixels.data).digest()))
    return _Verdict(fingerprint, cv2.cvtColor(small, cv2.COLOR_RGB2GRAY).tobytes(), remarks)


def _stamp(file: ImageFile) -> str:
    try:
        status = os.stat(file.path)  # noqa: PTH116 (Path costs more than the call)
    except (OSError, ValueError):  # a name may hold a NUL
        return ""
    return _digest((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
