"""Tokenising each group of the corpus into store shards."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.io.fan_out import Listing
from pipeline.io.storage import StoredFile, staged
from pipeline.ragged import Ragged, offsets_of
from pipeline.shards.arrow_file import ArrowFile, Strings
from pipeline.shards.marks import IN_ENTITY, IN_PHRASE, SENTENCE, TURN
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.folder import MARKER_NAME, current_tokenizer
from preprocess.corpus.chunks import all_groups, chunk_folder, chunk_path, chunks_of, index_path, runs_of, unpack
from preprocess.corpus.document import Document
from preprocess.corpus.group_reader import GroupReader
from preprocess.corpus.groups import Group
from preprocess.corpus.reading_report import report_bad_records, report_forms, report_selections
from preprocess.corpus.selection import NOT_SELECTED
from preprocess.curation.curator import REPAIRED
from preprocess.curation.dropped_sample import DroppedSample
from preprocess.curation.minhash import signatures_of
from preprocess.job import Counters, Job, Stage, count_dropped
from preprocess.stages.stored import (
    StoredGroup,
    StoredShard,
    curator_of,
    marker_paths,
    stored_groups,
    unfinished_groups,
)
from preprocess.tokenize.chinese import ChineseSegmenter
from preprocess.tokenize.encode import DocumentEncoder

# Text tokenised at once. It bounds the memory that the tokenizer's Python objects take.
_BLOCK_SIZE = 1_000_000


def _plan(job: Job) -> list[Group]:
    return sorted(unfinished_groups(job, all_groups(job)), key=lambda group: -group.size)


def _plan_unpacking(job: Job) -> list[Group]:
    """The files that were never unpacked, and those that lack a chunk which is still to be read."""
    packed = [group for group in job.groups if group.packed]
    if not packed:
        return []
    present, unpacked = Listing(job.run.shards / "store"), Listing(chunk_folder(job))
    known = [group for group in packed if index_path(job, group) in present]
    gone = [chunk for group in known for chunk in chunks_of(job, group) if chunk_path(job, chunk) not in unpacked]
    if (job.run.tokenizer / MARKER_NAME).is_file():  # Else its sample is yet to be drawn, from every chunk.
        gone = unfinished_groups(job, gone)
    ready = {group.pieces[0].file for group in known} - {chunk.pieces[0].file for chunk in gone}
    return sorted((group for group in packed if group.pieces[0].file not in ready), key=lambda group: -group.size)


@cache
def _encoder(tokenizer: Tokenizer, segmenter: ChineseSegmenter | None, fast: bool) -> DocumentEncoder:
    """One for each process, so that its table of words serves every task."""
    return DocumentEncoder(tokenizer, segmenter, fast)


def encoder_of(job: Job) -> DocumentEncoder:
    """Returns the encoder of the job's tokenizer and segmenter."""
    data = job.config.data
    return _encoder(current_tokenizer(job.run.tokenizer), ChineseSegmenter.of(data), data.fast_tokenizer)


def _tokenise(job: Job, group: Group) -> Counters:
    (marker,) = marker_paths(job, [group], tokens_only=True)
    stem = job.shard_file("store", marker.stem)
    encoder, has_marks_files = encoder_of(job), job.has_marks_files
    with_marks = has_marks_files or job.data_format == 1
    reader, curator, root = GroupReader(job, group), curator_of(job).of(group.source), job.run.shards
    dropped: Counter[str] = Counter()
    sample = DroppedSample()
    documents = curator.curate(chain.from_iterable(reader.pieces()), dropped, group.held_out, sample)
    shards: list[StoredShard] = []
    marked: list[StoredShard] = []
    by_piece: Counter[int] = Counter()
    counters: Counter[str] = Counter()
    for batch in runs_of(documents, job.config.data.shard_size):
        store, kept = build_store(batch, encoder, dropped, group.source.has_control_tokens, with_marks)
        if kept:
            name = f"{stem}-{len(shards):04d}"
            own = store.without_marks() if has_marks_files else store
            shard = _summarise(
                own, ArrowFile.write(root, f"{name}.arrow", [own.columns]), encoder.tokenizer.specials.unk
            )
            if curator.signs:
                signatures = signatures_of([document.text for document in kept])
                shard.signatures = ArrowFile.write(root, f"{name}-minhash.arrow", [{"signature": signatures}])
            if hashes := _bare_hashes(kept, group):
                shard.bare_hashes = ArrowFile.write(root, f"{name}-bare.arrow", [hashes])
            shards.append(shard)
            if has_marks_files:
                marked.append(write_marks(job, shard, store))
            counters.update(shards=1, documents=len(kept), bytes=int(store.bytes.sum()), tokens=shard.tokens)
            by_piece.update(document.piece for document in kept)
    for name, text in reader.left_out:
        sample.add(NOT_SELECTED, name, text)
    dropped += reader.skipped
    stored = StoredGroup(
        data_format=job.data_format,
        shards=shards,
        repaired=dropped.pop(REPAIRED, 0),
        dropped=dropped,
        stored_by_piece=[by_piece[index] for index in range(len(group.pieces))],
        forms=reader.forms,
        records=reader.records,
        lines=reader.lines,
        bad_records=_write_listing(root, f"{stem}-bad.jsonl", bytes(reader.bad)),
        dropped_sample=_write_listing(root, f"{stem}-dropped.jsonl", sample.as_jsonl()),
    )
    stored.save(marker)
    if has_marks_files:
        stored.model_copy(update={"shards": marked}).save(*marker_paths(job, [group]))
    return {**counters, **count_dropped(dropped)}


