"""Dividing a corpus into groups, each one task's reading. They depend on the input and config alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.schema import Config, DataConfig
from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.run_folder import RunFolder
from pipeline.storage import digest
from preprocess.chinese import ChineseSegmenter
from preprocess.readers.dictionary import dictionary_digest
from preprocess.readers.documents import Piece
from preprocess.readers.files import CorpusFile, is_compressed, list_files
from preprocess.readers.probe import probe_source

_GZIP_RATIO = 3


@dataclass(frozen=True)
class Group:
    pieces: tuple[Piece, ...]
    held_out: bool  # from `data.valid`

    @property
    def size(self) -> int:
        """Bytes of text, roughly."""
        return sum(_text_size(piece.file) if piece.end is None else piece.end - piece.start for piece in self.pieces)

    @property
    def identity(self) -> list[Any]:
        """Changes whenever the documents might."""
        return [[str(piece.file.path), *_describe(piece.file), piece.start, piece.end] for piece in self.pieces]


@dataclass(frozen=True)
class Corpus:
    train: list[CorpusFile]
    valid: list[CorpusFile]
    data: DataConfig

    @classmethod
    def of(cls, config: Config) -> "Corpus":
        if not config.corpus:
            raise InputError("No corpus is given. Add corpus=PATH: a file, a folder or a quoted glob.")
        run = RunFolder.of(config)
        shards = [run.shards / name for name in ("store", "examples", "tokenizers")]
        reserved = [*shards, run.tokenizer, run.manifest, run.checkpoints, run.logs, run.export, run.scratch]
        reserved += [run.config, run.metrics]
        # Until the run has started, what lies there is the user's, unless other runs share the shards.
        own = reserved if run.config.is_file() else [run.logs / "lock", *(shards if config.data.dir else [])]
        corpus = cls(
            list_files(config.corpus, "corpus", own), list_files(config.data.valid, "data.valid", own), config.data
        )
        for file in corpus.train + corpus.valid:
            if any(map(file.path.is_relative_to, reserved)):
                raise InputError(f"{file.path} lies where the run keeps its own files. Choose another output.")
        held_out = {file.path.resolve() for file in corpus.valid}
        if held_out and (shared := held_out.intersection(file.path.resolve() for file in corpus.train)):
            raise InputError(f"{min(shared)} is in both corpus and data.valid. Keep it in one.")
        return corpus

    @property
    def digest(self) -> str:
        """Stays the same when the files move."""
        words = [dictionary_digest(Path(self.data.dictionary))] if self.data.dictionary else []
        return digest(*([_describe(file) for file in files] for files in (self.train, self.valid)), *words)

    def probe(self) -> None:
        """Finds the usual mistakes at once, before any work."""
        for source, files in _by_source(self.train + self.valid).items():
            probe_source(source, files)
        if segmenter := ChineseSegmenter.of(self.data):
            segmenter.check_dictionary()

    def groups(self, shard_size: int) -> list[Group]:
        return [
            Group(pieces, held_out)
            for files, held_out in ((self.train, False), (self.valid, True))
            for source_files in _by_source(files).values()
            for pieces in _divide(source_files, shard_size)
        ]


def _by_source(files: list[CorpusFile]) -> dict[Source, list[CorpusFile]]:
    sources: dict[Source, list[CorpusFile]] = {}
    for file in files:
        sources.setdefault(file.source, []).append(file)
    return sources


def _describe(file: CorpusFile) -> list[Any]:
    return [file.name, file.size, file.modified, file.source.reading]


def _text_size(file: CorpusFile) -> int:
    return file.size * (_GZIP_RATIO if file.name.endswith(".gz") else 1)


def _divide(files: list[CorpusFile], shard_size: int) -> Iterator[tuple[Piece, ...]]:
    small = []
    for file in files:
        if _text_size(file) < shard_size // 4:
            small.append(file)
        elif file.size <= shard_size or file.source.layout == "file" or is_compressed(file.path):
            yield (Piece(file),)
        else:
            count = -(-file.size // shard_size)
            for part in range(count):
                yield (Piece(file, file.size * part // count, file.size * (part + 1) // count),)
    yield from _bundle([(int(digest(file.name), 16), file) for file in small], shard_size)


def _bundle(hashed: list[tuple[int, CorpusFile]], shard_size: int) -> Iterator[tuple[Piece, ...]]:
    """Halves small files by a bit of their names' hashes until they fit, so a new file disturbs one group."""
    if sum(_text_size(file) for _, file in hashed) > shard_size:
        for bit in (0, 1):
            yield from _bundle([(bits >> 1, file) for bits, file in hashed if bits & 1 == bit], shard_size)
    elif hashed:
        yield tuple(Piece(file) for _, file in hashed)
