"""Paths on a disk or in object storage. A remote one answers the same calls as a `Path`, through universal-pathlib."""

import importlib.util
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import InputError

# For each scheme, the package that serves it and our extra that installs it.
_SCHEMES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}


def place(name: str | Path) -> Path:
    scheme, is_url, _ = str(name).partition("://")
    if not is_url:
        return Path(os.path.expanduser(name))
    if scheme not in _SCHEMES:
        raise InputError(f"{name} cannot be used: a URL must begin s3:// or gs://. Copy it to one, or to a disk.")
    package, extra = _SCHEMES[scheme]
    if not (importlib.util.find_spec(package) and importlib.util.find_spec("upath")):
        raise InputError(f"{name} needs {package}. In Maskwright's folder, run: pip install '.[{extra}]'")
    from pipeline.remote_paths import GS, S3

    # Other processes write there too, so no listing may be remembered.
    remote: Any = (S3 if scheme == "s3" else GS)(str(name).rstrip("/"), use_listings_cache=False)
    return remote


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def store_of(path: Any) -> tuple[Any, str]:
    """A remote path's fsspec file system, and its name there."""
    return path.fs, path.path.rstrip("/")


def files_under(folder: Path) -> dict[str, int]:
    """Sizes by relative name. In object storage, one listing costs far less than a request for each file."""
    if not is_remote(folder):
        sizes: dict[str, int] = {}
        for path in folder.rglob("*"):
            with suppress(FileNotFoundError):
                sizes |= {str(path.relative_to(folder)): path.stat().st_size} if path.is_file() else {}
        return sizes
    system, name = store_of(folder)
    found = system.find(name, detail=True)
    return {key[len(name) + 1 :]: entry["size"] for key, entry in found.items() if key.startswith(f"{name}/")}


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    if is_remote(path):
        system, name = store_of(path)
        if found := system.find(name):
            system.rm(found)
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """In object storage, `target` appears whole or not at all."""
    if is_remote(source) and not is_remote(target):
        system, name = store_of(source)
        system.get_file(name, str(target))
    elif is_remote(target) and not is_remote(source):
        system, name = store_of(target)
        system.put_file(str(source), name)
    else:
        shutil.copyfile(source, target)


def move(source: Path, target: Path) -> None:
    """At once on a disk, but file by file in object storage."""
    if is_remote(source):
        system, name = store_of(source)
        system.mv(name, store_of(target)[1], recursive=True)
    else:
        source.rename(target)


def read_range(path: Path, start: int, end: int | None = None) -> bytes:
    if is_remote(path):
        system, name = store_of(path)
        end = system.size(name) if end is None else end
        return system.cat_file(name, start=start, end=end) if end > start else b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(-1 if end is None else end - start)
