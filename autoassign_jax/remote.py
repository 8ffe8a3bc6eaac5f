"""Folders on Google Cloud Storage. A file there appears whole, but cannot be renamed, extended or locked."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from etils import epath
from etils.epath import backend, gpath

from autoassign_jax.errors import InputError, require

Place: TypeAlias = Path | epath.Path
"""A local path, or one on gs://."""

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+):[/\\]+(.*)")
"""`pathlib` turns the two slashes into one, and on Windows into a backslash, so either will do."""
_LOGIN = re.compile(r"[^/\\:]+:[^/\\]*@")
"""A user and a password, with which a camera's address may start."""


class _BucketPath(gpath.PosixGPath):
    """Always reached through gcsfs. etils would switch to `tf.io.gfile` wherever TensorFlow is installed."""

    @property
    def _backend(self) -> backend.Backend:
        return backend.fsspec_backend


def place(path: str | os.PathLike[str]) -> Place:
    """The path that a user means. A bucket is asked for once, to hear now if it is out of reach."""
    text = os.fspath(path)
    url = _SCHEME.fullmatch(text)
    if url is None:
        return Path(text).expanduser()
    require(
        url[1] == "gs" and url[2],
        f"Cannot use {url[1]}://...: only local folders and gs://BUCKET/FOLDER work. Mount that storage, or "
        "copy from or to it.",
    )
    remote = _BucketPath("gs://" + url[2].replace("\\", "/"))
    try:
        with as_os_errors():
            next(remote.glob("*"), None)
    except ImportError as error:
        raise InputError(f"{remote} needs another package: pip install gcsfs") from error
    except OSError as error:
        raise InputError(f"Cannot reach {remote}: {error}. Check its name and your credentials.") from error
    return remote


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_SCHEME.fullmatch(os.fspath(path)))


def require_local(
    path: str | os.PathLike[str] | None, what: str, advice: str = "Mount that storage, or copy the files."
) -> None:
    """Refuse an address, of which `pathlib` would make a local folder with an odd name.

    The message repeats the scheme only, since any other part may be a password or a token.
    """
    text = os.fspath(path or "")
    url = _SCHEME.fullmatch(text)
    if url or (_LOGIN.match(text) and not os.path.lexists(text)):
        scheme = f" ({url[1]}://...)" if url else ""
        raise InputError(f"{what} must be a local path, not a network address{scheme}. {advice}")


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """The storage client and its HTTP and credential libraries each have errors of their own."""
    try:
        yield
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise OSError(str(error) or type(error).__name__) from error


def copy_file(source: Place, target: Place) -> None:
    with as_os_errors():
        if isinstance(target, epath.Path):  # in one call, since closing a half-written file would publish it
            target.write_bytes(source.read_bytes())
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as reader, target.open("wb") as writer:
            shutil.copyfileobj(reader, writer)  # type: ignore[misc]


def files_under(folder: Place) -> list[str]:
    """The path of each file within `folder`, at any depth. It has forward slashes, as a bucket's keys do."""
    with as_os_errors():
        walk = epath.Path(folder).walk(on_error=_raise) if folder.exists() else ()
        found = [f"{_key(root)}/{name}" for root, _, names in walk for name in names]
    return sorted(path.removeprefix(_key(folder)).lstrip("/") for path in found if not path.endswith("/"))


def _key(folder: Place) -> str:
    """Without the scheme, which a remote walk leaves out."""
    return folder.as_posix().removeprefix("gs://")


def copy_folder(source: Place, target: Place) -> None:
    for name in files_under(source):
        copy_file(source / name, target / name)


@contextlib.contextmanager
def local_copy(path: Place) -> Iterator[Path]:
    """A local file or folder itself, or a temporary copy of a remote one."""
    if not isinstance(path, epath.Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / path.name
        if path.is_dir():
            copy_folder(path, copy)
        else:
            copy_file(path, copy)
        yield copy


def _raise(error: OSError) -> None:
    raise error
