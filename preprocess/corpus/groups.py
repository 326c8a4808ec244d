"""Dividing a corpus into groups, each one task's reading. They depend on the input and config alone."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from pipeline.config.data import DataConfig
from pipeline.config.schema import Config
from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.io.paths import place
from pipeline.io.storage import digest
from pipeline.run import events
from pipeline.run.files import MANIFEST_PARTS
from pipeline.run.folder import RunFolder
from pipeline.shards import vectors
from pipeline.tokenizer.base import Tokenizer
from preprocess.corpus.bundles import Bundle
from preprocess.corpus.detect import detect_form
from preprocess.corpus.document import READER_VERSION
from preprocess.corpus.file_names import CARD, TRAIN, VALIDATION
from preprocess.corpus.folders import list_files
from preprocess.corpus.parallel import partner_of
from preprocess.corpus.probe import probe_source
from preprocess.corpus.splits import by_split
from preprocess.corpus.tokenised import decoder_for
from preprocess.corpus.tokenised_checks import check_tokenised_run
from preprocess.corpus.tokens import with_tokenizer
from preprocess.readers.columnar import part_sizes
from preprocess.readers.cursor import Piece
from preprocess.readers.files import InputFile, real_name
from preprocess.readers.megatron import index_of
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.chinese_dictionary import dictionary_digest

_COMPRESSION_RATIO = 3
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".parquet")
# Up to so many shards' worth, a file that cannot be split is not worth unpacking.
_MOST_SHARDS_IN_A_TASK = 2
_MOST_FILES_IN_A_TASK = 20_000  # Opening a tiny file costs more than tokenising it.
_FILES_OPENED_AT_ONCE = 8
_SHARD_FOLDERS = ("store", "examples", "tokenizers", "units", "removed", "counts", "links", "entities")


@dataclass(frozen=True)
class Group:
    """What one task reads: whole files, or one part of a file, of one source."""

    pieces: tuple[Piece] | Bundle
    held_out: bool  # from `data.valid`, or a dataset's validation split
    size: int  # Bytes of text, roughly.
    packed: bool = False  # A file that is to be unpacked, or one of its chunks.
    decoded_by: str = ""  # The tokenizer's fingerprint, if the chunks hold text that it decoded.

    @property
    def source(self) -> Source:
        return self.pieces.source if isinstance(self.pieces, Bundle) else self.pieces[0].file.source

    @property
    def identity(self) -> str:
        """A digest that changes whenever the documents might."""
        if isinstance(self.pieces, Bundle):
            return digest(READER_VERSION, self.source.reading, repr(self.pieces.context), self.pieces.digest)
        (piece,) = self.pieces
        part = piece.file.location, *_describe(piece.file), piece.start, piece.end, self.packed
        return digest(READER_VERSION, self.source.reading, repr(piece.file.context), part)


@dataclass(frozen=True)
class Corpus:
    """The input files of a run, divided into training and validation."""

    train: list[InputFile]
    valid: list[InputFile]
    config: Config
    left_out: dict[str, list[InputFile]]  # By what they are, such as a test split.

    @classmethod
    def of(cls, config: Config) -> "Corpus":
        """Lists the files that the config names, without the run's own. Refuses a file that is on both sides."""
        if not config.corpus:
            raise InputError("No corpus is given. Add corpus=PATH: a file, a folder or a quoted glob.")
        run = RunFolder.of(config).published()
        shards = [run.shards / name for name in _SHARD_FOLDERS]
        reserved = [*shards, run.tokenizer, run.manifest, run.checkpoints, run.logs, run.export, run.scratch]
        reserved += [run.config, run.metrics, run.root / "export-data", run.root / "report.html"]
        reserved += [run.evals, run.eval_corpora]
        reserved += [run.initial, run.scores, *map(run.manifest.with_name, (MANIFEST_PARTS, *vectors.FILE_NAMES))]
        # Until the run has started, what lies there is the user's, unless other runs share the shards.
        locks = run.logs / "lock", run.logs / "lease"
        own = reserved if run.config.is_file() else [*locks, *(shards if config.data.dir else [])]
        corpus = cls._by_splits(
            config, list_files(config.corpus, "corpus", own), list_files(config.data.valid, "data.valid", own)
        )
        ours = tuple(f"{real_name(path)}/" for path in reserved)
        for file in corpus.train + corpus.valid:
            if f"{file.real}/".startswith(ours):
                raise InputError(f"{file.location} lies where the run keeps its own files. Choose another output.")
        if shared := {file.real for file in corpus.valid}.intersection(file.real for file in corpus.train):
            raise InputError(f"{min(shared)} is in both corpus and data.valid. Keep it in one.")
        return corpus

    @classmethod
    def _by_splits(cls, config: Config, files: list[InputFile], valid_files: list[InputFile]) -> "Corpus":
        """A dataset's validation split stands in for the default `data.valid_fraction`, if every source has one."""
        sources, valid_sources = ([by_split(own) for _, own in _by_source(side)] for side in (files, valid_files))
        train = [file for splits in sources for file in _take(splits, TRAIN)]
        valid = [file for splits in valid_sources for file in _take(splits, VALIDATION)]
        is_default = config.data.valid_fraction == DataConfig().valid_fraction
        if is_default and config.objective.HOLDS_OUT_TEXT and all(VALIDATION in splits for splits in sources):
            valid += [file for splits in sources for file in splits.pop(VALIDATION)]
        used, left_out = {file.real for file in train + valid}, defaultdict[str, list[InputFile]](list)
        for splits in sources + valid_sources:
            for kind, own in splits.items():
                left_out[kind] += [file for file in own if file.real not in used]
        return cls(train, valid, config, {kind: own for kind, own in left_out.items() if own})

    @property
    def digest(self) -> str:
        """A digest of the files and how they are read, which stays the same when they move."""
        words = [dictionary_digest(place(name))] if (name := self.config.data.dictionary) else []
        sides = (
            [[source.reading, digest(list(map(_describe, files)))] for source, files in _by_source(side)]
            for side in (self.train, self.valid)
        )
        return digest(*sides, *words)

    def probe(self) -> None:
        """Looks into each source's files to find the usual mistakes before any work."""
        tokenised = [
            probe_source(source, with_tokenizer(files, self.config, is_copied=False))
            for source, files in _by_source(self.train) + _by_source(self.valid)
        ]
        check_tokenised_run(self.config, tokenised)
        if self.valid and not self.config.data.valid:
            events.notice(f"Validating on the corpus's own split: {_named(self.valid)}.")
        for kind, files in self.left_out.items():
            events.notice(f"Left out, as a dataset's {kind}: {_named(files)}. To read such a file, name it by itself.")
        if segmenter := ChineseSegmenter.of(self.config.data):
            segmenter.check_dictionary()

    def groups(self, shard_size: int, tokenizer: Tokenizer | None = None) -> list[Group]:
        """Divides the files into groups of about `shard_size` bytes of text. The parts of a file follow one another.

        `tokenizer` stands in for the run's, before that is saved.
        """
        return [
            group
            for side, held_out in ((self.train, False), (self.valid, True))
            for _, files in _by_source(side)
            for group in _divide(with_tokenizer(files, self.config, tokenizer=tokenizer), held_out, shard_size)
        ]


