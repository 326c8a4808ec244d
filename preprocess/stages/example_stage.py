"""Cutting and corrupting each store shard into examples, ahead of training."""

import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import InputError
from pipeline.io.paths import files_under
from pipeline.io.storage import Marker, digest
from pipeline.ragged import Columns
from pipeline.run.files import markers_of
from pipeline.run.folder import RunFolder
from pipeline.sampling.base import Sampler
from pipeline.sampling.build import build_sampler
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import ExampleSet
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import current_tokenizer, tokenizer_digest
from preprocess.curation.dedup import Removed
from preprocess.curation.held_out import SplitShard, split_shards, valid_fraction
from preprocess.job import Counters, Job, Stage
from preprocess.methods.base import preprocessing_of
from preprocess.phrases import unit_files
from preprocess.stages.stored import StoredShard, stored_groups


class StoredExamples(Marker):
    """The marker of one store shard's files of examples, by dataset."""

    datasets: dict[str, ExampleSet]


class StoredCounts(Marker):
    """The marker of a side file of word or co-occurrence counts."""

    file: ArrowFile


@dataclass(frozen=True)
class ExampleTask:
    """The work of making one store shard's examples."""

    store: ArrowFile
    units: ArrowFile | None
    removed: Removed
    source: int
    held_out_below: int
    passes: int
    marker: Path
    links: ArrowFile | None = None
    serves: int = 0  # the method's task, if its sources differ in that
    counts: tuple[Path, ...] = ()  # the markers of its side files of counts
    shares_cuts: bool = True  # as in the manifest
    stored_as: tuple[int, ...] = (0,)  # for each phase, the first that has the same examples

    def examples(self) -> dict[str, ExampleSet]:
        """Returns the shard's examples for each dataset. Phases with the same examples share a file."""
        stored = StoredExamples.load(self.marker).datasets
        return {
            str(Dataset(split, phase)): part
            for phase, first in enumerate(self.stored_as)
            for split in ("train", "valid")
            if (part := stored.get(str(Dataset(split, first))))
        }

    def count_files(self) -> list[ArrowFile]:
        """Returns the shard's side files of counts."""
        return [StoredCounts.load(marker).file for marker in self.counts]

    def is_done(self, present: dict[str, int]) -> bool:
        """Returns whether its marker and files are all among `present`, which gives files' sizes by name."""
        if self.marker.name not in present:
            return False
        return all(part.file.is_among(present) for part in StoredExamples.load(self.marker).datasets.values())


def _sampler(job: Job, dataset: Dataset) -> Sampler:
    return build_sampler(job.config, current_tokenizer(job.run.tokenizer), dataset)


def all_tasks(job: Job) -> list[ExampleTask]:
    """Returns a task for each store shard. Here the whole corpus is known, so the split and the passes are settled."""
    config, shards = job.config, split_shards(job)
    _check_training_text(job, shards)
    passes = count_passes(job, [shard.stored for shard in shards if not shard.group.held_out])
    in_side_files, shares_cuts = set(config.objective.SIDE_SETTINGS), _shares_cuts(job.run)
    shapes = [[phase.data.seq_len, phase.objective.model_dump(exclude=in_side_files)] for phase in config.in_phases]
    stored_as = tuple(map(shapes.index, shapes) if shares_cuts else range(len(shapes)))
    phases = shapes[: max(stored_as) + 1]  # So a fork that only adds phases like these finds its parent's files.
    settings = [FORMAT_VERSION, config.seed, phases, passes, tokenizer_digest(job.run.tokenizer)]
    if not config.objective.HOLDS_OUT_TEXT:
        settings.append(config.data.valid_fraction)
    if shares_cuts and phases[1:]:
        settings.append("shared cuts")
    unit_marks, side_files = unit_files(job), preprocessing_of(config).side_files(job, shards)
    tasks: list[ExampleTask] = []
    served, sources = config.objective.source_tasks(config), {one: index for index, one in enumerate(config.sources)}
    for shard, (links, counts) in zip(shards, side_files, strict=True):
        store, removed, below = shard.stored.file, shard.removed, shard.held_out_below
        units, source = unit_marks.get(shard.stored.marked_content, shard.stored.marks), sources[shard.group.source]
        files, serves = (store, units, removed.file, *filter(None, [links])), served[source : source + 1]
        key = digest(settings, [file and file.content for file in files], below, *(one.stem for one in counts), *serves)
        marker = job.run.shards / "examples" / f"{key}.json"
        task = ExampleTask(
            store, units, removed, source, below, passes, marker, links, sum(serves), counts, shares_cuts, stored_as
        )
        tasks.append(task)
    return tasks