def _write_listing(root: Path, name: str, lines: bytes) -> StoredFile | None:
    if not lines:
        return None
    with staged(root / name) as temporary:
        temporary.write_bytes(lines)
        return StoredFile.describe(temporary, name)


def _bare_hashes(documents: list[Document], group: Group) -> dict[str, Any]:
    """The columns of hashes by which held-out text is found, unless the store's `text_hash` would do."""
    bare = [_bare(document.text, group) for document in documents]
    if any(document.unrepaired for document in documents):  # Another source may have them as they were.
        unrepaired = text_hashes(_bare(document.unrepaired or document.text, group) for document in documents)
        return {"text_hash": text_hashes(bare), "unrepaired_hash": unrepaired}
    return {} if bare == [document.text for document in documents] else {"text_hash": text_hashes(bare)}


def _bare(text: bytes, group: Group) -> bytes:
    """What equal texts have in common, whatever whitespace surrounds them and whichever way round a translation is."""
    return b"\n".join(sorted(text.split(b"\n"))) if group.source.parallel else text.strip()


def text_hashes(texts: Iterable[bytes]) -> np.ndarray:
    """Returns the `text_hash` of each text, which decides whether it is held out."""
    return np.frombuffer(b"".join(hashlib.sha256(text).digest()[:8] for text in texts), "<u8")


def build_store(
    documents: list[Document],
    encoder: DocumentEncoder,
    dropped: Counter[str],
    control_tokens: bool = False,
    with_marks: bool = True,
) -> tuple[Store, list[Document]]:
    """Tokenises documents into a store. Also returns those that it keeps, and counts the others in `dropped`."""
    texts = [document for document in documents if document.text.strip()]
    blocks = [
        encoder.columns(
            [one.text for one in block], [one.annotations for one in block], control_tokens, with_marks=with_marks
        )
        for block in runs_of(texts, _BLOCK_SIZE)
    ]
    blocks = blocks or [encoder.columns([], with_marks=with_marks)]
    lengths = np.concatenate([block["tokens"].lengths for block in blocks])
    kept = [document for document, length in zip(texts, lengths.tolist(), strict=True) if length]
    dropped += Counter(empty=len(documents) - len(texts), no_tokens=len(texts) - len(kept))
    columns: dict[str, Any] = {
        name: Ragged(
            np.concatenate([block[name].values for block in blocks]),
            offsets_of(np.concatenate([block[name].lengths for block in blocks])[lengths > 0]),
        )
        for name in blocks[0]
    }
    if not len(columns["supplied_links"].values):
        del columns["supplied_links"]
    store = Store(
        id=Strings.of_bytes([document.id.encode() for document in kept]),
        bytes=np.array([len(document.text) for document in kept], np.uint32),
        text_hash=text_hashes(document.text for document in kept),
        **columns,
    )
    return store, kept


def _summarise(store: Store, file: ArrowFile, unknown_id: int | None) -> StoredShard:
    return StoredShard(
        file=file,
        tokens=len(store.tokens.values),
        unknown_tokens=0 if unknown_id is None else int(np.count_nonzero(store.tokens.values == unknown_id)),
        lowest_hash=int(store.text_hash.min()),
    ).model_copy(update=_count_marks(store.marks) if store.has_marks else {})


def _count_marks(marks: Ragged) -> dict[str, int]:
    return {
        "sentences": int(np.count_nonzero(marks.values & SENTENCE)),
        "dialogues": int(np.count_nonzero(marks.values[marks.offsets[:-1]] & TURN)),
        "supplied_units": int(np.count_nonzero(marks.values & (IN_ENTITY | IN_PHRASE))),
    }


def write_marks(job: Job, shard: StoredShard, store: Store) -> StoredShard:
    """Writes the side file of a shard's marks, and returns the shard's record with it."""
    path = f"{shard.file.path.removesuffix('.arrow')}-marks.arrow"
    file = ArrowFile.write(job.run.shards, path, [{"marks": store.marks}])
    return shard.model_copy(update={"marks": file, **_count_marks(store.marks)})


def report_reading(job: Job) -> None:
    """Says how the files were read, once all are tokenised. Fails if too many records were bad."""
    groups = stored_groups(job)
    report_forms(groups)
    report_bad_records(groups, job.run)
    report_selections(groups)


# These come before any stage that reads documents.
READING_STAGES = [Stage("Unpacking", _plan_unpacking, unpack)]
TOKENISE = Stage("Tokenising", _plan, _tokenise)
