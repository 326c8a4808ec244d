"""The markers of the tokenised groups, from which every later stage learns what the store holds."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from pipeline.io.paths import files_under
from pipeline.io.storage import Marker, StoredFile, digest
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.tokenizer.folder import tokenizer_digest
from preprocess.corpus.chunks import all_groups
from preprocess.corpus.groups import Group
from preprocess.corpus.reading_report import Reading
from preprocess.curation.curator import Curator, curator_for
from preprocess.job import Job
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.segment import SEGMENTER_VERSION
from preprocess.tokenize.unspaced import library_version

_MARKERS_AT_ONCE = 16

AnyMarker = TypeVar("AnyMarker", bound=Marker)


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


class StoredGroup(Marker, Reading):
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


def stored_groups(job: Job) -> list[tuple[Group, StoredGroup]]:
    """Returns each group with its marker, once all are tokenised. Every later stage starts from this."""
    groups = all_groups(job)
    return list(zip(groups, load_markers(StoredGroup, marker_paths(job, groups)), strict=True))


def load_markers(kind: type[AnyMarker], markers: list[Path]) -> list[AnyMarker]:
    """Loads markers in parallel, as in object storage each is a request to wait for."""
    with ThreadPoolExecutor(_MARKERS_AT_ONCE) as pool:
        return list(pool.map(kind.load, markers))


def marker_paths(job: Job, groups: Iterable[Group], tokens_only: bool = False) -> list[Path]:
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
    folder = job.run.shards / "store"
    is_exempt = bool(job.config.curate.exclude)  # A held-out group then keeps what a training one would drop.

    def key(group: Group) -> str:
        settings = [*versions, job.config.data.shard_size, curator.of(group.source).identity, *words]
        return digest(settings, group.identity, is_exempt and group.held_out)

    ending = "-marks.json" if job.has_marks_files and not tokens_only else ".json"
    return [folder / f"{key(group)}{ending}" for group in groups]


def unfinished_groups(job: Job, groups: list[Group], tokens_only: bool = False) -> list[Group]:
    """Returns the groups that lack their marker or one of their files."""
    present, markers = files_under(job.run.shards / "store"), marker_paths(job, groups, tokens_only)
    written = [marker for marker in markers if marker.name in present]
    finished = {
        marker.name
        for marker, stored in zip(written, load_markers(StoredGroup, written), strict=True)
        if all(file.is_among(present) for file in stored.files())
    }
    return [group for group, marker in zip(groups, markers, strict=True) if marker.name not in finished]
