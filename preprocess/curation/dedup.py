"""Finding copies across the whole store. The shards stay as they are, and a side file marks what is removed.

Each document gives keys: its text's hash, and the bands of its signature. Of those that share a key, the first in the
corpus is the original. An equal hash settles it. For an equal band, the original's signature is sent to the other
document's block and compared there, so no task ever reads another block's shards.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from pipeline.config.schema import Config
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.store import ALL_HASHES, DUPLICATE, NEAR_DUPLICATE, REMOVALS, Store
from pipeline.tokenizer.folder import current_tokenizer
from preprocess.beam.shuffle import Partition, Shuffle, as_records
from preprocess.curation import minhash
from preprocess.curation.blocks import Block, Exchange, divide_store
from preprocess.job import Counters, Job, Stage, count_dropped
from preprocess.sequences import Mapped, selected, spooled
from preprocess.stages.markers import TaskMarker, load_markers, unfinished
from preprocess.stages.stored import store_index

_KEYS_IN_A_PARTITION = 500_000
_SIGNATURES_IN_A_FILE = 200_000  # A much-copied document is sent to each of its copies.
_USUAL_THRESHOLD = 0.8


class Removed(BaseModel):
    """A summary of the documents that were removed from one shard, with the side file that marks them."""

    file: ArrowFile | None = None
    documents: dict[str, int] = {}  # by reason
    tokens: int = 0
    unknown_tokens: int = 0
    lowest_kept_hash: int | None = None  # Above all hashes, if nothing is kept.


class RemovedFromBlock(TaskMarker):
    """The marker that a block has been deduplicated."""

    shards: list[Removed]

    def files(self) -> list[ArrowFile | None]:
        return [removed.file for removed in self.shards]


def dedup_stages(config: Config) -> list[Stage]:
    """The stages of exact or near-duplicate removal that the config asks for. They follow the tokenising."""
    if config.curate.dedup == "off":
        return []
    stages = [
        Stage("Listing fingerprints", partial(_blocks_without, "keys"), _list_keys),
        Stage("Matching fingerprints", _plan_matches, _match, partial(_folders, ["keys"])),
    ]
    if config.curate.dedup == "near":
        stages.append(Stage("Fetching signatures", _plan_sending, _send_signatures, partial(_folders, ["alike"])))
    return [*stages, Stage("Removing duplicates", _plan_removal, _remove, partial(_folders, ["equal", "signatures"]))]


def removals(job: Job) -> Sequence[Removed]:
    """What deduplication removed from each of the store's shards, in order."""
    if job.config.curate.dedup == "off":
        return [Removed()] * len(store_index(job).summary)
    markers = load_markers(RemovedFromBlock, divide_store(job).markers)
    return spooled(Removed, (removed for marker in markers for removed in marker.shards))


def _unfinished(job: Job) -> Iterator[int]:
    return unfinished(RemovedFromBlock, divide_store(job).markers, job.run.shards / "removed")


def _is_finished(job: Job) -> bool:
    return next(_unfinished(job), None) is None


def _shuffle(job: Job, name: str) -> Shuffle:
    return Shuffle(divide_store(job).exchange.scratch / name)


def _blocks_without(output: str, job: Job) -> Sequence[Block]:
    """One lost side file needs the keys of the whole store again."""
    if _is_finished(job):
        return []
    blocks, done = divide_store(job).blocks, _shuffle(job, output).sizes()
    return selected(blocks, (index for index in range(len(blocks)) if str(index) not in done))


def _folders(names: list[str], job: Job) -> list[Path]:
    """The folders of these shuffles, unless nothing is left to do."""
    return [] if _is_finished(job) else [_shuffle(job, name).folder for name in names]


def _signatures(job: Job, block: Block) -> np.ndarray:
    """[documents, HASHES]."""
    files = (shard.signatures for shard in block.shards)
    return np.concatenate([np.asarray(file.read(job.run.shards)[0]["signature"]) for file in files if file])


def _list_keys(job: Job, block: Block) -> Counters:
    keys = np.concatenate([Store.open(job.run.shards, shard.file).text_hash.copy() for shard in block.shards])[:, None]
    if job.config.curate.dedup == "near":
        keys = np.hstack([keys, minhash.band_keys(_signatures(job, block))])
    documents, each = keys.shape
    is_exact = np.tile(np.arange(each) == 0, documents)
    records = as_records(
        key=keys.ravel(), rank=block.ranks.repeat(each), place=block.places.repeat(each), is_exact=is_exact
    )
    Shuffle(block.exchange.scratch / "keys").add(str(block.index), records)
    return {"documents": documents}


def _plan_matches(job: Job) -> list[tuple[Exchange, Shuffle, Partition]]:
    if _is_finished(job):
        return []
    exchange, keys, done = divide_store(job).exchange, _shuffle(job, "keys").merged(), _shuffle(job, "alike").sizes()
    partitions = keys.partitions(_KEYS_IN_A_PARTITION)
    return [(exchange, keys, partition) for partition in partitions if str(partition.index) not in done]


