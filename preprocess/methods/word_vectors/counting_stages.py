"""The stages that count the training text, into side files: one of word counts, and for GloVe each shard's cells."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.config.schema import Config
from pipeline.config.tables import CooccurrenceObjective, CountedObjective
from pipeline.errors import InputError
from pipeline.io.paths import files_under
from pipeline.ragged import Columns
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import current_tokenizer
from preprocess.beam.reduce import Reduction
from preprocess.beam.shuffle import Partition
from preprocess.job import Job, Stage
from preprocess.methods.word_vectors.cooccurrence import count_cells, count_words, from_keys, known_words, pairs_of
from preprocess.stages.example_stage import ExampleTask, StoredCounts, all_tasks


@dataclass(frozen=True)
class _SideFile:
    marker: Path
    reduction: Reduction
    cells: Partition | None = None  # Unset for the word counts.


def _reductions(job: Job) -> tuple[Reduction, Reduction]:
    """Of words and of cells."""
    folder = job.run.scratch / "counts" / job.attempt
    return Reduction(folder / "words"), Reduction(folder / "cells")


def _missing(job: Job) -> list[_SideFile]:
    """The cells are divided among the shards by their hashes, whichever text they came from."""
    tasks, present = all_tasks(job), files_under(job.run.shards / "counts")
    words, cells = _reductions(job)
    files = [_SideFile(tasks[0].counts[0], words)]
    files += [
        _SideFile(marker, cells, Partition(index, len(tasks)))
        for index, task in enumerate(tasks)
        for marker in task.counts[1:]
    ]
    return [
        file
        for file in files
        if not (file.marker.name in present and StoredCounts.load(file.marker).file.is_among(present))
    ]


def _plan_counts(job: Job) -> list[tuple[int, ExampleTask]]:
    """One lost side file needs the counts of the whole corpus again."""
    return sorted(enumerate(all_tasks(job) if _missing(job) else []), key=lambda task: -task[1].store.size)


def _count(job: Job, numbered: tuple[int, ExampleTask]) -> None:
    (number, task), objective = numbered, job.config.objective
    store, (of_words, of_cells) = Store.open(job.run.shards, task.store, task.removed.file), _reductions(job)
    words, lines = known_words(store, store.split(task.held_out_below)["train"], current_tokenizer(job.run.tokenizer))
    if len(words):
        of_words.add(str(number), count_words(words))
    if isinstance(objective, CooccurrenceObjective):
        for block, cells in enumerate(count_cells(words, lines, objective.window)):
            of_cells.add(f"{number}-{block}", cells)


def _plan_sums(job: Job) -> list[tuple[Reduction, Partition]]:
    reductions = dict.fromkeys(file.reduction for file in _missing(job))
    return [(reduction, partition) for reduction in reductions for partition in reduction.partitions()]


def _sum(_: Job, task: tuple[Reduction, Partition]) -> None:
    task[0].reduce(task[1])


def _write(job: Job, task: _SideFile) -> None:
    tokenizer, columns = current_tokenizer(job.run.tokenizer), Columns()
    if task.cells:
        totals = task.reduction.totals_within(task.cells)
        columns = {"cells": pairs_of(totals.keys, tokenizer.id_type), "cell_counts": totals.counts.astype(np.float32)}
    else:
        totals, counts = task.reduction.all_totals(), np.zeros(tokenizer.vocab_size, np.int64)
        if not len(totals):
            raise InputError("The training text has no word that the tokenizer knows. Add text, or take another.")
        counts[from_keys(totals.keys)] = totals.counts
        columns = {"word_counts": counts}
    StoredCounts(file=ArrowFile.write(job.run.shards, f"counts/{task.marker.stem}.arrow", [columns])).save(task.marker)


def counting_stages(config: Config) -> list[Stage]:
    """They follow the marking of copies, and come before the examples."""
    if not isinstance(config.objective, CountedObjective):
        return []
    what = "co-occurrences" if isinstance(config.objective, CooccurrenceObjective) else "training words"
    return [
        Stage(f"Counting {what}", _plan_counts, _count),
        Stage(f"Summing the {what}", _plan_sums, _sum),
        Stage("Writing the counts", _missing, _write),
    ]
