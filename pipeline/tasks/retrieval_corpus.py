"""The documents of a retrieval task, which are never in memory together, and a run's own copy of them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Self

from pipeline.io.paths import children, copy_file, remove, remove_if_empty
from pipeline.io.storage import staged, temporary_for
from pipeline.ragged import Columns
from pipeline.run.files import KEY
from pipeline.shards.arrow_file import ArrowFile

Part = Columns  # A few documents, as the strings `id` and `text`.

_PARTS_IN_A_FILE = 256
_FILE_NAME = re.compile(rf"{KEY}-\d{{5,}}\.arrow")


def strings_of(part: Part, name: str) -> list[bytes]:
    """Returns the `id` or the `text` of each of a part's documents."""
    return [part[name][row].tobytes() for row in range(len(part[name]))]


@dataclass(frozen=True)
class RetrievalCorpus:
    """The record of a retrieval task's documents: how many there are, and where a run keeps them."""

    documents: int
    parts: int
    digest: str  # of the ids and texts
    files: list[ArrowFile] = field(default_factory=list)  # in a run's folder, with a record batch for each part

    def stored(self, folder: Path, parts: Iterable[Part]) -> Self:
        """Writes the documents to `folder`, and returns the record with their files."""
        left, files = iter(parts), list[ArrowFile]()
        while batches := list(islice(left, _PARTS_IN_A_FILE)):
            files.append(ArrowFile.write(folder, f"{self.digest}-{len(files):05}.arrow", batches))
        return replace(self, files=files)

    def is_in(self, folder: Path) -> bool:
        """Returns whether `folder` has all of its files."""
        return bool(self.files) and all(file.is_present(folder) for file in self.files)

    def copy(self, source: Path, folder: Path) -> None:
        """Copies its files from one run's folder to another's."""
        for file in self.files:
            with staged(folder / file.path) as temporary:
                copy_file(file.checked(source), temporary)

    def read(self, folder: Path) -> Iterator[Part]:
        """Yields the parts from the files in `folder`, of which one is mapped at a time."""
        for file in self.files:
            yield from file.read(folder)


def remove_other_corpora(folder: Path, kept: Iterable[RetrievalCorpus]) -> None:
    """Removes from `folder` the files of the corpora that are not `kept`."""
    names = {file.path for corpus in kept for file in corpus.files}
    for path in children(folder):
        if _FILE_NAME.fullmatch(temporary_for(path.name) or path.name) and path.name not in names:
            remove(path)
            remove_if_empty(folder)
