"""A trained model's loss on held-out text."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, groupby, islice, pairwise
from operator import itemgetter
from typing import Any

import torch

from pipeline.run import events
from pipeline.run.folder import RunFolder
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import SPECIAL
from pipeline.shards.reader import ExampleReader
from pipeline.strided_sample import spread_over
from training.data.batch import Batch
from training.distributed.parallel_config import MICRO_BATCH_TOKENS
from training.layers.cross_entropy import Score
from training.layers.state import RecurrentState
from training.models.coupled_model import CoupledModel
from training.models.language_model import LanguageModel


@torch.no_grad()
def evaluate(
    model: LanguageModel, manifest: Manifest, run: RunFolder, dataset: Dataset, limit: int | None = None
) -> dict[str, Any]:
    """Returns a model's loss, perplexity and bits per byte on a dataset.

    It runs in fp32, on at most `limit` examples, or on all.
    """
    if remark := model.attach_data(manifest, run):
        events.notice(remark)
    device = next(model.parameters()).device
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    if isinstance(model, CoupledModel):
        scored = _scored_together(model, manifest, run, dataset, limit, device)
    else:
        carried, batches = RecurrentState(), _batches(manifest, run, dataset, limit, MICRO_BATCH_TOKENS[device.type])
        scored = ((batch, model(batch.to(device), carried)) for batch in batches)
    for batch, scores in scored:
        text = int((batch.marks & SPECIAL == 0).sum())
        counts.update(model.counts(batch), examples=len(batch.row_offsets) - 1, tokens=text)
        for name, score in scores.items():
            sums[name] = sums.get(name, 0.0) + float(score.loss)
    terms = {name: total / counts[name] for name, total in sums.items() if counts[name]}
    report: dict[str, Any] = {"loss": sum(terms.values()), **terms}
    has_likelihood = model.TERM in terms and manifest.config.objective.has_perplexity(manifest.config)
    report["perplexity"] = math.exp(min(terms[model.TERM], 700)) if has_likelihood else None
    report["bits_per_byte"] = None
    # Only a model that predicts each token exactly once gives the text a probability, and only if it spells them all.
    if manifest.config.objective.IS_CAUSAL and not manifest.load_tokenizer(run).has_whole_words:
        share_read = counts["tokens"] / manifest.totals(dataset)["tokens"]
        report["bits_per_byte"] = sums[model.TERM] / math.log(2) / (share_read * _count_bytes(manifest, run, dataset))
    predictions = counts[model.TERM] if model.TERM in sums else sum(counts[name] for name in sums)
    return report | {"examples": counts["examples"], "predictions": predictions}


def _scored_together(
    model: CoupledModel, manifest: Manifest, run: RunFolder, dataset: Dataset, limit: int | None, device: torch.device
) -> Iterator[tuple[Batch, dict[str, Score]]]:
    """As many examples are compared at once as in a validation, whatever the device's batches hold."""
    config, reader = manifest.config.in_phases[dataset.phase], ExampleReader(manifest, run, dataset)
    places, size = _places(manifest, dataset, limit), max(1, MICRO_BATCH_TOKENS[device.type] // config.data.seq_len)
    while examples := [reader.read(0, *place) for place in islice(places, config.train.eval_examples)]:
        batches = [Batch.of(examples[start : start + size]) for start in range(0, len(examples), size)]
        parts = [model.encode(batch.to(device)) for batch in batches]
        vectors, tags = torch.cat(parts), torch.cat(list(map(model.tags, batches)))
        for batch, bounds in zip(batches, pairwise(accumulate(map(len, parts), initial=0)), strict=True):
            yield batch, model.compare(vectors, tags, slice(*bounds))


def _places(manifest: Manifest, dataset: Dataset, limit: int | None) -> Iterator[tuple[int, int]]:
    """The shard and the row of each example, in their stored order."""
    sizes = manifest.dataset(dataset).rows[:, 0].tolist()
    return islice(((shard, row) for shard, size in enumerate(sizes) for row in range(size)), limit)


def _blocks_of_one_task(sizes: list[int], group: int, rows: int, limit: int | None) -> Iterator[list[tuple[int, int]]]:
    """Each has about `rows` places of one shard, and so one task, in whole groups of candidates.

    Shards are sorted by length, so a `limit` takes groups from all over them.
    """
    groups = [(shard, start) for shard, size in enumerate(sizes) for start in range(0, size, group)]
    if limit and limit < sum(sizes):
        groups = list(spread_over(groups, max(1, limit // group)))
    for shard, own in groupby(groups, itemgetter(0)):
        places = [(shard, row) for _, start in own for row in range(start, min(start + group, sizes[shard]))][:limit]
        size = -(-rows // group) * group
        yield from (places[start : start + size] for start in range(0, len(places), size))


def _batches(manifest: Manifest, run: RunFolder, dataset: Dataset, limit: int | None, tokens: int) -> Iterator[Batch]:
    config = manifest.config.in_phases[dataset.phase]
    objective, reader = config.objective, ExampleReader(manifest, run, dataset)
    sizes, places = manifest.dataset(dataset).rows[:, 0].tolist(), _places(manifest, dataset, limit)
    if objective.ONE_TASK_PER_STEP:
        for block in _blocks_of_one_task(sizes, config.rows_together, max(1, tokens // config.data.seq_len), limit):
            yield Batch.of([reader.read(0, *place) for place in block])
        return
    if not objective.IS_STREAM:
        while examples := [reader.read(0, *place) for place in islice(places, max(1, tokens // config.data.seq_len))]:
            yield Batch.of(examples)
        return
    for shard, row in places:
        # A causal stream runs through its whole shard, so nothing limits its memory but the memory's size.
        step = row if objective.IS_CAUSAL else row % objective.examples_per_strand
        yield Batch.of([reader.read(0, shard, row)], continues=step > 0)


def _count_bytes(manifest: Manifest, run: RunFolder, dataset: Dataset) -> int:
    stores = ((shard.open(run.shards), shard.held_out_below) for shard, _ in manifest.dataset(dataset))
    return sum(int(store.bytes[store.split(below)[dataset.split]].sum()) for store, below in stores)
