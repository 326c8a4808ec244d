"""Listing a corpus's files, and telling whether a folder is a source tree, many small texts, or data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.hub.datasets import is_on_hub, source_place
from pipeline.io.nested import parse_json
from preprocess.corpus.archived import inner_path, with_members
from preprocess.corpus.copies import refuse_copies
from preprocess.corpus.file_names import (
    BOOKKEEPING,
    DESCRIPTION,
    MARKUP,
    NAMED_AFTER_SPLIT,
    is_code,
    is_data,
)
from preprocess.corpus.hub_files import hub_files
from preprocess.readers.archives import is_named_as_archive
from preprocess.readers.files import Context, InputFile, real_name
from preprocess.readers.head import BY_SUFFIX
from preprocess.readers.listing import files_of
from preprocess.readers.megatron import index_of, without_indexes
from preprocess.readers.raw import open_raw

# So many plain-text files, this small on average, are a document each.
_MANY_FILES, _SMALL_FILE = 50, 100_000


def list_files(sources: Sequence[Source], key: str, excluded: Sequence[Path] = ()) -> list[InputFile]:
    """Lists every file of `sources`, leaving out hidden ones in folders and all under `excluded`."""
    files: dict[str, InputFile] = {}
    ours = tuple(f"{real_name(path)}/" for path in excluded)
    for source in sources:
        if not (found := _files_and_members(source, key, ours) or _by_prefix(source, key, ours)):
            is_ours = f"{real_name(source_place(source.path))}/".startswith(ours)
            where = " outside the run's own folders" if is_ours else ""
            raise InputError(f"{key}: no files{where} match {source.path}. Check the path.")
        if not any(file.size for file in found):
            raise InputError(f"{found[0].location} is empty. Check the path.")
        if (context := _context_of(found)) != Context():
            found = [replace(file, context=context) for file in found]
        if context.folder != "source tree":
            found = without_indexes(found)
        if context.folder != "source tree" or any(file.member for file in found):
            refuse_copies(found)
        for file in found:
            if files.setdefault(file.real, file) is not file:
                raise InputError(f"{key} names {file.location} twice, which would double its text. Give it once.")
    return list(files.values())


def _by_prefix(source: Source, key: str, excluded: tuple[str, ...]) -> list[InputFile]:
    """Megatron names a dataset by what its two files' names begin with."""
    if is_on_hub(source.path) or inner_path(source.path) or source.format != "auto":
        return []
    found = files_of(source.model_copy(update={"path": f"{source.path}.bin"}), key, excluded)
    return [replace(file, source=source) for file in found if index_of(file)]


def _files_and_members(source: Source, key: str, ours: tuple[str, ...]) -> list[InputFile]:
    """An archive stands for its members, unless it is a small part of a source tree, and so just a binary file."""

    def listed(path: str) -> list[InputFile]:
        part = source if path == source.path else source.model_copy(update={"path": path})
        return hub_files(part, key) if is_on_hub(path) else files_of(part, key, ours)

    found = _without_bookkeeping(listed(source.path))
    if not found and (inner := inner_path(source.path)):
        return _without_bookkeeping(with_members(listed(inner[0]), source, *inner))
    archived = sum(file.size for file in found if is_named_as_archive(file))
    if archived and (2 * archived > sum(file.size for file in found) or _context_of(found).folder != "source tree"):
        return _without_bookkeeping(with_members(found, source, source.path))
    return found


def _context_of(files: list[InputFile]) -> Context:
    if files[0].source.reading.keys() - {"encoding", "control_tokens", "format", "layout"}:
        return Context()
    code = [file.size for file in files if is_code(file)]
    others = [file for file in files if not (file.suffix in MARKUP or DESCRIPTION.search(file.name))]
    # A few scripts beside their data are no source tree. A project has small JSON and text files of its own.
    data = [file for file in others if is_data(file) or (file.size > 10 * _SMALL_FILE and not is_code(file))]
    is_dataset = any(NAMED_AFTER_SPLIT.fullmatch(file.name.removeprefix("data/")) for file in data)
    texts = sum(file.size for file in data if file.suffix in (*BY_SUFFIX, "txt", ""))
    texts += sum(file.size for file in others if index_of(file))
    if len(code) > max(1, len(others) / 2) and sum(code) > texts and not is_dataset:
        return Context("source tree")
    is_small = len(files) >= _MANY_FILES and sum(file.size for file in files) < _SMALL_FILE * len(files)
    return Context("small texts" if is_small else "data")


def _without_bookkeeping(files: list[InputFile]) -> list[InputFile]:
    """A folder that `datasets` saved also holds descriptions, and caches that repeat its rows."""
    saved: dict[str, set[str]] = {}
    for file in files:
        if file.location.endswith("/state.json") and file.size < 2**24:
            folder = file.location.rpartition("/")[0]
            with open_raw(file) as stream, suppress(ValueError, KeyError, TypeError):
                saved[folder] = {f"{folder}/{one['filename']}" for one in parse_json(stream.read())["_data_files"]}
    listed = set().union(*saved.values())
    if missing := listed and listed - {file.location for file in files}:
        raise InputError(f"{min(missing)} is missing, though the dataset's state.json lists it. Copy the folder again.")
    return [
        file
        for file in files
        if file.location in listed or not (file.location.rpartition("/")[0] in saved or BOOKKEEPING.search(file.name))
    ]
