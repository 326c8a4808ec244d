"""The markers of the tokenised groups, from which every later stage learns what the store holds."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from pipeline.io.storage import StoredFile, digest
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.tokenizer.folder import tokenizer_digest
from preprocess.corpus.chunks import all_groups
from preprocess.corpus.groups import Group
from preprocess.corpus.reading_report import Reading
from preprocess.curation.curator import Curator, curator_for
from preprocess.job import Job, once_per_job
from preprocess.sequences import Mapped, spooled
from preprocess.stages.markers import TaskMarker, load_markers, unfinished
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.segment import SEGMENTER_VERSION
from preprocess.tokenize.unspaced import library_version

# What a planner knows of a shard without reading its record. `source` is an index into `Config.sources`.
_SUMMARY = np.dtype(
    [
        *((name, np.int64) for name in ("group", "place", "source", "documents", "tokens", "sentences", "size")),
        ("held_out", bool),
        ("content", "S32"),
    ]
)


class StoredShard(BaseModel):
    """A store shard's files and statistics."""

    file: ArrowFile
    tokens: int
    unknown_tokens: int
    lowest_hash: int
    marks: ArrowFile | None = None  # unless they are in `file`, or the job needs none
    # These three are counted from the marks, and are 0 without them.
    sentences: int = 0
    dialogues: int = 0
    supplied_units: int = 0  # tokens that continue a supplied entity or phrase
    signatures: ArrowFile | None = None  # for finding near-duplicates
    bare_hashes: ArrowFile | None = None  # for finding held-out text, if they are not the store's `text_hash`

    @property
    def marked_content(self) -> str:
        """A hash of its tokens and marks, which keys what is made from both. Equal tokens may differ in their marks."""
        return digest(self.file.content, self.marks.content) if self.marks else self.file.content


class StoredGroup(TaskMarker, Reading):
    """The marker of a tokenised group: its shards, and how its files were read.

    A group whose shards have side files of marks has a second one, which also lists those. So a marker never changes,
    and a job reads only the one that has what it needs.
    """

    data_format: int = 1
    shards: list[StoredShard]
    repaired: int = 0
    dropped_sample: StoredFile | None = None  # a `DroppedSample`
    stored_by_piece: list[int]  # documents, whose rows follow one another through the shards

    def files(self) -> list[StoredFile]:
        files = [file for one in self.shards for file in (one.file, one.marks, one.signatures, one.bare_hashes)]
        return [file for file in (*files, self.bad_records, self.dropped_sample) if file]


def curator_of(job: Job) -> Curator:
    """Returns the curator that applies the job's `curate` settings."""
    return curator_for(job.config.curate.model_dump_json(), job.attempt)


@dataclass(frozen=True)
class StoreIndex:
    """What the store holds, in little memory: a record is made whenever it is asked for."""

    groups: list[Group]
    sources: list[int]  # each group's index into `Config.sources`
    markers: Sequence[StoredGroup]  # one for each group
    summary: np.ndarray  # a row for each shard, in order
    stored_by_piece: np.ndarray  # of all groups, end to end

    @property
    def shards(self) -> Sequence[StoredShard]:
        groups, places = self.summary["group"], self.summary["place"]
        return Mapped(lambda index: self.markers[groups[index]].shards[places[index]], range(len(self.summary)))


@once_per_job
def store_index(job: Job) -> StoreIndex:
    """Reads every group's marker, once all are tokenised. Every later stage starts from this."""
    groups, rows, by_piece = all_groups(job), bytearray(), array("q")
    indices = {source: index for index, source in enumerate(job.config.sources)}
    sources = [indices[group.source] for group in groups]

    def summarised() -> Iterator[StoredGroup]:
        for number, stored in enumerate(load_markers(StoredGroup, marker_paths(job, groups))):
            for place, shard in enumerate(stored.shards):
                counts = shard.file.rows[0], shard.tokens, shard.sentences, shard.file.size
                row = number, place, sources[number], *counts, groups[number].held_out, shard.file.content
                rows.extend(np.array(row, _SUMMARY).tobytes())
            by_piece.extend(stored.stored_by_piece)
            yield stored

    markers = spooled(StoredGroup, summarised())
    return StoreIndex(groups, sources, markers, np.frombuffer(rows, _SUMMARY), np.frombuffer(by_piece, np.int64))


def stored_groups(job: Job) -> Sequence[tuple[Group, StoredGroup]]:
    """Returns each group with its marker, once all are tokenised."""
    store = store_index(job)
    return Mapped(lambda index: (store.groups[index], store.markers[index]), range(len(store.groups)))


def marker_paths(job: Job, groups: Sequence[Group], tokens_only: bool = False) -> Sequence[Path]:
    """Returns the path of each group's marker, which is named for all that decides its tokens.

    If the job needs files of marks, it is the one that lists them too, unless `tokens_only`.
    """
    versions = [FORMAT_VERSION, SEGMENTER_VERSION, library_version(), tokenizer_digest(job.run.tokenizer)]
    if job.data_format > 1:
        versions.append(job.data_format)
    if (
        not job.config.data.fast_tokenizer
    ):  # It is set when a fast path is in doubt, and so are the shards that it made.
        versions.append("by the library")
    segmenter = ChineseSegmenter.of(job.config.data)
    curator, words = curator_of(job), [segmenter.identity] if segmenter else []
    root = job.run.shards
    is_exempt = bool(job.config.curate.exclude)  # A held-out group then keeps what a training one would drop.

    def key(group: Group) -> str:
        settings = [*versions, job.config.data.shard_size, curator.of(group.source).identity, *words]
        return digest(settings, group.identity, is_exempt and group.held_out)

    ending = "-marks.json" if job.has_marks_files and not tokens_only else ".json"
    return Mapped(lambda group: root / job.shard_file("store", key(group) + ending), groups)


def unfinished_groups(job: Job, groups: list[Group], tokens_only: bool = False) -> list[Group]:
    """Returns the groups that lack their marker or one of their files."""
    markers = marker_paths(job, groups, tokens_only)
    return [groups[index] for index in unfinished(StoredGroup, markers, job.run.shards / "store")]
