"""Downloads that resume, are checked against any known hash, and are never seen half written."""

import concurrent.futures
import contextlib
import hashlib
import http.client
import logging
import os
import re
import shutil
import socket
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from autoassign_jax.errors import InputError, require
from autoassign_jax.files import cache_directory, locked
from autoassign_jax.progress import progress_bar

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 8.0
"""How long a server may stay silent."""
RETRY_SECONDS = (0.5, 1.5, 4.0)
"""The pauses before trying again after a server's error or a failed name lookup, which often pass."""
HASHED_NAMES = ("https://download.pytorch.org/",)
"""Where a name such as resnet50-0676ba61.pth gives the start of the file's SHA-256: torchvision checks that
too. OpenMMLab's names look the same, but some are not the hash, and its own tools do not check them."""
_HASH_IN_NAME = re.compile(r"-([0-9a-f]{8,64})\.[\w.]+$")
_CHUNK_BYTES = 2**20


@contextlib.contextmanager
def cached_download(url: str) -> Iterator[Path]:
    """The file at `url`, from the cache if it is there, for the block to read.

    A `#sha256=...` fragment gives its SHA-256, or the start of it. If the block raises `InputError`, the file
    leaves the cache: it may be a proxy's login page, or cut short by a server that gives no size.
    """
    url, _, fragment = url.partition("#")
    name = re.sub(r"[^\w.-]", "_", url.partition("?")[0].rpartition("/")[2]).strip(".") or "file"
    match = None
    if fragment:
        match = re.fullmatch(r"sha256=([0-9a-fA-F]{8,64})", fragment)
        require(match, f"{_shown(url)} must end in #sha256= and 8 to 64 hex digits, not in {fragment!r}.")
    elif url.startswith(HASHED_NAMES):
        match = _HASH_IN_NAME.search(name)
    folder = cache_directory() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    path = download(url, folder / name, sha256_prefix=match[1] if match else None)
    try:
        yield path
    except InputError as error:
        with contextlib.suppress(OSError):  # a read-only cache must not hide the cause
            path.unlink()
        raise InputError(f"{error} It came from {_shown(url)}, and is fetched again next time.") from error


def download(
    url: str, destination: Path, *, sha256_prefix: str | None = None, size: int | None = None
) -> Path:
    """Fetch `url` to `destination`, unless a file with that hash and size is there, and return it.

    What has arrived is kept in `NAME.part`, and the next call goes on from there.
    """
    require(url.lower().startswith(("http://", "https://")), f"{url!r} is not an http or https URL.")
    part = destination.with_name(f"{destination.name}.part")
    try:
        seen = _modified(destination)
        if seen and not _fault(destination, sha256_prefix, size):
            return destination
        with locked(destination.with_name(f"{destination.name}.lock")):
            if _modified(destination) != seen and not _fault(destination, sha256_prefix, size):
                return destination  # another process fetched it meanwhile
            _fetch(url, part, size)
            _version_file(part).unlink(missing_ok=True)
            fault = _fault(part, sha256_prefix, size)
            if fault:
                part.unlink()
                raise InputError(f"{fault}. The download was discarded: check the URL, and try again.")
            part.replace(destination)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {_shown(url)} to {destination}: {_cause(error)}") from error
    return destination


def require_free_space(folder: Path, needed: int) -> None:
    """Raise `InputError` unless `folder`, which must exist, has room for `needed` bytes."""
    free = shutil.disk_usage(folder).free
    require(
        needed <= free,
        f"{folder} has {free / 1e9:.2f} GB free, and {needed / 1e9:.2f} GB are needed. "
        "Make room, or choose a folder on another disk.",
    )


def _fetch(url: str, part: Path, size: int | None) -> None:
    """Complete `part`, connecting again for as long as each connection gets further."""
    while _length(part) != size or not part.exists():
        before = _length(part)
        try:
            return _transfer(url, part, size)
        except (ConnectionError, TimeoutError, http.client.IncompleteRead):
            if _length(part) <= before:
                raise
            logger.info("The connection broke. Resuming %s.", _shown(url))


