"""Cutting and corrupting each store shard into examples, ahead of training."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import InputError
from pipeline.io.storage import digest
from pipeline.ragged import Columns
from pipeline.run.files import markers_of
from pipeline.run.folder import RunFolder
from pipeline.sampling.base import Sampler
from pipeline.sampling.build import build_sampler
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest.records import ExampleSet
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import current_tokenizer, tokenizer_digest
from preprocess.curation.dedup import Removed
from preprocess.curation.held_out import SplitShard, split_shards, valid_fraction
from preprocess.job import Counters, Job, Stage
from preprocess.methods.base import preprocessing_of
from preprocess.phrases import unit_files
from preprocess.sequences import Mapped, selected
from preprocess.stages.markers import TaskMarker, unfinished
from preprocess.stages.stored import store_index, stored_groups


class StoredExamples(TaskMarker):
    """The marker of one store shard's files of examples, by dataset."""

    datasets: dict[str, ExampleSet]

    def files(self) -> list[ArrowFile]:
        return [part.file for part in self.datasets.values()]


class StoredCounts(TaskMarker):
    """The marker of a side file of word or co-occurrence counts."""

    file: ArrowFile

    def files(self) -> list[ArrowFile]:
        return [self.file]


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

    def examples(self, stored: StoredExamples) -> dict[str, ExampleSet]:
        """Returns each dataset's examples, from its marker. Phases with the same examples share a file."""
        return {
            str(Dataset(split, phase)): part
            for phase, first in enumerate(self.stored_as)
            for split in ("train", "valid")
            if (part := stored.datasets.get(str(Dataset(split, first))))
        }

    def count_files(self) -> list[ArrowFile]:
        """Returns the shard's side files of counts."""
        return [StoredCounts.load(marker).file for marker in self.counts]


def _sampler(job: Job, dataset: Dataset) -> Sampler:
    return build_sampler(job.config, current_tokenizer(job.run.tokenizer), dataset)


def all_tasks(job: Job) -> Sequence[ExampleTask]:
    """Returns a task for each store shard. Here the whole corpus is known, so the split and the passes are settled."""
    config, shards = job.config, split_shards(job)
    summary = store_index(job).summary
    _check_training_text(job, shards, summary)
    passes = count_passes(job, *(int(summary[name][~summary["held_out"]].sum()) for name in ("tokens", "sentences")))
    in_side_files, shares_cuts = set(config.objective.SIDE_SETTINGS), _shares_cuts(job.run)
    shapes = [[phase.data.seq_len, phase.objective.model_dump(exclude=in_side_files)] for phase in config.in_phases]
    stored_as = tuple(map(shapes.index, shapes) if shares_cuts else range(len(shapes)))
    phases = shapes[: max(stored_as) + 1]  # So a fork that only adds phases like these finds its parent's files.
    settings = [FORMAT_VERSION, config.seed, phases, passes, tokenizer_digest(job.run.tokenizer)]
    if not config.objective.HOLDS_OUT_TEXT:
        settings.append(config.data.valid_fraction)
    if config.objective.TRAINS_EMBEDDINGS:
        settings.append(config.embedding.model_dump())
    if shares_cuts and phases[1:]:
        settings.append("shared cuts")
    unit_marks, side_files = unit_files(job), preprocessing_of(config).side_files(job, shards)
    served, root = config.objective.source_tasks(config), job.run.shards

    def task(index: int) -> ExampleTask:
        shard, (links, counts) = shards[index], side_files[index]
        store, removed, below, source = shard.stored.file, shard.removed, shard.held_out_below, shard.source
        units = unit_marks[index] if unit_marks else shard.stored.marks
        files, serves = (store, units, removed.file, *filter(None, [links])), served[source : source + 1]
        key = digest(settings, [file and file.content for file in files], below, *(one.stem for one in counts), *serves)
        marker = root / job.shard_file("examples", f"{key}.json")
        return ExampleTask(
            store, units, removed, source, below, passes, marker, links, sum(serves), counts, shares_cuts, stored_as
        )

    return Mapped(task, range(len(shards)))


def _shares_cuts(run: RunFolder) -> bool:
    """A run whose examples are rebuilt gets those that it had, which its manifest tells, or else its data order."""
    for path in markers_of(run.root):
        with suppress(OSError, ValueError, KeyError):
            marker = json.loads(path.read_bytes())
            if path == run.manifest:
                return marker.get("shares_cuts", False)
            return any(bookmark["version"] > 1 for bookmark in marker["progress"].get("bookmarks", []))
    return True


def _check_training_text(job: Job, shards: Sequence[SplitShard], summary: np.ndarray) -> None:
    training = summary[~summary["held_out"]]
    if not len(training):
        dropped = sum((Counter(stored.dropped) for _, stored in stored_groups(job)), Counter())
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "none"
        raise InputError(f"The corpus has no text (dropped: {reasons}). Check its files, corpus.field and curate.*.")
    documents = int(training["documents"].sum())
    if not any(shard.kept for shard in selected(shards, np.flatnonzero(~summary["held_out"]))):
        raise InputError(
            f"The text of all {documents:,} training documents is also in the validation corpus, so nothing is left "
            "to train on. Validate on other text."
        )
    if problem := _sampler(job, TRAIN).shortcoming(documents, int(training["sentences"].sum())):
        raise InputError(problem)


def count_passes(job: Job, tokens: int, sentences: int) -> int:
    """Returns the passes to store of so much training text: with `auto`, as many as the phases read in turn."""
    config, data = job.config, job.config.data
    if data.passes != "auto":
        return data.passes
    needed, held_out = [], valid_fraction(job)
    for index, (share, phase) in enumerate(zip(config.phase_shares, config.in_phases, strict=True)):
        examples = _sampler(job, Dataset("train", index)).fewest_examples(tokens, sentences) * (1 - held_out)
        if config.train.tokens and math.isfinite(examples):  # Endless examples ask for a single pass.
            needed.append(share * config.train.tokens / (tokens * (1 - held_out)))
        else:
            needed.append(share * (config.train.steps or 0) * phase.train.batch_size / examples)
    return min(data.max_passes, max(1, math.ceil(config.train.epochs or sum(needed))))


def _plan(job: Job) -> Sequence[ExampleTask]:
    tasks = all_tasks(job)
    indices = unfinished(StoredExamples, Mapped(lambda task: task.marker, tasks), job.run.shards / "examples")
    return selected(tasks, indices, store_index(job).summary["size"])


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
        file=ArrowFile.write(job.run.shards, job.shard_file("examples", f"{task.marker.stem}-{dataset}.arrow"), passes),
        documents=len(documents),
        tokens=int(store.tokens.lengths[documents].sum()),
        cut_off=cut_off,
        example_tokens=example_tokens,
        subsampled=[count for count in subsampled if count is not None],
    )


WRITE_EXAMPLES = Stage("Writing examples", _plan, _write_examples)