def _match(_: Job, task: tuple[Exchange, Shuffle, Partition]) -> Counters:
    exchange, keys, partition = task
    records = np.concatenate(keys.read(partition.keys))
    records = records[np.lexsort((records["rank"], records["key"]))]
    originals = records["place"][np.searchsorted(records["key"], records["key"])]
    is_copy, address = originals != records["place"], exchange.address
    equal = records["place"][is_copy & records["is_exact"]]
    Shuffle(exchange.scratch / "equal").add(str(partition.index), as_records(key=address(equal), copy=equal))
    original, copy = np.unique(np.stack([originals, records["place"]])[:, is_copy & ~records["is_exact"]], axis=1)
    alike = as_records(key=address(original), original=original, copy=copy)
    Shuffle(exchange.scratch / "alike").add(str(partition.index), alike)
    return {"fingerprints": len(records)}


def _plan_sending(job: Job) -> Sequence[tuple[Block, Shuffle]]:
    if not (blocks := _blocks_without("signatures", job)):
        return []
    alike = _shuffle(job, "alike").merged()
    return Mapped(lambda block: (block, alike), blocks)


def _send_signatures(job: Job, task: tuple[Block, Shuffle]) -> Counters:
    block, alike = task
    pairs, signatures = np.unique(_received(block, alike)), _signatures(job, block)
    outgoing = Shuffle(block.exchange.scratch / "signatures")
    # The first part goes last, as it is the one that says that the task is done.
    for start in reversed(range(0, max(1, len(pairs)), _SIGNATURES_IN_A_FILE)):
        part = pairs[start : start + _SIGNATURES_IN_A_FILE]
        sent = signatures[part["original"] - block.first]
        records = as_records(key=block.exchange.address(part["copy"]), copy=part["copy"], signature=sent)
        outgoing.add(f"{block.index}-{start}" if start else str(block.index), records)
    return {"candidate_pairs": len(pairs)}


def _plan_removal(job: Job) -> Sequence[tuple[Block, Shuffle, Shuffle]]:
    if not (blocks := selected(divide_store(job).blocks, _unfinished(job))):
        return []
    equal, signatures = (_shuffle(job, name).merged() for name in ("equal", "signatures"))
    return Mapped(lambda block: (block, equal, signatures), blocks)


def _remove(job: Job, task: tuple[Block, Shuffle, Shuffle]) -> Counters:
    block, equal, signatures = task
    first, curate = block.first, job.config.curate
    reasons = np.zeros(len(block.places), np.uint8)
    if curate.dedup == "near":
        sent = _received(block, signatures)
        similarity = minhash.similarity(sent["signature"], _signatures(job, block)[sent["copy"] - first])
        are_alike = similarity >= (curate.near_threshold or _USUAL_THRESHOLD)
        reasons[sent["copy"][are_alike] - first] = NEAR_DUPLICATE
    reasons[_received(block, equal)["copy"] - first] = DUPLICATE
    by_shard = np.split(reasons, np.cumsum([shard.file.rows[0] for shard in block.shards])[:-1])
    shards = [
        write_side_file(job, shard.file, found, f"{block.marker.stem}-{index:02d}.arrow")
        for index, (shard, found) in enumerate(zip(block.shards, by_shard, strict=True))
    ]
    RemovedFromBlock(shards=shards).save(block.marker)
    dropped = sum((Counter(removed.documents) for removed in shards), Counter())
    return {"documents": len(reasons), **count_dropped(dropped)}


def write_side_file(job: Job, shard: ArrowFile, reasons: np.ndarray, name: str) -> Removed:
    """Writes the side file that marks a shard's removed documents, if it has any, and sums them up.

    `reasons` has a number for each document: 0 if it stays, and else its place in `REMOVALS`, from 1.
    """
    if not reasons.any():
        return Removed()
    store = Store.open(job.run.shards, shard)
    gone = store.tokens.values[(reasons > 0).repeat(store.tokens.lengths)]
    unknown_id = current_tokenizer(job.run.tokenizer).specials.unk
    return Removed(
        file=ArrowFile.write(job.run.shards, job.shard_file("removed", name), [{"removed": reasons}]),
        documents=Counter(REMOVALS[reason - 1] for reason in reasons[reasons > 0].tolist()),
        tokens=len(gone),
        lowest_kept_hash=min(store.text_hash[reasons == 0].tolist(), default=ALL_HASHES),
        unknown_tokens=0 if unknown_id is None else int(np.count_nonzero(gone == unknown_id)),
    )


def _received(block: Block, shuffle: Shuffle) -> np.ndarray:
    return np.concatenate(shuffle.read(block.exchange.addresses(block.first, block.end)))