def _by_source(files: list[InputFile]) -> list[tuple[Source, list[InputFile]]]:
    return [(source, list(found)) for source, found in groupby(files, lambda file: file.source)]


def _take(splits: dict[str, list[InputFile]], wanted: str) -> list[InputFile]:
    """That split, or else the only one: a source that has nothing else was named for it."""
    kinds = [wanted] if wanted in splits else [kind for kind in splits if kind != CARD]
    if kinds[1:]:
        first = splits[kinds[0]][0]
        raise InputError(
            f"{first.source.path} has a {' and a '.join(kinds)}, but no {wanted}. "
            f"Name the files to read, as in {first.key}={first.location}."
        )
    return splits.pop(kinds[0])


def _named(files: list[InputFile]) -> str:
    return ", ".join(file.label for file in files[:3]) + (f" and {len(files) - 3:,} more" if files[3:] else "")


def _describe(file: InputFile) -> tuple[Any, ...]:
    second = partner_of(file) if file.source.parallel else index_of(file)
    return file.name, file.size, file.modified, *(_describe(second) if second else ())


def _text_size(file: InputFile) -> int:
    sides = 2 if file.source.parallel else 1
    return sides * file.size * (_COMPRESSION_RATIO if file.name.endswith(_COMPRESSED) else 1)


