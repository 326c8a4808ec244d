"""Filling in stored examples: any row of any pass, stored or not."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.hardware import count_cores
from pipeline.ragged import Columns, Ragged, offsets_of
from pipeline.run.folder import RunFolder
from pipeline.sampling.build import build_filler
from pipeline.sampling.example import Example
from pipeline.shards.columns import LABEL, columns_of, divide, join, take
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.store import Store

_MOST_OPENERS = 16


class ExampleReader:
    """Random access to one dataset's examples, which keeps up to `max_open` shards open."""

    def __init__(self, manifest: Manifest, run: RunFolder, dataset: Dataset, max_open: int = 16) -> None:
        self._root, shards = run.shards, manifest.dataset(dataset)
        self._record = lru_cache(2 * max_open)(lambda index: shards[index])  # Some are only fetched ahead.
        self._sampler = build_filler(manifest.config, manifest.load_tokenizer(run), dataset)
        self.reads_in_bulk = self._sampler.takes_many_rows
        self._open = lru_cache(max_open)(self._open_shard)

    def _open_shard(self, index: int) -> tuple[Store, list[dict[str, Any]]]:
        shard, examples = self._record(index)
        return shard.open(self._root), examples.file.read(self._root)

    def open_together(self, shards: Iterable[int]) -> None:
        """Opens several shards in threads, as each must be checked against its hash."""
        with ThreadPoolExecutor(min(count_cores(), _MOST_OPENERS), "opener") as threads:
            list(threads.map(self._open, set(shards)))

    def fetch(self, index: int) -> None:
        """Brings a shard's files from object storage into this machine's cache."""
        shard, examples = self._record(index)
        for file in (*shard.store_files, examples.file):
            file.checked(self._root)

    def read(self, pass_number: int, shard: int, row: int) -> Example:
        """Returns one example of a pass. One past the end, which fills up a shard's last strand, has no targets."""
        store, passes = self._open(shard)
        columns = passes[pass_number % len(passes)]
        if row >= len(columns["ranges"]):
            return self.read(pass_number, shard, len(columns["ranges"]) - 1).without_targets()
        plan = {name: column[row] for name, column in columns.items()}
        ranges = plan["ranges"]
        laid_out = self._sampler.lay_out(store, Ragged(ranges, offsets_of([len(ranges)])))
        if pass_number >= len(passes) and not self._sampler.repeats_corruption:
            fresh = self._sampler.corrupt(laid_out, pass_number, self._record(shard)[0].store.content, first_row=row)
            plan |= {name: column[0] for name, column in fresh.items()}
        return replace(
            self._sampler.fill(laid_out, plan),
            documents=[store.document_id(document) for document in ranges[:, 0].tolist()],
            labels={name: int(value) for name, value in plan.items() if name.endswith("_label")},
        )

    def read_many(self, addresses: np.ndarray) -> Columns:
        """Returns the `columns_of` many examples. `addresses` is [examples, 3], each the arguments of `read`."""
        if not self.reads_in_bulk:
            return columns_of([self.read(*address) for address in addresses.tolist()])
        order = np.lexsort(addresses.T[::-1])
        in_order, parts = addresses[order], []
        for group in np.split(in_order, np.flatnonzero(np.diff(in_order[:, :2], axis=0).any(1)) + 1):
            pass_number, shard, _ = group[0].tolist()
            counts = self._record(shard)[1].file.rows
            count = counts[pass_number % len(counts)]
            if len(rows := group[group[:, 2] < count, 2]):
                parts.append(self._read_rows(pass_number, shard, rows))
            if past_end := len(group) - len(rows):  # These are all alike.
                parts.append(columns_of([self.read(pass_number, shard, count)] * past_end))
        return take(join(parts), np.argsort(order))

    def _read_rows(self, pass_number: int, shard: int, rows: np.ndarray) -> Columns:
        store, passes = self._open(shard)
        plans: dict[str, Any] = take(passes[pass_number % len(passes)], rows)
        laid_out = replace(self._sampler.lay_out(store, plans["ranges"]), picked=rows)
        if pass_number >= len(passes) and not self._sampler.repeats_corruption:
            plans |= self._sampler.corrupt(laid_out, pass_number, self._record(shard)[0].store.content)
        plan = {name: column.values if isinstance(column, Ragged) else column for name, column in plans.items()}
        return {
            **divide(self._sampler.fill(laid_out, plan), laid_out.offsets),
            **{LABEL + name: values for name, values in plan.items() if name.endswith("_label")},
            "is_reversed": laid_out.are_reversed,
            "task": np.zeros(len(rows), np.int64),
        }
