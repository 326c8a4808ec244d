"""Taking an archive for a folder: its members become a source's files."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.run import events
from preprocess.corpus.file_names import BOOKKEEPING
from preprocess.readers.archives import ARCHIVE_SUFFIX, Entry, entries_of, is_named_as_archive
from preprocess.readers.files import InputFile, escape_undecodable
from preprocess.readers.listing import matches
from preprocess.readers.members import archive_of

_INTO_AN_ARCHIVE = re.compile(rf"(.*{ARCHIVE_SUFFIX})/(.+)")
_MOST_NAMED = 3


def inner_path(path: str) -> tuple[str, str] | None:
    """Divides a path such as `a.zip/en/*.txt` into the archives' path and the pattern within them."""
    found = _INTO_AN_ARCHIVE.fullmatch(path)
    return (found[1], found[2]) if found else None


def with_members(files: list[InputFile], source: Source, path: str, pattern: str = "") -> list[InputFile]:
    """Replaces each archive among `files`, which `path` names, by its members, or by those that match `pattern`."""
    found: list[InputFile] = []
    for file in files:
        if is_named_as_archive(file) and (entries := entries_of(file)) is not None:
            found += _members(replace(file, source=source), entries, pattern, is_root=file.location == path)
        elif not pattern:
            found.append(file)
    return sorted(found, key=lambda file: file.name.replace("/", "\0"))


def _members(archive: InputFile, entries: list[Entry], pattern: str, is_root: bool) -> Iterator[InputFile]:
    files = [entry for entry in entries if entry.member]
    parts = pattern.split("/") if pattern else []
    if any(f"{entry.name}/".startswith(f"{pattern}/") for entry in files):  # As on a disk, a real name is no glob.
        root, parts = parts, list(map(glob.escape, parts))
    else:
        root = list(takewhile(lambda part: not glob.has_magic(part), parts))
    kept = [entry for entry in files if matches(entry.name.split("/"), parts)]
    if not (kept or pattern):
        raise InputError(f"{archive.location} is an archive with no file to read. Leave it out.")
    if not pattern and len(tops := {entry.name.rpartition("/")[0].partition("/")[0] for entry in kept}) == 1:
        root = [top for top in tops if top]  # The archive of a folder gives the names that the folder does.
    for entry in kept:
        below = "/".join(entry.name.split("/")[len(root) :]) or root[-1]
        yield replace(
            archive,
            location=f"{archive.location}/{entry.name}",
            real=f"{archive.real}/{entry.name}",
            name=below if is_root else f"{archive.name}/{entry.name}",
            size=entry.size,
            member=entry.member,
        )


def report_skipped_members(files: list[InputFile]) -> None:
    """Tells the user which members of these files' archives are not read, and why."""
    members = {file.location: file for file in files if file.member}
    skipped = defaultdict(list)
    for file in {file.member.archive: file for file in files if file.member}.values():
        archive = archive_of(file)
        base = archive.location.rpartition("/")[2]
        for entry in entries_of(archive) or []:
            is_unwanted = "/." in f"/{entry.name}" or BOOKKEEPING.search(entry.name)
            if not entry.member:
                skipped[entry.reason].append(f"{base}/{entry.name}")
            elif is_unwanted and f"{archive.location}/{entry.name}" not in members:
                skipped["hidden or bookkeeping files"].append(f"{base}/{entry.name}")
    for reason, names in skipped.items():
        others = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
        events.notice(f"Skipped, as {reason}: {escape_undecodable(', '.join(names[:_MOST_NAMED]))}{others}.")
