"""Refusing a source that has one file in two forms, such as packed and unpacked, which would double its text."""

import re
from collections import defaultdict

from pipeline.errors import InputError
from preprocess.corpus.file_names import DESCRIPTION
from preprocess.readers.archives import ARCHIVE_SUFFIX
from preprocess.readers.files import InputFile
from preprocess.readers.raw import BLOCK_SIZE
from preprocess.readers.streams import open_bytes

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def refuse_copies(files: list[InputFile]) -> None:
    """Raises InputError if two of a source's files seem to be forms of the same one."""
    _refuse_unpacked_members(files)
    for namesakes in (*_in_archives_of_one_name(files), *_compressed_forms(files)):
        starts: dict[bytes, InputFile] = {}
        for file in namesakes:
            with open_bytes(file) as (stream, _):
                start = stream.read(BLOCK_SIZE)
            if start and (first := starts.setdefault(start, file)) is not file:
                raise InputError(
                    f"{first.location} and {file.location} seem to be two forms of one file, and both would double "
                    "its text. Remove one, or name the others with a glob."
                )


def _stem(archive: str) -> str:
    return re.sub(rf"{ARCHIVE_SUFFIX}$", "", archive)


def _refuse_unpacked_members(files: list[InputFile]) -> None:
    """An archive is often left beside what came out of it, there or in a folder of its name."""
    sizes = {file.location: file.size for file in files if not file.member}
    for file in files:
        if sizes and file.member and file.size and not DESCRIPTION.search(file.name):
            archive = file.member.archive
            for folder in (archive.rpartition("/")[0], _stem(archive)):
                if sizes.get(copy := folder + file.location[len(archive) :]) == file.size:
                    raise InputError(
                        f"{copy} seems to be unpacked from {archive}, and both would double its text. "
                        "Give either the archive or the unpacked files."
                    )


def _in_archives_of_one_name(files: list[InputFile]) -> list[list[InputFile]]:
    """The members that `a.tar` and `a.zip` may share. Only one of the two may have a folder at its top."""
    stems = {archive: _stem(archive) for archive in {file.member.archive for file in files if file.member}}
    if len({*stems.values()}) == len(stems):
        return []
    alike: defaultdict[tuple[str, str, int], dict[str, InputFile]] = defaultdict(dict)
    for file in files:
        if file.member and not DESCRIPTION.search(file.name):
            archive = file.member.archive
            alike[stems[archive], file.name.rpartition("/")[2], file.size].setdefault(archive, file)
    return [list(found.values()) for found in alike.values() if len(found) > 1]


def _compressed_forms(files: list[InputFile]) -> list[list[InputFile]]:
    """Files such as `a.txt` and `a.txt.gz`."""
    alike = defaultdict(list)
    for file in files:
        if file.location.endswith(_COMPRESSED):
            alike[file.location.rpartition(".")[0]].append(file)
    for file in files:
        if file.location in alike:
            alike[file.location].insert(0, file)
    return [found for found in alike.values() if len(found) > 1]
