"""Finding a corpus's files, and opening them."""

import glob
import gzip
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

from pipeline.config.source import Source
from pipeline.errors import InputError


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    name: str  # The path below its source's root, which stays the same when the corpus moves.
    size: int
    modified: int  # ns
    source: Source
    key: str  # The setting that named it.


def list_files(sources: Sequence[Source], key: str, excluded: Sequence[Path] = ()) -> list[CorpusFile]:
    """Every file of `sources`, leaving out hidden ones in folders and all under `excluded`."""
    files: dict[Path, CorpusFile] = {}
    excluded = [path.resolve() for path in excluded]
    for source in sources:
        root, paths = _expand(source.path)
        resolved = ((path, Path(os.path.realpath(path))) for path in paths)
        kept = [(path, real) for path, real in resolved if not any(map(real.is_relative_to, excluded))]
        if not kept:
            where = " outside the run's own folders" if any(map(root.is_relative_to, excluded)) else ""
            raise InputError(f"{key}: no files{where} match {source.path}. Check the path.")
        for path, real in kept:
            if not path.is_file():
                raise InputError(f"{path} is a broken link or not a regular file. Remove it from the corpus.")
            status = path.stat()
            if status.st_size == 0:
                raise InputError(f"{path} is empty. Remove it, or narrow {key} so that it is left out.")
            if real in files:
                raise InputError(f"{key} names {path} twice, which would double its text. Give it once.")
            files[real] = CorpusFile(path, str(path.relative_to(root)), status.st_size, status.st_mtime_ns, source, key)
    return list(files.values())


def _expand(pattern: str) -> tuple[Path, list[Path]]:
    root = Path(pattern)
    while not root.exists():
        root = root.parent
    if root == Path(pattern):
        return (root, list(_walk(root))) if root.is_dir() else (root.parent, [root])
    matches = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return root, sorted({path for match in matches for path in _walk(root / match)})


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from _walk(child)


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedIOBase]:
    """The file's bytes, unpacked if they are gzip's."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def is_compressed(path: Path) -> bool:
    with open_bytes(path) as file:
        return isinstance(file, gzip.GzipFile)
