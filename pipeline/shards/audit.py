"""Reading every shard back and holding it to the manifest."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import DamagedError
from pipeline.shards.arrow_file import ArrowFile, content_hash
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import ExampleSet, Manifest
from pipeline.shards.store import Store


def audit(manifest: Manifest, root: Path, vocab_size: int) -> dict[str, Any]:
    """Raises DamagedError at the first fault; otherwise returns the data's statistics."""
    counts = {"train": np.zeros(vocab_size, np.int64), "valid": np.zeros(vocab_size, np.int64)}
    documents = 0
    for shard in manifest.shards:
        store = Store(**_read(shard.store, root)[0])
        documents += len(store)
        if shard.units:
            _read(shard.units, root)
        for name, rows in store.split(shard.held_out_below).items():
            in_split = np.isin(np.arange(len(store)), rows)
            counts[name] += np.bincount(
                store.tokens.values[in_split.repeat(store.tokens.lengths)], minlength=vocab_size
            )
            for phase in range(len(manifest.config.phase_shares)):
                if part := shard.examples.get(str(Dataset(name, phase))):
                    _audit_examples(part, store, in_split, root)
    tokens = int(sum(count.sum() for count in counts.values()))
    if (documents, tokens) != (manifest.documents, manifest.tokens):
        raise DamagedError(f"The shards hold {documents} documents and {tokens} tokens, not what the manifest lists.")
    frequencies = counts["train"][counts["train"] > 0] / counts["train"].sum()
    return manifest.statistics() | {"unigram_loss": float(-(frequencies * np.log(frequencies)).sum())}


def _read(file: ArrowFile, root: Path) -> list[dict[str, Any]]:
    batches = file.read(root)
    if content_hash(batches) != file.content:
        raise DamagedError(f"{root / file.path} does not hold the content that the manifest lists.")
    return batches


def _audit_examples(part: ExampleSet, store: Store, in_split: np.ndarray, root: Path) -> None:
    for pass_number, columns in enumerate(_read(part.file, root)):
        place = f"{root / part.file.path}, pass {pass_number}"
        document, start, length, _ = columns["ranges"].values.astype(np.int64).T
        if (document >= len(store)).any() or (start + length > store.tokens.lengths[document]).any():
            raise DamagedError(f"{place}: a range lies outside its document.")
        if not in_split[document].all():
            raise DamagedError(f"{place}: an example mixes training and validation documents.")
        first = store.tokens.offsets[document] + start
        size = len(store.tokens.values) + 1
        covered = np.count_nonzero(
            np.cumsum(np.bincount(first, minlength=size) - np.bincount(first + length, minlength=size))
        )
        if covered + part.cut_off[pass_number] < part.tokens:
            raise DamagedError(f"{place}: some tokens are neither in an example nor counted as cut off.")
