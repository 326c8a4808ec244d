"""Whether the counts in the side files are those of the stored text, and the examples follow from them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.audit.sample import StoredPass
from pipeline.config.tables import CooccurrenceObjective
from pipeline.samplers.windows import WindowSampler
from pipeline.shards.dataset import TRAIN, VALID
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import PARAGRAPH
from pipeline.tokenizer.base import Tokenizer

_FLOAT32_ROOM = 1e-6


def kept_figure(passes: Sequence[StoredPass], sampler: WindowSampler) -> Figure:
    """Of the first sampled pass, as a coin for each token is more than is needed."""
    stored = passes[0]
    tokens = sampler.lay_out(stored.store, stored.columns["ranges"]).tokens
    chances = stored.store.counts.keep_chances(tokens, sampler.objective.subsample)
    return Figure.of_coins("kept_words", int(np.bitwise_count(stored.columns["kept_bits"].values).sum()), chances)


def count_figures(manifest: Manifest, root: Path, tokenizer: Tokenizer) -> Iterator[Figure]:
    """Over the whole corpus. A line of L known words has L − d pairs at distance d, which gives the cells' sum."""
    objective, specials = manifest.config.objective, tokenizer.specials.ids
    counts, due, found, cells, unread = np.zeros(tokenizer.vocab_size, np.int64), 0.0, 0.0, 0, []
    for shard in manifest.shards:
        store = shard.open(root)
        is_training = np.isin(np.arange(len(store)), store.split(shard.held_out_below)["train"])
        counted = is_training.repeat(store.tokens.lengths) & ~np.isin(store.tokens.values, specials)
        counts += np.bincount(store.tokens.values[counted], minlength=len(counts))
        if isinstance(objective, CooccurrenceObjective):
            assert store.cells is not None and store.cell_counts is not None
            lengths = np.bincount(np.cumsum(store.marks.values & PARAGRAPH != 0)[counted])
            due += 2 * sum(int((lengths - gap).clip(0).sum()) / gap for gap in range(1, objective.window + 1))
            found += float(np.dot(store.cell_counts, 2.0 - (store.cells[:, 0] == store.cells[:, 1])))
            parts = [shard.examples[str(one)].file.read(root)[0]["cell_run"] for one in (VALID, TRAIN)]
            starts, sizes = np.concatenate(list(map(np.asarray, parts))).astype(np.int64).T
            unread.append(not np.array_equal(np.append(starts, len(store.cells)), np.append(0, starts + sizes)))
            cells += len(store.cells)
    yield Figure.of_rule("miscounted_words", counts != store.counts.values)
    if cells:
        yield Figure("share_of_pairs", found / due, 1, 1 - _FLOAT32_ROOM, 1 + _FLOAT32_ROOM, cells)
        yield Figure.of_rule("shards_read_in_part", np.array(unread))
