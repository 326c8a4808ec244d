"""Finding texts that are on both sides of the validation split. Their hashes wait on disk, in parts that fit memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.shards.manifest import Manifest
from pipeline.shards.manifest.lists import ShardList
from pipeline.shards.manifest.records import Shard
from pipeline.shards.store import Store

DOCUMENTS_IN_A_PART = 2_000_000
_RECORD = np.dtype([("hash", np.uint64), ("shard", np.uint32), ("row", np.uint32)])


class Overlap:
    """A search for validation documents whose text is also in the training split."""

    def __init__(self, manifest: Manifest, scratch: Path) -> None:
        self._shards, self._scratch = manifest.shards, scratch
        self._parts = manifest.documents // DOCUMENTS_IN_A_PART + 1
        self._lowest, self._highest = manifest.shard_table.held_out_below

    def add(self, shard: int, store: Store) -> None:
        """Writes the hashes of a shard's texts that could be in both splits to the scratch folder."""
        # Outside the thresholds' range, every shard puts a text on the same side.
        is_contested = (store.text_hash >= self._lowest) & (store.text_hash < self._highest)
        for split, rows in store.split(self._shards[shard].held_out_below).items():
            rows = rows[is_contested[rows]]
            records = np.empty(len(rows), _RECORD)
            records["hash"], records["shard"], records["row"] = store.text_hash[rows], shard, rows
            parts = records["hash"] % self._parts
            for part in np.unique(parts):
                with (self._scratch / f"{split}-{part}").open("ab") as file:
                    file.write(records[parts == part].tobytes())

    def leaks(self) -> Iterator[np.ndarray]:
        """Yields, in parts, the `shard` and `row` of each validation document whose text is also trained on."""
        for part in range(self._parts):
            train, valid = (self._scratch / f"{split}-{part}" for split in ("train", "valid"))
            if not (train.exists() and valid.exists()):
                continue
            held_out = np.fromfile(valid, _RECORD)
            is_leaked = np.zeros(len(held_out), bool)
            with train.open("rb") as file:  # Copies of one text all fall in one part, which may then be large.
                while len(trained := np.fromfile(file, _RECORD, DOCUMENTS_IN_A_PART)):
                    is_leaked |= np.isin(held_out["hash"], trained["hash"])
            yield held_out[is_leaked]


def newly_held_out(now: Manifest, root: Path, before: Manifest, root_before: Path) -> int:
    """Returns the number of texts that are for validation `now`, and were only for training `before`."""

    def hashes(shard: Shard, folder: Path) -> dict[str, np.ndarray]:
        store = Store.open(folder, shard.store, shard.removed)
        return {split: store.text_hash[rows] for split, rows in store.split(shard.held_out_below).items()}

    def splits(shards: ShardList) -> np.ndarray:
        return np.rec.fromarrays([shards.contents, shards.held_out_below]).view("S24")

    # No text whose hash is below all thresholds was trained on, so with the same fraction no shard is read.
    higher = now.shards[now.shards.held_out_below > before.shards.held_out_below.min()]
    new = higher[~np.isin(splits(higher), splits(before.shards))]
    if not new:
        return 0
    held_out = np.unique(np.concatenate([hashes(shard, root)["valid"] for shard in new]))
    found: dict[str, set[int]] = {"train": set(), "valid": set()}
    for shard in before.shards:
        for split, own in hashes(shard, root_before).items():
            is_held_out = held_out.searchsorted(own) < held_out.searchsorted(own, side="right")
            found[split].update(own[is_held_out].tolist())
    return len(found["train"] - found["valid"])
