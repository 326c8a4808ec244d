"""Writing files so that nothing half-written is ever read, and checking them afterwards."""

import hashlib
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from pipeline.errors import DamagedError, InputError, as_full_disk
from pipeline.io.cache import cached
from pipeline.io.fan_out import Listing
from pipeline.io.paths import copy_file, files_under, is_link, is_remote, is_taken, move_file, remove

_FOLDER_MARKERS = ("marker.json", "checkpoint.json", "maskwright.json")


def digest(*parts: Any) -> str:
    """Returns a hash of JSON values, as 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Flushes a file or a folder to the disk, by fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(path: Path, replacing: "Sequence[StoredFile]" = ()) -> Iterator[Path]:
    """Yields a temporary local name for a file or folder, which becomes `path` once the block has succeeded.

    A file replaces the one at `path`. A folder's files join those that are there, and replace only `replacing`.
    """
    if is_remote(path):
        with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:
            yield (temporary := Path(folder, path.name))
            if temporary.is_file():
                copy_file(temporary, path)
            else:
                _join(temporary, path, replacing)
        return
    joins = path.is_dir()
    if path.is_symlink() and not joins:
        raise not_ours(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (path if joins else path.parent) / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            flush(written)
        if is_taken(path) and path.is_dir() != temporary.is_dir():
            raise not_ours(path)
        if joins:
            _join(temporary, path, replacing)
        else:
            os.replace(temporary, path)
        flush(temporary.parent)
    except Exception as error:
        if full := as_full_disk(error, path):
            raise full from error
        raise
    finally:
        remove(temporary)


def _join(local: Path, folder: Path, replacing: "Sequence[StoredFile]") -> None:
    """The files cannot appear at once, so the marker, which is written last, also comes last."""
    names = sorted(files_under(local), key=lambda name: (name in _FOLDER_MARKERS, name))
    for name in names:
        if is_taken(folder / name):  # An attempt that was cut short may have left the very same bytes.
            refuse_unless_listed(folder, name, [*replacing, StoredFile.describe(local / name, name)])
    for name in names:
        if is_remote(folder):
            copy_file(local / name, folder / name)
        else:
            move_file(local / name, folder / name)


def refuse_unless_listed(folder: Path, name: str, listed: "Sequence[StoredFile]") -> "list[StoredFile]":
    """Refuses a `name` in `folder` that holds anything but one of the `listed` files. Returns that one, if any."""
    if not is_taken(path := folder / name):
        return []
    alike = [file for file in listed if file.path == name and not is_link(path) and file.is_present(folder)]
    sha256 = file_sha256(path) if alike else None
    if not (same := [file for file in alike if file.sha256 == sha256]):
        raise not_ours(path)
    return same[:1]


def not_ours(path: Path) -> InputError:
    """Returns the error that refuses to replace or remove what may be a user's."""
    return InputError(
        f"{path} is in the way: Maskwright did not write it, or it has changed since. "
        "Move it away, or choose another output."
    )


def temporary_for(name: str) -> str | None:
    """Returns the name that one of `staged`'s temporary names stands in for, or None for any other name."""
    found = re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.tmp", name)
    return found[1] if found else None


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with staged(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def append_line(path: Path, line: str) -> None:
    """Appends a line to a local file. It starts a fresh line if a crash left the last one unfinished."""
    try:
        with path.open("ab+") as file:
            is_unfinished = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write((b"\n" if is_unfinished else b"") + line.encode() + b"\n")
    except OSError as error:
        raise as_full_disk(error, path) or error from None


class StoredFile(BaseModel):
    """A finished file, by its path under some root folder."""

    path: str
    size: int
    sha256: str

    @classmethod
    def describe(cls, local: Path, path: str) -> Self:
        """Returns the record of a file, with its size and hash.

        `local` has the bytes of the file that is, or is about to be, at `path`.
        """
        return cls(path=path, size=local.stat().st_size, sha256=file_sha256(local))

    def is_present(self, root: Path) -> bool:
        """Returns whether the file is under `root` with the right size. It does not check the hash."""
        path = root / self.path
        return path.is_file() and path.stat().st_size == self.size

    def is_among(self, listing: dict[str, int] | Listing) -> bool:
        """Returns whether a listing of the first folder in its path, or else of the root, has it at the right size."""
        return listing.get(self.path.split("/", 1)[-1]) == self.size

    def checked(self, root: Path) -> Path:
        """Returns a local path to the file, once its bytes are known to be the ones written."""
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
        """Writes the record atomically, with its format version."""
        record = {"format_version": self.FORMAT_VERSION, **self.model_dump(mode="json")}
        write_text(path, json.dumps(record, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a record, and raises `DamagedError` if it is missing or malformed."""
        try:
            record = json.loads(path.read_bytes())
            check_format_version(record["format_version"], cls.FORMAT_VERSION, path)
            return cls.model_validate(record)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing.") from None
        except (IsADirectoryError, ValueError, KeyError, TypeError, RecursionError, ValidationError):
            raise DamagedError(f"{path} is damaged: it is not the record that Maskwright wrote.") from None


def check_format_version(found: object, supported: int, path: Path) -> None:
    """Refuses a file whose format version is neither the supported one nor an earlier one."""
    if found not in range(1, supported + 1):
        raise InputError(f"{path} has format version {found}, and this Maskwright reads {supported}. Upgrade it.")
