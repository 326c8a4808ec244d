"""Filling in stored examples: any row of any pass, stored or not."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.ragged import Ragged, offsets_of
from pipeline.run_folder import RunFolder
from pipeline.samplers import build_sampler
from pipeline.shards.manifest import Manifest
from pipeline.shards.store import Store


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray  # [length] before corruption
    input_ids: np.ndarray  # [length]
    marks: np.ndarray  # [length]
    segment_ids: np.ndarray  # [length]
    target_positions: np.ndarray  # [targets], ascending
    documents: list[str]  # an id for each range
    labels: dict[str, int]  # such as `pair_label`


class ExampleReader:
    def __init__(self, manifest: Manifest, run: RunFolder, dataset: str, max_open: int = 16) -> None:
        self._root = run.shards
        self._shards = manifest.dataset(dataset)
        self._sampler = build_sampler(manifest.config, manifest.load_tokenizer(run), dataset)
        self._open = lru_cache(max_open)(self._open_shard)

    def _open_shard(self, shard: int) -> tuple[Store, list[dict[str, Any]]]:
        store, examples = self._shards[shard]
        return Store.open(self._root, store), examples.file.read(self._root)

    def read(self, pass_number: int, shard: int, row: int) -> Example:
        store, passes = self._open(shard)
        plan = {name: column[row] for name, column in passes[pass_number % len(passes)].items()}
        ranges = plan["ranges"]
        rows = self._sampler.lay_out(store, Ragged(ranges, offsets_of([len(ranges)])))
        if pass_number >= len(passes):
            fresh = self._sampler.corrupt(rows, pass_number, self._shards[shard][0].content, first_row=row)
            plan |= {name: column[0] for name, column in fresh.items()}
        target_positions = np.unpackbits(plan["target_bits"], bitorder="little").nonzero()[0]
        input_ids = rows.tokens.copy()
        input_ids[target_positions] = plan["replacements"]
        return Example(
            tokens=rows.tokens,
            input_ids=input_ids,
            marks=rows.marks,
            segment_ids=rows.segments,
            target_positions=target_positions,
            documents=[store.document_id(document) for document in ranges[:, 0].tolist()],
            labels={name: int(value) for name, value in plan.items() if name.endswith("_label")},
        )