def _transfer(url: str, part: Path, size: int | None) -> None:
    start = _length(part)
    try:
        response = _open_with_retries(url, start)
    except urllib.error.HTTPError as error:
        error.close()
        if not start or error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        part.unlink()
        return _transfer(url, part, size)

    with response:
        first, total = _extent(response)
        require(size is None or total in (None, size), f"the server offers {total} bytes, not {size}.")
        version = f"{total} {response.headers['ETag'] or response.headers['Last-Modified']}".encode()
        changed = _version_file(part).exists() and _version_file(part).read_bytes() != version
        if first and (changed or first != start):
            require(start, "the server sends only a part of the file.")
            part.unlink()
            return _transfer(url, part, size)

        # A server that ignores Range sends everything again: `first` is 0.
        bar = progress_bar(part.stem, total, completed=first, counts_bytes=True)
        with part.open("ab" if first else "wb") as file, bar as update:
            _version_file(part).write_bytes(version)
            require_free_space(part.parent, (total or first) - first)
            for chunk in iter(lambda: response.read1(_CHUNK_BYTES), b""):
                file.write(chunk)
                update(advance=len(chunk))
                require(size is None or file.tell() <= size, f"the server sends more than {size} bytes.")
            file.flush()
            os.fsync(file.fileno())
    if _length(part) < (total or size or 0):
        raise ConnectionError("the connection closed early")


def _open_with_retries(url: str, start: int) -> http.client.HTTPResponse:
    for pause in RETRY_SECONDS:
        try:
            return _open(url, start)
        except urllib.error.URLError as error:
            is_servers_fault = getattr(error, "code", 0) >= HTTPStatus.INTERNAL_SERVER_ERROR
            if not (is_servers_fault or isinstance(error.reason, socket.gaierror)):
                raise
            logger.info("The server cannot be reached, or has failed. Trying again in %g s.", pause)
        time.sleep(pause)
    return _open(url, start)


def _open(url: str, start: int) -> http.client.HTTPResponse:
    """Connect in a thread: a socket's timeout covers neither the name lookup nor a list of addresses."""
    headers = {"User-Agent": "autoassign-jax"} | ({"Range": f"bytes={start}-"} if start else {})
    request = urllib.request.Request(url, headers=headers)
    answer: concurrent.futures.Future[http.client.HTTPResponse] = concurrent.futures.Future()

    def connect() -> None:
        try:
            answer.set_result(urllib.request.build_opener().open(request, timeout=TIMEOUT_SECONDS))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    return answer.result(TIMEOUT_SECONDS)


def _extent(response: http.client.HTTPResponse) -> tuple[int, int | None]:
    """Where in the file the body starts, and the whole file's size if the server says."""
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        return 0, response.length
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    if match:
        return int(match[1]), None if match[2] == "*" else int(match[2])
    raise InputError("the server sends a part of the file without saying which.")


def _fault(path: Path, sha256_prefix: str | None, size: int | None) -> str | None:
    if size is not None and _length(path) != size:
        return f"it has {_length(path)} bytes, not {size}"
    if sha256_prefix:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if not digest.startswith(sha256_prefix.lower()):
            return f"its SHA-256 is {digest}, which does not start with {sha256_prefix}"
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, urllib.error.HTTPError):
        return f"the server answers HTTP {error.code}. Check the URL, or try again later."
    if isinstance(error, ValueError | http.client.InvalidURL):
        return "the URL is malformed."
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {error.filename}."
    reason = getattr(error, "reason", error)
    if isinstance(reason, TimeoutError):
        reason = f"no answer within {TIMEOUT_SECONDS:g} seconds"
    elif isinstance(reason, http.client.HTTPException):  # its text is the server's
        reason = "the server's answer is broken"
    return f"{reason}. Check the connection and run it again: what has arrived is kept."


def _shown(url: str) -> str:
    """The URL without its password and query, which may be secret."""
    return re.sub(r"//[^/]*@", "//", url.partition("?")[0])


def _version_file(part: Path) -> Path:
    """Says which version of the server's file `part` is the start of."""
    return part.with_name(f"{part.name}.version")


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _modified(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
