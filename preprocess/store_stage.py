"""Tokenising each group of the corpus into store shards."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from pipeline import events
from pipeline.marks import IN_ENTITY, IN_PHRASE, SENTENCE, TURN
from pipeline.places import files_under
from pipeline.ragged import Ragged, offsets_of
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile, Strings
from pipeline.shards.store import Store
from pipeline.storage import Marker, digest
from pipeline.tokenizer.folder import cached_tokenizer, tokenizer_digest
from preprocess.chinese import ChineseSegmenter
from preprocess.curation.curator import REPAIRED, Curator, curator_for
from preprocess.curation.minhash import signatures_of
from preprocess.encode import DocumentEncoder
from preprocess.groups import Group
from preprocess.job import Job, Stage
from preprocess.readers.detect import detect_form
from preprocess.readers.documents import Document, read_documents
from preprocess.segment import SEGMENTER_VERSION

# Text tokenised at once. It bounds the memory that the tokenizer's Python objects take.
_BLOCK_SIZE = 1_000_000


class StoredShard(BaseModel):
    file: ArrowFile
    tokens: int
    unknown_tokens: int
    sentences: int
    lowest_hash: int
    dialogues: int = 0
    supplied_units: int = 0  # tokens that continue a supplied entity or phrase
    signatures: ArrowFile | None = None  # for finding near-duplicates


class StoredGroup(Marker):
    shards: list[StoredShard]
    dropped: dict[str, int]
    repaired: int = 0
    stored_by_piece: list[int]  # documents, whose rows follow one another through the shards
    forms: dict[str, list[str]]  # how the files were read, and their names

    def files(self) -> list[ArrowFile]:
        return [file for shard in self.shards for file in (shard.file, shard.signatures) if file]


def curator_of(job: Job) -> Curator:
    return curator_for(job.config.curate.model_dump_json(), job.attempt)


def stored_groups(job: Job) -> list[tuple[Group, StoredGroup]]:
    """Once all are tokenised. Every later stage starts from this."""
    return list(zip(job.groups, map(StoredGroup.load, marker_paths(job, job.groups)), strict=True))


def marker_paths(job: Job, groups: Iterable[Group]) -> list[Path]:
    settings: list[object] = [
        FORMAT_VERSION,
        SEGMENTER_VERSION,
        tokenizer_digest(job.run.tokenizer),
        job.config.data.shard_size,
        curator_of(job).identity,
    ]
    if segmenter := ChineseSegmenter.of(job.config.data):
        settings.append(segmenter.identity)
    return [job.run.shards / "store" / f"{digest(settings, group.identity)}.json" for group in groups]


def _plan(job: Job) -> list[Group]:
    present = files_under(job.run.shards / "store")
    unfinished = [
        group
        for group, path in zip(job.groups, marker_paths(job, job.groups), strict=True)
        if not (path.name in present and all(file.is_among(present) for file in StoredGroup.load(path).files()))
    ]
    return sorted(unfinished, key=lambda group: -group.size)


@cache
def _encoder(folder: Path, tokenizer: str, segmenter: ChineseSegmenter | None) -> DocumentEncoder:
    """One for each process, so that its table of words serves every task."""
    return DocumentEncoder(cached_tokenizer(folder, tokenizer), segmenter)


def _tokenise(job: Job, group: Group) -> None:
    (marker,) = marker_paths(job, [group])
    encoder = _encoder(job.run.tokenizer, tokenizer_digest(job.run.tokenizer), ChineseSegmenter.of(job.config.data))
    read = [(piece, detect_form(piece.file)) for piece in group.pieces]
    curator, root = curator_of(job), job.run.shards
    dropped: Counter[str] = Counter()
    documents = (
        document._replace(piece=index)
        for index, (piece, form) in enumerate(read)
        for document in curator.curate(read_documents(piece, form), dropped, group.held_out)
    )
    shards: list[StoredShard] = []
    by_piece: Counter[int] = Counter()
    for batch in _batches(documents, job.config.data.shard_size):
        store, kept = build_store(batch, encoder, dropped)
        if kept:
            name = f"store/{marker.stem}-{len(shards):04d}"
            shard = _summarise(
                store, ArrowFile.write(root, f"{name}.arrow", [store.columns]), encoder.tokenizer.specials.unk
            )
            if curator.signs:
                signatures = signatures_of([document.text for document in kept])
                shard.signatures = ArrowFile.write(root, f"{name}-minhash.arrow", [{"signature": signatures}])
            shards.append(shard)
            by_piece.update(document.piece for document in kept)
    forms: dict[str, list[str]] = {}
    for piece, form in read:
        forms.setdefault(str(form), []).append(piece.file.name)
    repaired, counts = dropped.pop(REPAIRED, 0), [by_piece[index] for index in range(len(group.pieces))]
    StoredGroup(shards=shards, dropped=dropped, repaired=repaired, stored_by_piece=counts, forms=forms).save(marker)


def _batches(documents: Iterable[Document], size: int) -> Iterator[list[Document]]:
    """Runs of about `size` bytes. A short tail joins the run before it, as a tiny shard has few random partners."""
    batch: list[Document] = []
    filled = full_length = 0
    for document in documents:
        batch.append(document)
        filled += len(document.text) + 1
        if not full_length and filled >= size:
            full_length, filled = len(batch), 0
        elif full_length and filled >= size // 4:
            yield batch[:full_length]
            batch, full_length = batch[full_length:], 0
    if batch:
        yield batch


def build_store(
    documents: list[Document], encoder: DocumentEncoder, dropped: Counter[str]
) -> tuple[Store, list[Document]]:
    """Also returns the documents that it stores, and counts the others in `dropped`."""
    texts = [document for document in documents if document.text.strip()]
    blocks = [
        encoder.encode([document.text for document in block], [document.annotations for document in block])
        for block in _batches(texts, _BLOCK_SIZE)
    ]
    blocks = blocks or [encoder.encode([])]
    lengths = np.concatenate([tokens.lengths for tokens, _ in blocks])
    kept = [document for document, length in zip(texts, lengths.tolist(), strict=True) if length]
    dropped += Counter(empty=len(documents) - len(texts), no_tokens=len(texts) - len(kept))
    ids = [document.id.encode() for document in kept]
    offsets = offsets_of(lengths[lengths > 0])
    store = Store(
        id=Strings(np.frombuffer(b"".join(ids), np.uint8), offsets_of(list(map(len, ids)))),
        bytes=np.array([len(document.text) for document in kept], np.uint32),
        text_hash=np.frombuffer(b"".join(hashlib.sha256(document.text).digest()[:8] for document in kept), "<u8"),
        tokens=Ragged(np.concatenate([tokens.values for tokens, _ in blocks]), offsets),
        marks=Ragged(np.concatenate([marks.values for _, marks in blocks]), offsets),
    )
    return store, kept


def _summarise(store: Store, file: ArrowFile, unknown_id: int | None) -> StoredShard:
    return StoredShard(
        file=file,
        tokens=len(store.tokens.values),
        unknown_tokens=0 if unknown_id is None else int(np.count_nonzero(store.tokens.values == unknown_id)),
        sentences=int(np.count_nonzero(store.marks.values & SENTENCE)),
        lowest_hash=int(store.text_hash.min()),
        dialogues=int(np.count_nonzero(store.marks.values[store.marks.offsets[:-1]] & TURN)),
        supplied_units=int(np.count_nonzero(store.marks.values & (IN_ENTITY | IN_PHRASE))),
    )


def report_reading(job: Job) -> None:
    """Says how the files were read, once all are tokenised."""
    files: dict[str, set[str]] = {}
    for _, stored in stored_groups(job):
        for form, names in stored.forms.items():
            files.setdefault(form, set()).update(names)
    for form, found in files.items():
        others = f" and {len(found) - 1:,} more" if len(found) > 1 else ""
        events.notice(f"Read {min(found)}{others} as {form}.")


# These come before any stage that reads documents.
READING_STAGES: list[Stage] = []
TOKENISE = Stage("Tokenising", _plan, _tokenise)
