"""Paths on a disk or in object storage. A remote one answers the same calls as a `Path`, through universal-pathlib."""

import errno
import glob
import importlib.util
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.io.transfers import count_moved

# For each scheme, the package that serves it and our extra that installs it.
_SCHEMES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
_REQUEST_SIZE = 2**24  # The most of a download that a cut connection wastes.
_REQUESTS_AT_ONCE = 10


def place(name: str | Path) -> Path:
    """Returns the path for a local name, or for an s3:// or gs:// URL."""
    scheme, is_url, _ = str(name).partition("://")
    if not is_url:
        return Path(os.path.expanduser(name))
    if scheme == "hf":
        raise InputError(f"{name} cannot be used here: only a corpus may be on the hub. Give another place.")
    if scheme not in _SCHEMES:
        raise InputError(f"{name} cannot be used: a URL must begin s3:// or gs://. Copy it to one, or to a disk.")
    package, extra = _SCHEMES[scheme]
    if not (importlib.util.find_spec(package) and importlib.util.find_spec("upath")):
        raise InputError(f"{name} needs {package}. In Maskwright's folder, run: pip install '.[{extra}]'")
    from pipeline.io.remote_paths import GS, S3

    # Other processes write there too, so no listing may be remembered.
    remote: Any = (S3 if scheme == "s3" else GS)(str(name).rstrip("/"), use_listings_cache=False)
    return remote


def is_remote(path: Path) -> bool:
    """Returns whether a path is in object storage."""
    return not isinstance(path, Path)


def store_of(path: Any) -> tuple[Any, str]:
    """Returns a remote path's fsspec file system, whose calls are retried, and its name there."""
    return path.fs, path.path.rstrip("/")


def files_under(folder: Path) -> dict[str, int]:
    """Returns the sizes of all files under a folder, by relative name.

    In object storage, one listing costs far less than a request for each file.
    """
    return dict(walk_files(folder))


def walk_files(folder: Path) -> Iterator[tuple[str, int]]:
    """Yields the relative name and the size of each file under a folder, without holding the whole listing."""
    if not is_remote(folder):
        yield from _walk_disk(str(folder), "")
        return
    system, name = store_of(folder)
    for page in system.pages(f"{name}/"):
        yield from ((key[len(name) + 1 :], size) for key, size in page.items() if not key.endswith("/"))


def _walk_disk(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk_disk(entry.path, f"{prefix}{entry.name}/")
            elif (size := _file_size(entry)) is not None:
                yield prefix + entry.name, size


def _file_size(entry: os.DirEntry[str]) -> int | None:
    """None for what is no file, has just gone, or is a link that leads nowhere."""
    try:
        return entry.stat().st_size if entry.is_file() else None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None


def children(folder: Path) -> list[Path]:
    """Returns what lies directly in a folder, sorted by name, or nothing if it is no folder."""
    with suppress(FileNotFoundError):
        if is_remote(folder):  # In one request.
            system, name = store_of(folder)
            keys = (key.rstrip("/").rpartition("/") for key in system.ls(name, detail=False))
            return [folder / child for child in sorted({child for parent, _, child in keys if parent == name})]
        return sorted(folder.iterdir(), key=lambda path: path.name) if folder.is_dir() else []
    return []


def is_link(path: Path) -> bool:
    return not is_remote(path) and path.is_symlink()


def is_taken(path: Path) -> bool:
    """Returns whether anything has this name, even a link that leads nowhere."""
    return is_link(path) or path.exists()


def remove(path: Path) -> None:
    """Removes a file or a whole folder, if it is there. The caller knows it to be ours, which a link never is."""
    if is_remote(path):
        system, name = store_of(path)
        for page in system.pages(name):
            _remove_objects(system, [key for key in page if f"{key}/".startswith(f"{name}/")])
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif not path.is_symlink():
        path.unlink(missing_ok=True)


def remove_files(folder: Path, names: list[str]) -> None:
    """Removes these files of a folder. In object storage that takes one request."""
    if is_remote(folder):
        system, prefix = store_of(folder)
        _remove_objects(system, [f"{prefix}/{name}" for name in names])
    else:
        for name in names:
            remove(folder / name)


def _remove_objects(system: Any, keys: list[str]) -> None:
    """An object may be gone already, as when only the answer to an earlier attempt was lost."""
    if any(map(glob.has_magic, keys)):  # `rm` would take `run[1]` for a pattern, and remove `run1`.
        for key in keys:
            with suppress(FileNotFoundError):
                system.rm_file(key)
    elif keys:
        with suppress(FileNotFoundError):
            system.rm(keys)


def remove_if_empty(folder: Path) -> None:
    """Removes a folder if it is empty. In object storage a folder goes by itself, with its last file."""
    if not is_remote(folder):
        with suppress(OSError):
            folder.rmdir()


def make_private(log: Path) -> None:
    """Makes a local file that only its owner can read, or makes one so."""
    log.touch(0o600)
    with suppress(OSError):  # It is another user's, or its file system has no modes.
        log.chmod(0o600)


def copy_file(source: Path, target: Path) -> None:
    """Copies a file on a disk, or to or from object storage.

    In object storage, `target` appears whole or not at all.
    """
    if is_remote(source) and not is_remote(target):
        size = source.stat().st_size
        with target.open("wb") as file:
            file.writelines(_download(source, 0, size))
    elif is_remote(target) and not is_remote(source):
        system, name = store_of(target)
        system.put_file(str(source), name)
    else:
        shutil.copyfile(source, target)


def move_file(source: Path, target: Path) -> None:
    """Renames a file, within one disk or bucket."""
    if is_remote(source):
        system, name = store_of(source)
        system.cp_file(name, store_of(target)[1])
        _remove_objects(system, [name])
    else:
        target.parent.mkdir(exist_ok=True)
        source.replace(target)


def read_range(path: Path, start: int, stop: int | None = None) -> bytes:
    """Reads a file's bytes from `start` up to `stop`, or to its end. It counts as progress for the hang watch."""
    if is_remote(path):
        if stop is None or stop - start > _REQUEST_SIZE:  # A request that begins past the end would be refused.
            size = path.stat().st_size
            stop = size if stop is None else min(stop, size)
        return b"".join(_download(path, start, stop))
    with path.open("rb") as file:
        file.seek(start)
        content = file.read(-1 if stop is None else stop - start)
    count_moved(len(content))
    return content


def _download(path: Path, start: int, stop: int) -> Iterator[bytes]:
    """A range of an object, in order. Each request is retried by itself, so no size is too large for a poor network."""
    system, name = store_of(path)

    def fetch(first: int) -> bytes:
        return system.cat_file(name, first, min(first + _REQUEST_SIZE, stop))

    firsts = range(start, stop, _REQUEST_SIZE)
    if len(firsts) <= 1:
        yield from map(fetch, firsts)
        return
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "download") as threads:
        for index in range(0, len(firsts), _REQUESTS_AT_ONCE):  # In rounds, which bounds what is held in memory.
            yield from threads.map(fetch, firsts[index : index + _REQUESTS_AT_ONCE])
