"""Writing files so that nothing half-written is ever read, and checking them afterwards."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from pipeline.cache import cached
from pipeline.errors import DamagedError, InputError, as_full_disk
from pipeline.places import copy_file, is_remote

_FOLDER_MARKERS = ("marker.json", "checkpoint.json", "maskwright.json")


def digest(*parts: Any) -> str:
    """Names a list of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a temporary local name for a file or folder, which becomes `path` once the block has succeeded."""
    if is_remote(path):
        with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:
            yield (temporary := Path(folder, path.name))
            _upload(temporary, path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            flush(written)
        os.replace(temporary, path)
        flush(path.parent)
    except Exception as error:
        if full := as_full_disk(error, path):
            raise full from error
        raise
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        temporary.unlink(missing_ok=True)


def _upload(local: Path, path: Path) -> None:
    """A folder cannot appear at once there, so its marker, which is written last, is also sent last."""
    if local.is_file():
        copy_file(local, path)
        return
    for file in sorted(local.iterdir(), key=lambda file: (file.name in _FOLDER_MARKERS, file.name)):
        copy_file(file, path / file.name)


def write_text(path: Path, text: str) -> None:
    with staged(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def append_line(path: Path, line: str) -> None:
    """Starts a fresh line if a crash left the last one unfinished."""
    try:
        with path.open("ab+") as file:
            is_unfinished = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * is_unfinished + line.encode() + b"\n")
    except OSError as error:
        raise as_full_disk(error, path) or error from None


class StoredFile(BaseModel):
    """A finished file, by its path under some root folder."""

    path: str
    size: int
    sha256: str

    @classmethod
    def describe(cls, local: Path, path: str) -> Self:
        """`local` has the bytes of the file that is, or is about to be, at `path`."""
        return cls(path=path, size=local.stat().st_size, sha256=file_sha256(local))

    def is_present(self, root: Path) -> bool:
        path = root / self.path
        return path.is_file() and path.stat().st_size == self.size

    def is_among(self, listing: dict[str, int]) -> bool:
        """`listing` is `files_under` the file's own folder."""
        return listing.get(self.path.rpartition("/")[2]) == self.size

    def checked(self, root: Path) -> Path:
        """A local path to the file, once its bytes are known to be the ones written."""
        path = root / self.path

        def check(local: Path) -> None:
            if local.stat().st_size != self.size or file_sha256(local) != self.sha256:
                raise DamagedError(f"{path} is damaged: its size or hash is not the one recorded.")

        def fetch(local: Path) -> None:
            copy_file(path, local)
            check(local)

        try:
            if is_remote(path):
                return cached(self.sha256, self.size, fetch)
            check(path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedError(f"{path} is missing.") from None
        return path


class Marker(BaseModel):
    """A versioned JSON record. It is written last, so it vouches for the files that it lists."""

    FORMAT_VERSION: ClassVar[int] = 1

    def save(self, path: Path) -> None:
        record = {"format_version": self.FORMAT_VERSION, **self.model_dump(mode="json")}
        write_text(path, json.dumps(record, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            record = json.loads(path.read_bytes())
            check_format_version(record["format_version"], cls.FORMAT_VERSION, path)
            return cls.model_validate(record)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing.") from None
        except (ValueError, KeyError, TypeError, ValidationError):
            raise DamagedError(f"{path} is damaged: it is not the record that Maskwright wrote.") from None


def check_format_version(found: object, supported: int, path: Path) -> None:
    if found != supported:
        raise InputError(f"{path} has format version {found}, and this Maskwright reads {supported}. Upgrade it.")
