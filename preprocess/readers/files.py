"""Finding a corpus's files, on a disk or in object storage. There may be millions, so names stay strings."""

import glob
import json
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.places import is_remote, place, store_of

# What Spark and Hadoop leave beside their output.
_BOOKKEEPING = frozenset({"_SUCCESS", "_metadata", "_common_metadata"})


@dataclass(frozen=True, slots=True)
class CorpusFile:
    location: str  # A path or a URL.
    real: str  # The same, with links followed.
    name: str  # The path below its source's root, which stays the same when the corpus moves.
    size: int
    modified: int | str  # In ns, or an object's tag of its content.
    source: Source
    key: str  # The setting that named it.
    content: bytes | None = field(default=None, compare=False, repr=False)  # If it was fetched ahead.

    @property
    def path(self) -> Path:
        return place(self.location)

    @property
    def label(self) -> str:
        """Its name, in a form that any text file can hold."""
        return printable(self.name)


def printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def real_name(path: Path) -> str:
    return str(path).rstrip("/") if is_remote(path) else os.path.realpath(path)


def list_files(sources: Sequence[Source], key: str, excluded: Sequence[Path] = ()) -> list[CorpusFile]:
    """Every file of `sources`, leaving out hidden ones in folders and all under `excluded`."""
    files: dict[str, CorpusFile] = {}
    ours = tuple(f"{real_name(path)}/" for path in excluded)
    for source in sources:
        try:
            found = list((_list_objects if is_remote(place(source.path)) else _list_disk)(source, key, ours))
        except OSError as error:
            raise InputError(
                f"{key}: {error.filename or source.path} cannot be listed ({error.strerror or error}). "
                "Check the path, and your access to it."
            ) from None
        kept = _without_bookkeeping([file for file in found if not f"{file.real}/".startswith(ours)])
        if not kept:
            is_ours = f"{real_name(place(source.path))}/".startswith(ours)
            where = " outside the run's own folders" if is_ours else ""
            raise InputError(f"{key}: no files{where} match {source.path}. Check the path.")
        for file in sorted(kept, key=lambda file: file.name.replace("/", "\0")):
            if not file.size:
                raise InputError(f"{file.location} is empty. Remove it, or narrow {key} so that it is left out.")
            if files.setdefault(file.real, file) is not file:
                raise InputError(f"{key} names {file.location} twice, which would double its text. Give it once.")
    return list(files.values())


def partner_of(file: CorpusFile) -> CorpusFile:
    """The file that its source's `parallel` names."""
    key = f"{file.key}.parallel"
    partner, *others = list_files([Source(path=file.source.parallel or "", encoding=file.source.encoding)], key)
    if others or partner.real == file.real:
        raise InputError(f"{key}={file.source.parallel} must be one file, other than {file.location}. Name it.")
    return replace(partner, key=file.key)


def _list_disk(source: Source, key: str, ours: tuple[str, ...]) -> Iterator[CorpusFile]:
    root = pattern = Path(source.path)
    while not root.exists():
        root = root.parent
    if root != pattern:
        names = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    else:
        root, names = (root, [""]) if root.is_dir() else (root.parent, [root.name])
    prefix, real_folder = os.path.join(root, ""), cache(os.path.realpath)
    # A glob such as `**` matches both a folder and what is in it.
    pending = list({name.rstrip("/") for name in names})
    matched = set(pending)
    while pending:
        location = prefix + (name := pending.pop())
        folder, _, base = location.rpartition("/")
        status, real = os.lstat(location), f"{real_folder(folder or '/')}/{base}"
        if stat.S_ISLNK(status.st_mode) and os.path.exists(location):
            status, real = os.stat(location), os.path.realpath(location)
            if f"{real_folder(folder)}/".startswith(f"{real}/"):
                raise InputError(f"{location} is a link to a folder that holds it. Remove it from the corpus.")
        if f"{real}/".startswith(ours):
            continue
        if stat.S_ISDIR(status.st_mode):
            above = f"{name}/" if name else ""
            inside = (above + child for child in os.listdir(location) if child[0] != ".")
            pending += (child for child in inside if child not in matched)
        elif stat.S_ISREG(status.st_mode):
            real = location if real == location else real
            yield CorpusFile(location, real, name, status.st_size, status.st_mtime_ns, source, key)
        else:
            raise InputError(f"{location} is a broken link or not a regular file. Remove it from the corpus.")


def _list_objects(source: Source, key: str, _: tuple[str, ...]) -> Iterator[CorpusFile]:
    """One listing of the folder in which the pattern starts."""
    scheme, _separator, pattern = source.path.rstrip("/").partition("://")
    parts = pattern.split("/")
    fixed = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    if not fixed:
        raise InputError(f"{key}: the bucket of {source.path} is a pattern. Write out its name.")
    root = "/".join(parts[:fixed])
    system = store_of(place(f"{scheme}://{root}"))[0]
    try:
        found = system.find(root, detail=True)
    except Exception as error:  # Each store's client has errors of its own, as for missing credentials.
        raise OSError(str(error)) from None
    for name, entry in found.items():
        below = name[len(root) + 1 :]
        if entry["type"] != "file" or name.endswith("/"):
            continue
        if name == pattern or (name.startswith(f"{root}/") and _matches(below.split("/"), parts[fixed:])):
            url = f"{scheme}://{name}"
            yield CorpusFile(url, url, below or parts[-1], entry["size"], _version(entry), source, key)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As on a disk: a pattern that names a folder takes all in it, and only a written dot matches a hidden name."""
    if not pattern:
        return not any(part.startswith(".") for part in parts)
    if not parts:
        return False
    is_visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (is_visible and _matches(parts[1:], pattern))
    return is_visible and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _version(entry: dict[str, Any]) -> str:
    tags = (entry.get(tag) for tag in ("ETag", "md5Hash", "generation", "LastModified", "updated"))
    return str(next(filter(None, tags), "")).strip('"')


def _without_bookkeeping(files: list[CorpusFile]) -> list[CorpusFile]:
    """A folder that `datasets` saved also holds descriptions, and caches that repeat its rows."""
    saved: dict[str, set[str]] = {}
    for file in files:
        folder, _, base = file.location.rpartition("/")
        if base == "state.json" and (listed := _entry_of(file, "_data_files")) is not None:
            saved[folder] = {entry["filename"] for entry in listed}
        elif base == "dataset_dict.json" and (splits := _entry_of(file, "splits")) is not None:
            if len(splits) > 1:
                raise InputError(
                    f"{folder} holds the splits {', '.join(splits)}. "
                    f"Name the one to read, as in {file.key}={folder}/{'train' if 'train' in splits else splits[0]}."
                )
            saved[folder] = set()
    missing = {f"{folder}/{name}" for folder, names in saved.items() for name in names}
    kept = []
    for file in files:
        folder, _, base = file.location.rpartition("/")
        if base in saved[folder] if folder in saved else base not in _BOOKKEEPING:
            kept.append(file)
            missing.discard(file.location)
    if missing:
        raise InputError(f"{min(missing)} is missing, though the dataset's state.json lists it. Copy the folder again.")
    return kept


def _entry_of(file: CorpusFile, name: str) -> Any:
    try:
        return json.loads(file.path.read_bytes())[name] if file.size < 2**24 else None
    except (ValueError, KeyError, TypeError):
        return None
