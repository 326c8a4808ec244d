"""The audits of whether the stored counts are those of the stored text, and the examples follow from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.audit.method import Audit
from pipeline.audit.sample import StoredPass, set_bits
from pipeline.methods.word_vectors.settings import CooccurrenceObjective
from pipeline.ragged import Ragged
from pipeline.sampling.layout import Rows
from pipeline.shards.dataset import TRAIN, VALID, Dataset
from pipeline.shards.manifest.records import Shard
from pipeline.shards.marks import PARAGRAPH
from pipeline.shards.store import Store
from pipeline.tokenizer.base import Tokenizer

_FLOAT32_ROOM = 1e-6


class CountAudit(Audit):
    """Holds the stored word counts to the stored text."""

    def corpus_figures(self, tokenizer: Tokenizer) -> Iterator[Figure]:
        counts = np.zeros(tokenizer.vocab_size, np.int64)
        for _, store, counted in self._counted_tokens(tokenizer):
            counts += np.bincount(store.tokens.values[counted], minlength=len(counts))
        yield Figure.of_rule("miscounted_words", counts != store.counts.values)

    def _counted_tokens(self, tokenizer: Tokenizer) -> Iterator[tuple[Shard, Store, np.ndarray]]:
        """Each shard, with whether each of its tokens is a known word of the training text."""
        for shard in self.manifest.shards:
            store = shard.open(self.root)
            is_training = np.isin(np.arange(len(store)), store.split(shard.held_out_below)["train"])
            is_known = ~np.isin(store.tokens.values, tokenizer.specials.ids)
            yield shard, store, is_training.repeat(store.tokens.lengths) & is_known


class WindowAudit(CountAudit):
    """An audit of the word counts that also holds the words that subsampling keeps to their probabilities."""

    def read_targets(self, rows: Rows, columns: dict[str, Any], mask_id: int) -> np.ndarray:
        shown, bits = super().read_targets(rows, columns, mask_id), columns["kept_bits"]
        found = np.flatnonzero(np.unpackbits(bits.values, bitorder="little"))
        kept = set_bits(rows, bits, Ragged(found, np.searchsorted(found, 8 * bits.offsets)))
        shown[kept] = rows.tokens[kept]
        return shown

    def cut_figures(self, passes: Sequence[StoredPass], sampler: Any) -> Iterator[Figure]:
        yield from super().cut_figures(passes, sampler)
        stored = passes[0]  # A coin for each token of one pass is more than is needed.
        tokens = sampler.lay_out(stored.store, stored.columns["ranges"]).tokens
        chances = stored.store.counts.keep_chances(tokens, sampler.objective.subsample)
        yield Figure.of_coins("kept_words", int(np.bitwise_count(stored.columns["kept_bits"].values).sum()), chances)

    def describe_pass(self, totals: Counter[str]) -> str:
        return f"and subsampling drops {totals['subsampled'] / totals['tokens']:.1%} of the tokens"


class CooccurrenceAudit(CountAudit):
    """An audit that also checks the co-occurrence cells: a line of L known words has L − d pairs at distance d."""

    def corpus_figures(self, tokenizer: Tokenizer) -> Iterator[Figure]:
        yield from super().corpus_figures(tokenizer)
        window = cast(CooccurrenceObjective, self.manifest.config.objective).window
        due, found, cells, unread = 0.0, 0.0, 0, []
        for shard, store, counted in self._counted_tokens(tokenizer):
            assert store.cells is not None and store.cell_counts is not None
            lengths = np.bincount(np.cumsum(store.marks.values & PARAGRAPH != 0)[counted])
            due += 2 * sum(int((lengths - gap).clip(0).sum()) / gap for gap in range(1, window + 1))
            found += float(np.dot(store.cell_counts, 2.0 - (store.cells[:, 0] == store.cells[:, 1])))
            parts = [shard.examples[str(one)].file.read(self.root)[0]["cell_run"] for one in (VALID, TRAIN)]
            starts, sizes = np.concatenate(list(map(np.asarray, parts))).astype(np.int64).T
            unread.append(not np.array_equal(np.append(starts, len(store.cells)), np.append(0, starts + sizes)))
            cells += len(store.cells)
        if cells:
            yield Figure("share_of_pairs", found / due, 1, 1 - _FLOAT32_ROOM, 1 + _FLOAT32_ROOM, cells)
            yield Figure.of_rule("shards_read_in_part", np.array(unread))

    def dataset_figures(self, dataset: Dataset, tokenizer: Tokenizer) -> Iterator[Figure]:
        """Yields none, as an example is a run of cells and has no ranges."""
        return iter(())

    def describe_pass(self, totals: Counter[str]) -> str:
        cells = sum(file.rows[0] for shard in self.manifest.shards for file in shard.counts[1:])
        return f"over {cells:,} pairs of words"
