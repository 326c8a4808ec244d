"""The stages that count the training text, into side files: one of word counts, and for GloVe each shard's cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from pipeline.errors import InputError
from pipeline.io.storage import digest
from pipeline.methods.word_vectors.settings import CooccurrenceObjective
from pipeline.ragged import Columns
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import current_tokenizer, tokenizer_digest
from preprocess.beam.reduce import Reduction, all_totals
from preprocess.beam.shuffle import Partition
from preprocess.curation.held_out import SplitShard
from preprocess.job import Job, Stage
from preprocess.methods.base import Preprocessing, SideFiles
from preprocess.methods.word_vectors.cooccurrence import count_cells, count_words, from_keys, known_words, pairs_of
from preprocess.sequences import Mapped, long_digest, selected
from preprocess.stages.example_stage import ExampleTask, StoredCounts, all_tasks
from preprocess.stages.markers import unfinished
from preprocess.stages.stored import store_index

_COUNTS_VERSION = 1  # Part of the counts' key: raise it with any change to what is counted.


@dataclass(frozen=True)
class _SideFile:
    marker: Path
    reduction: Reduction
    cells: Partition | None = None  # Unset for the word counts.


def _reductions(job: Job) -> tuple[Reduction, Reduction]:
    """Of words and of cells."""
    folder = job.run.scratch / "counts" / job.attempt
    return Reduction(folder / "words"), Reduction(folder / "cells")


def _missing(job: Job) -> Sequence[_SideFile]:
    """The word counts come first. The cells are divided among the shards by their hashes, whatever their text."""
    tasks, (words, cells) = all_tasks(job), _reductions(job)

    def file(index: int) -> _SideFile:
        if not index:
            return _SideFile(tasks[0].counts[0], words)
        return _SideFile(tasks[index - 1].counts[1], cells, Partition(index - 1, len(tasks)))

    files = Mapped(file, range(1 + len(tasks) if tasks[0].counts[1:] else 1))
    return selected(files, unfinished(StoredCounts, Mapped(lambda one: one.marker, files), job.run.shards / "counts"))


def _plan_counts(job: Job) -> Sequence[tuple[int, ExampleTask]]:
    """One lost side file needs the counts of the whole corpus again."""
    if not _missing(job):
        return []
    tasks = all_tasks(job)
    numbered = Mapped(lambda index: (index, tasks[index]), range(len(tasks)))
    return selected(numbered, range(len(tasks)), store_index(job).summary["size"])


def _count(job: Job, numbered: tuple[int, ExampleTask]) -> None:
    (number, task), objective = numbered, job.config.objective
    store = Store.open(job.run.shards, task.store, task.units, task.removed.file)
    of_words, of_cells = _reductions(job)
    words, lines = known_words(store, store.split(task.held_out_below)["train"], current_tokenizer(job.run.tokenizer))
    if len(words):
        of_words.add(str(number), count_words(words))
    if isinstance(objective, CooccurrenceObjective):
        for block, cells in enumerate(count_cells(words, lines, objective.window)):
            of_cells.add(f"{number}-{block}", cells)


def _needed(job: Job) -> list[Reduction]:
    return list(dict.fromkeys(file.reduction for file in _missing(job)))


def _shuffles(job: Job) -> list[Path]:
    return [reduction.added.folder for reduction in _needed(job)]


def _plan_sums(job: Job) -> list[tuple[Reduction, Partition]]:
    reductions = [reduction.merged() for reduction in _needed(job)]
    return [(reduction, partition) for reduction in reductions for partition in reduction.partitions()]


def _sum(_: Job, task: tuple[Reduction, Partition]) -> None:
    task[0].reduce(task[1])


def _plan_writing(job: Job) -> Sequence[tuple[_SideFile, int]]:
    reduced = {reduction: reduction.count_reduced() for reduction in _reductions(job)}
    return Mapped(lambda file: (file, reduced[file.reduction]), _missing(job))


def _write(job: Job, planned: tuple[_SideFile, int]) -> None:
    task, reduced = planned
    tokenizer, columns = current_tokenizer(job.run.tokenizer), Columns()
    if task.cells:
        totals = task.reduction.totals_within(task.cells, reduced)
        columns = {"cells": pairs_of(totals.keys, tokenizer.id_type), "cell_counts": totals.counts.astype(np.float32)}
    else:
        totals, counts = all_totals(task.reduction.reduced), np.zeros(tokenizer.vocab_size, np.int64)
        if not len(totals):
            raise InputError("The training text has no word that the tokenizer knows. Add text, or take another.")
        counts[from_keys(totals.keys)] = totals.counts
        columns = {"word_counts": counts}
    name = job.shard_file("counts", f"{task.marker.stem}.arrow")
    StoredCounts(file=ArrowFile.write(job.run.shards, name, [columns])).save(task.marker)


class WordCounting(Preprocessing):
    """Counts the words of the training text, into one side file that all shards share."""

    COUNTED = "training words"

    def stages_before_examples(self) -> list[Stage]:
        return [
            Stage(f"Counting {self.COUNTED}", _plan_counts, _count),
            Stage(f"Summing the {self.COUNTED}", _plan_sums, _sum, _shuffles),
            Stage("Writing the counts", _plan_writing, _write),
        ]

    def side_files(self, job: Job, shards: Sequence[SplitShard]) -> Sequence[SideFiles]:
        def text(shard: SplitShard) -> list[str | int | None]:
            removed = shard.removed.file
            return [shard.stored.marked_content, removed.content if removed else None, shard.held_out_below]

        key = long_digest(FORMAT_VERSION, _COUNTS_VERSION, tokenizer_digest(job.run.tokenizer), Mapped(text, shards))
        return [SideFiles(counts=(job.run.shards / job.shard_file("counts", f"{key}.json"),))] * len(shards)


class CooccurrenceCounting(WordCounting):
    """Counts the words and their co-occurrences, and gives each shard a side file with its share of the cells."""

    COUNTED = "co-occurrences"

    def side_files(self, job: Job, shards: Sequence[SplitShard]) -> Sequence[SideFiles]:
        (words,) = super().side_files(job, shards)[0].counts
        key = digest(words.stem, cast(CooccurrenceObjective, self.config.objective).window)
        root = job.run.shards

        def files(index: int) -> SideFiles:
            name = digest(key, index) if job.data_format > 1 else f"{key}-{index:04d}"  # One key is one subfolder.
            return SideFiles(counts=(words, root / job.shard_file("counts", f"{name}.json")))

        return Mapped(files, range(len(shards)))
