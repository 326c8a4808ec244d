"""Cutting and corrupting each store shard into examples, ahead of training."""

import math
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.ragged import Columns
from pipeline.samplers import build_sampler
from pipeline.samplers.base import Sampler
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.shards.manifest import ExampleSet
from pipeline.shards.store import Store
from pipeline.storage import Marker, digest
from pipeline.tokenizer.folder import cached_tokenizer, tokenizer_digest
from preprocess.job import Job, Stage
from preprocess.store_stage import StoredGroup, StoredShard, marker_paths

_ALL_HASHES = 2**64
# Below this many documents, none is held out unless its hash says so.
_FEWEST_TO_FORCE_A_SPLIT = 8


class StoredExamples(Marker):
    datasets: dict[str, ExampleSet]


@dataclass(frozen=True)
class ExampleTask:
    store: ArrowFile
    held_out_below: int
    passes: int
    marker: Path

    def is_done(self, root: Path) -> bool:
        if not self.marker.is_file():
            return False
        return all(part.file.is_present(root) for part in StoredExamples.load(self.marker).datasets.values())


def _sampler(job: Job, dataset: str) -> Sampler:
    return build_sampler(job.config, cached_tokenizer(job.run.tokenizer, tokenizer_digest(job.run.tokenizer)), dataset)


def all_tasks(job: Job) -> list[ExampleTask]:
    """One for each store shard. Here the whole corpus is known, so the split and the passes are settled."""
    shards = [
        (shard, group.held_out)
        for group, path in zip(job.groups, marker_paths(job, job.groups), strict=True)
        for shard in StoredGroup.load(path).shards
    ]
    training = [shard for shard, held_out in shards if not held_out]
    documents = sum(shard.file.rows[0] for shard in training)
    if not documents:
        raise InputError("The corpus has no text. Check its files and corpus.field.")
    if problem := _sampler(job, "train").shortcoming(documents, sum(shard.sentences for shard in training)):
        raise InputError(problem)
    config = job.config
    threshold = int(config.data.valid_fraction * _ALL_HASHES)
    if threshold and documents >= _FEWEST_TO_FORCE_A_SPLIT:
        threshold = max(threshold, min(shard.lowest_hash for shard in training) + 1)
    passes = _count_passes(config, training)
    settings = [FORMAT_VERSION, config.seed, config.data.seq_len, config.objective.model_dump(), passes]
    settings.append(tokenizer_digest(job.run.tokenizer))
    tasks = []
    for shard, held_out in shards:
        below = _ALL_HASHES if held_out else threshold
        marker = job.run.shards / "examples" / f"{digest(settings, shard.file.content, below)}.json"
        tasks.append(ExampleTask(shard.file, below, passes, marker))
    return tasks


def _count_passes(config: Config, shards: list[StoredShard]) -> int:
    data, train = config.data, config.train
    if data.passes != "auto":
        return data.passes
    # No example is longer than seq_len, so this errs towards more passes.
    examples = sum(shard.tokens for shard in shards) * (1 - data.valid_fraction) / data.seq_len
    return min(data.max_passes, math.ceil(train.epochs or (train.steps or 0) * train.batch_size / examples))


def _plan(job: Job) -> list[ExampleTask]:
    unfinished = [task for task in all_tasks(job) if not task.is_done(job.run.shards)]
    return sorted(unfinished, key=lambda task: -task.store.size)


def _write_examples(job: Job, task: ExampleTask) -> None:
    store = Store.open(job.run.shards, task.store)
    datasets = {}
    for name, documents in store.split(task.held_out_below).items():
        if not len(documents):
            continue
        sampler = _sampler(job, name)
        passes: list[Columns] = []
        cut_off = []
        for pass_number in range(task.passes if name == "train" else 1):
            cuts = sampler.cut(store, documents, pass_number, task.store.content)
            corruption = sampler.corrupt(sampler.lay_out(store, cuts.ranges), pass_number, task.store.content)
            passes.append({"ranges": cuts.ranges, **cuts.labels, **corruption})
            cut_off.append(cuts.cut_off)
        datasets[name] = ExampleSet(
            file=ArrowFile.write(job.run.shards, f"examples/{task.marker.stem}-{name}.arrow", passes),
            documents=len(documents),
            tokens=int(store.tokens.lengths[documents].sum()),
            cut_off=cut_off,
        )
    StoredExamples(datasets=datasets).save(task.marker)


WRITE_EXAMPLES = Stage("Writing examples", _plan, _write_examples)