def _shares_cuts(run: RunFolder) -> bool:
    """A run whose examples are rebuilt gets those that it had, which its manifest tells, or else its data order."""
    for path in markers_of(run.root):
        with suppress(OSError, ValueError, KeyError):
            marker = json.loads(path.read_bytes())
            if path == run.manifest:
                return marker.get("shares_cuts", False)
            return any(bookmark["version"] > 1 for bookmark in marker["progress"].get("bookmarks", []))
    return True


def _check_training_text(job: Job, shards: list[SplitShard]) -> None:
    training = [shard for shard in shards if not shard.group.held_out]
    if not training:
        dropped = sum((Counter(stored.dropped) for _, stored in stored_groups(job)), Counter())
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "none"
        raise InputError(f"The corpus has no text (dropped: {reasons}). Check its files, corpus.field and curate.*.")
    documents = sum(shard.stored.file.rows[0] for shard in training)
    if not any(shard.kept for shard in training):
        raise InputError(
            f"The text of all {documents:,} training documents is also in the validation corpus, so nothing is left "
            "to train on. Validate on other text."
        )
    if problem := _sampler(job, TRAIN).shortcoming(documents, sum(shard.stored.sentences for shard in training)):
        raise InputError(problem)


def count_passes(job: Job, shards: list[StoredShard]) -> int:
    """Returns the number of passes to store: with `auto`, as many as the phases read one after another."""
    config, data = job.config, job.config.data
    if data.passes != "auto":
        return data.passes
    tokens, sentences = sum(shard.tokens for shard in shards), sum(shard.sentences for shard in shards)
    needed, held_out = [], valid_fraction(job)
    for index, (share, phase) in enumerate(zip(config.phase_shares, config.in_phases, strict=True)):
        examples = _sampler(job, Dataset("train", index)).fewest_examples(tokens, sentences) * (1 - held_out)
        if config.train.tokens and math.isfinite(examples):  # Endless examples ask for a single pass.
            needed.append(share * config.train.tokens / (tokens * (1 - held_out)))
        else:
            needed.append(share * (config.train.steps or 0) * phase.train.batch_size / examples)
    return min(data.max_passes, max(1, math.ceil(config.train.epochs or sum(needed))))


def _plan(job: Job) -> list[ExampleTask]:
    present = files_under(job.run.shards / "examples")
    unfinished = [task for task in all_tasks(job) if not task.is_done(present)]
    return sorted(unfinished, key=lambda task: -task.store.size)


def _write_examples(job: Job, task: ExampleTask) -> Counters:
    store = Store.open(job.run.shards, task.store, task.units, task.removed.file, task.links, *task.count_files())
    parts = [
        (Dataset(split, phase), documents)
        for phase in sorted(set(task.stored_as))
        for split, documents in store.split(task.held_out_below).items()
        if len(documents) or store.cells is not None
    ]
    written = {str(dataset): _write_dataset(job, task, store, dataset, documents) for dataset, documents in parts}
    StoredExamples(datasets=written).save(task.marker)
    return {"examples": sum(sum(part.file.rows) for part in written.values())}


def _write_dataset(job: Job, task: ExampleTask, store: Store, dataset: Dataset, documents: np.ndarray) -> ExampleSet:
    sampler = _sampler(job, dataset).for_task(task.serves)
    cutter = sampler.with_first_phase_draws() if task.shares_cuts and dataset.split == "train" else sampler
    passes: list[Columns] = []
    cut_off, subsampled, example_tokens = [], [], 0
    for pass_number in range(task.passes if dataset.split == "train" else 1):
        cuts = cutter.cut(store, documents, pass_number, task.store.content)
        rows = sampler.lay_out(store, cuts.ranges)
        corruption = sampler.corrupt(rows, pass_number, task.store.content)
        subsampled.append(sampler.count_subsampled(rows, corruption))
        passes.append({"ranges": cuts.ranges, **cuts.labels, **corruption})
        cut_off.append(cuts.cut_off)
        example_tokens += sampler.count_tokens(rows, passes[-1])
    return ExampleSet(
        file=ArrowFile.write(job.run.shards, f"examples/{task.marker.stem}-{dataset}.arrow", passes),
        documents=len(documents),
        tokens=int(store.tokens.lengths[documents].sum()),
        cut_off=cut_off,
        example_tokens=example_tokens,
        subsampled=[count for count in subsampled if count is not None],
    )


WRITE_EXAMPLES = Stage("Writing examples", _plan, _write_examples)
