"""Reading every shard back and holding it to the manifest."""

import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.audit.overlap import Overlap
from pipeline.errors import DamagedError
from pipeline.hardware import count_cores
from pipeline.shards.arrow_file import ArrowFile, content_hash
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.manifest.records import ExampleSet, Shard
from pipeline.shards.store import REMOVALS, Store

REBUILD = "Preprocess again, with a new output and data.dir."
_MOST_THREADS = 8
_NAMED_LEAKS = 5

_Checked = tuple[Store, dict[str, np.ndarray]]  # A shard, and for each split how often each token is in it.


def audit(manifest: Manifest, root: Path, vocab_size: int) -> dict[str, Any]:
    """Checks every shard against the manifest and returns the data's statistics, or raises DamagedError."""
    counts = np.zeros(vocab_size, np.int64)
    found: Counter[str] = Counter()
    if manifest.entities:
        _read(manifest.entities, root)
    with tempfile.TemporaryDirectory(prefix="maskwright-") as scratch:
        overlap = Overlap(manifest, Path(scratch))
        for index, (store, by_split) in enumerate(_checked_shards(manifest, root, vocab_size)):
            counts += by_split["train"]
            found.update(documents=int(store.kept.sum()), tokens=int(sum(map(np.sum, by_split.values()))))
            if store.removed is not None:
                found.update({reason: int((store.removed == code).sum()) for code, reason in enumerate(REMOVALS, 1)})
            overlap.add(index, store)
        leaks = _describe_leaks(overlap, manifest, root)
    listed = {"documents": manifest.documents, "tokens": manifest.tokens}
    for name, number in (listed | {reason: manifest.dropped.get(reason, 0) for reason in REMOVALS}).items():
        if found[name] != number:
            raise DamagedError(
                f"The shards in {root} count {found[name]} under `{name}`, and the manifest {number}. {REBUILD}"
            )
    if not manifest.shard_table.follows_from_records(manifest.tokenizer, manifest.entities):
        raise DamagedError(f"The manifest's totals or fingerprint are not those of the shards that it lists. {REBUILD}")
    frequencies = counts[counts > 0] / counts.sum()
    return manifest.statistics() | {"unigram_loss": float(-(frequencies * np.log(frequencies)).sum()), "overlap": leaks}


def _describe_leaks(overlap: Overlap, manifest: Manifest, root: Path) -> dict[str, Any]:
    total, ids = 0, list[str]()
    for leaks in overlap.leaks():
        total += len(leaks)
        for _, shard, row in leaks[: _NAMED_LEAKS - len(ids)].tolist():
            ids.append(manifest.shards[shard].open(root).document_id(row))
    return {"documents": total, "ids": ids}


def _checked_shards(manifest: Manifest, root: Path, vocab_size: int) -> Iterator[_Checked]:
    """In order, and a few at a time: most of the work is hashing and fetching, which threads can share."""
    threads = min(_MOST_THREADS, count_cores())
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[_Checked]] = deque()
        for shard in manifest.shards:
            ahead.append(pool.submit(_check_shard, shard, manifest, root, vocab_size))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _check_shard(shard: Shard, manifest: Manifest, root: Path, vocab_size: int) -> _Checked:
    for file in shard.store_files:
        _read(file, root)
    store, place, config = shard.open(root), root / shard.store.path, manifest.config
    splits = store.split(shard.held_out_below)
    if not 0 <= shard.source < len(config.corpus if len(splits["train"]) else config.sources):
        raise DamagedError(f"{place}: the manifest gives it source {shard.source}, which cannot be its own. {REBUILD}")
    if store.tokens.values.max(initial=0) >= vocab_size:
        raise DamagedError(f"{place}: a token lies outside the vocabulary. {REBUILD}")
    counts = {}
    for split, rows in splits.items():
        in_split = np.zeros(len(store), bool)
        in_split[rows] = True
        counts[split] = np.bincount(store.tokens.values[in_split.repeat(store.tokens.lengths)], minlength=vocab_size)
        for dataset in (Dataset(split, phase) for phase in range(len(config.phase_shares))):
            if (part := shard.examples.get(str(dataset))) and store.cells is not None:
                _read(part.file, root)  # Cells have no ranges. `count_figures` holds them to the text.
            elif part:
                _check_examples(part, store, in_split, root)
            if ((part.documents, part.tokens) if part else (0, 0)) != (len(rows), counts[split].sum()):
                raise DamagedError(f"{place}: its `{dataset}` examples were not made from all its text. {REBUILD}")
    return store, counts


def _read(file: ArrowFile, root: Path) -> list[dict[str, Any]]:
    batches = file.read(root)
    if content_hash(batches) != file.content:
        raise DamagedError(f"{root / file.path} does not hold the content that the manifest lists. {REBUILD}")
    return batches


def _check_examples(part: ExampleSet, store: Store, in_split: np.ndarray, root: Path) -> None:
    for pass_number, columns in enumerate(_read(part.file, root)):
        place = f"{root / part.file.path}, pass {pass_number}"
        document, start, length, _ = columns["ranges"].values.astype(np.int64).T
        if (document >= len(store)).any() or (start + length > store.tokens.lengths[document]).any():
            raise DamagedError(f"{place}: a range lies outside its document. {REBUILD}")
        if not store.kept[document].all():
            raise DamagedError(f"{place}: an example uses a document that was removed as a copy. {REBUILD}")
        if not in_split[document].all():
            raise DamagedError(f"{place}: an example mixes training and validation documents. {REBUILD}")
        if _covered(store.tokens.offsets[document] + start, length) + part.cut_off[pass_number] < part.tokens:
            raise DamagedError(f"{place}: some tokens are neither in an example nor counted as cut off. {REBUILD}")


def _covered(starts: np.ndarray, lengths: np.ndarray) -> int:
    """The size of the ranges' union. Sorting the starts and the ends apart leaves it as it is."""
    starts, ends = np.sort(starts), np.sort(starts + lengths)
    return int((ends - np.maximum(starts, np.append(0, ends)[:-1])).sum())