def _divide(files: list[InputFile], held_out: bool, shard_size: int) -> Iterator[Group]:
    least = 0 if files[0].source.parallel else shard_size // 4  # A bundle knows nothing of a second file.
    indexed = {file.location for file in files if index_of(file)}
    large = [file for file in files if _text_size(file) >= least or file.location in indexed]
    with ThreadPoolExecutor(_FILES_OPENED_AT_ONCE) as pool:
        for groups in pool.map(lambda file: _split(file, held_out, shard_size), large):
            yield from groups
    small = [file for file in files if _text_size(file) < least and file.location not in indexed]
    yield from _bundle(small, held_out, shard_size)


def _split(file: InputFile, held_out: bool, shard_size: int) -> list[Group]:
    size, most = _text_size(file), _MOST_SHARDS_IN_A_TASK * shard_size
    if size <= shard_size:
        return [Group((Piece(file),), held_out, size)]
    form = detect_form(file)
    if form.is_seekable and not (file.member and file.member.kind == "zip"):
        count = -(-file.size // shard_size)
        bounds = pairwise(file.size * part // count for part in range(count + 1))
        return [Group((Piece(file, start, end),), held_out, end - start) for start, end in bounds]
    parts = part_sizes(file, form, form.fields) if form.is_columnar else None
    if parts and max(parts) <= most:
        runs = _runs(parts, shard_size)
        return [Group((Piece(file, start, end),), held_out, sum(parts[start:end])) for start, end in runs]
    size = sum(parts) if parts else file.size * (_COMPRESSION_RATIO if form.compression else 1)
    size *= 2 if file.source.parallel else 1
    decoded_by = decoder_for(file).tokenizer.fingerprint if form.is_tokenised else ""
    return [Group((Piece(file),), held_out, size, size > most and form.layout != "file", decoded_by)]


def _runs(sizes: list[int], shard_size: int) -> Iterator[tuple[int, int]]:
    """Divides row groups into runs of about equal size."""
    total = max(sum(sizes), 1)
    count, start, filled = -(-total // shard_size), 0, 0
    for end, size in enumerate(sizes, 1):
        if (filled + size) * count // total > filled * count // total or end == len(sizes):
            yield start, end
            start = end
        filled += size


def _bundle(files: list[InputFile], held_out: bool, shard_size: int) -> Iterator[Group]:
    """Halves small files by a bit of their names' hashes until they fit, so a new file disturbs one group."""
    has_several_archives = len({file.member.archive for file in files if file.member}) > 1

    def hash_of(file: InputFile) -> int:
        digits = digest(file.name)[-16:]
        if has_several_archives and file.member and file.member.unpacked_size:  # A task should decompress few of them.
            digits = digits[:8] + digest(file.member.archive.rpartition("/")[2])[-8:]
        return int(digits, 16)

    hashes = np.fromiter(map(hash_of, files), np.uint64, len(files))
    sizes = np.fromiter(map(_text_size, files), np.int64, len(files))

    def halve(members: np.ndarray, bit: int) -> Iterator[Group]:
        if (size := int(sizes[members].sum())) > shard_size or len(members) > _MOST_FILES_IN_A_TASK:
            for side in (0, 1):
                yield from halve(members[hashes[members] >> bit & 1 == side], bit + 1)
        elif len(members):
            yield Group(Bundle.of([files[member] for member in members.tolist()]), held_out, size)

    return halve(np.arange(len(files)), 0)
