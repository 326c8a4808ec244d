"""The stages that write the side files, from a list or by mining."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.io.storage import Marker
from pipeline.ragged import Columns, Ragged
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import current_tokenizer
from preprocess.beam.reduce import Counts, Reduction, all_totals
from preprocess.beam.shuffle import Partition, Shuffle
from preprocess.job import Job, Stage
from preprocess.phrases import matching, mining
from preprocess.phrases.list_file import read_list
from preprocess.phrases.mentions import KINDS, Mentions
from preprocess.phrases.side_files import StoredUnits, UnitPlan, UnitTask, list_path
from preprocess.phrases.spelling import cached_spellings
from preprocess.phrases.words import Words
from preprocess.sequences import Mapped, selected
from preprocess.stages.markers import unfinished
from preprocess.stages.stored import store_index


class IndexedList(Marker):
    """The marker of the hash table that is built from the user's list of units."""

    table: ArrowFile
    entries: int


def _unfinished(job: Job) -> Sequence[UnitTask]:
    plan = UnitPlan.of(job)
    indices = unfinished(StoredUnits, plan.markers(plan.distinct), job.run.shards / "units")
    return selected(selected(plan.tasks, plan.distinct), indices)


def _open(job: Job, task: UnitTask, split: bool = False) -> tuple[Store, Words]:
    store = Store.open(job.run.shards, task.shard.file, task.shard.marks)
    spellings = cached_spellings(current_tokenizer(job.run.tokenizer))
    return store, Words.read(store.tokens, store.marks.values, spellings, split)


def _write_marks(job: Job, task: UnitTask, store: Store, words: Words, mentions: dict[str, Mentions]) -> StoredUnits:
    marks = np.array(store.marks.values)
    for kind, found in mentions.items():
        marks[found.continuing_tokens(words)] |= KINDS[kind]
    columns: Columns = {"marks": Ragged(marks, store.marks.offsets)}
    file = ArrowFile.write(job.run.shards, job.shard_file("units", f"{task.marker.stem}.arrow"), [columns])
    return StoredUnits(marks=file, mentions={kind: len(found) for kind, found in mentions.items()})


def _plan_index(job: Job) -> list[tuple[Path | None, Path]]:
    return [(list_path(job.config), task.scratch) for task in _unfinished(job)[:1]]


def _index_list(job: Job, task: tuple[Path, Path]) -> None:
    path, scratch = task
    tokenizer = current_tokenizer(job.run.tokenizer)
    table, entries = matching.build_table(read_list(path), tokenizer, cached_spellings(tokenizer))
    file = ArrowFile.write(scratch, "list.arrow", [{"keys": table.keys, "counts": table.counts}])
    IndexedList(table=file, entries=entries).save(scratch / "list.json")


@lru_cache(1)
def _indexed_list(scratch: Path) -> tuple[Counts, int]:
    indexed = IndexedList.load(scratch / "list.json")
    return Counts(*map(np.asarray, indexed.table.read(scratch)[0].values())), indexed.entries


def _mark_listed(job: Job, task: UnitTask) -> None:
    table, entries = _indexed_list(task.scratch)
    store, parts = _open(job, task, split=True)
    mentions, keys = matching.match(parts, table)
    name = job.shard_file("units", f"{task.marker.stem}-found.arrow")
    found = ArrowFile.write(job.run.shards, name, [{"keys": keys}])
    units = _write_marks(job, task, store, parts, mentions)
    units.model_copy(update={"entries": entries, "found": found}).save(task.marker)


def _plan_counts(job: Job) -> Sequence[UnitTask]:
    """One lost side file needs the counts of the whole corpus again."""
    if not _unfinished(job):
        return []
    plan = UnitPlan.of(job)
    return selected(plan.tasks, plan.training)


def _count(job: Job, task: UnitTask) -> None:
    Reduction(task.scratch).add(task.shard.marked_content, mining.count(_open(job, task)[1]))


def _shuffles(job: Job) -> list[Path]:
    return [Reduction(task.scratch).added.folder for task in _unfinished(job)[:1]]


def _plan_sums(job: Job) -> list[tuple[Reduction, Partition, int]]:
    if not (tasks := _unfinished(job)):
        return []
    reduction = Reduction(tasks[0].scratch).merged()
    fewest = mining.fewest_occurrences(int(store_index(job).summary["tokens"][UnitPlan.of(job).training].sum()))
    return [(reduction, partition, fewest) for partition in reduction.partitions()]


def _sum(_: Job, task: tuple[Reduction, Partition, int]) -> None:
    reduction, partition, fewest = task
    reduction.reduce(partition, at_least=fewest)


def _reduced(job: Job) -> list[Path]:
    return [Reduction(task.scratch).reduced.folder for task in _unfinished(job)[:1]]


def _plan_mining(job: Job) -> Sequence[tuple[UnitTask, Shuffle]]:
    """Every worker reads all the totals, so they are merged into few files first."""
    if not (tasks := _unfinished(job)):
        return []
    reduced = Reduction(tasks[0].scratch).reduced.merged()
    return Mapped(lambda task: (task, reduced), tasks)


_totals = lru_cache(1)(all_totals)


def _mark_mined(job: Job, planned: tuple[UnitTask, Shuffle]) -> None:
    task, reduced = planned
    store, words = _open(job, task)
    _write_marks(job, task, store, words, mining.mine(words, _totals(reduced))).save(task.marker)


FROM_LIST = (
    Stage("Reading the list of units", _plan_index, _index_list),
    Stage("Marking phrases and entities", _unfinished, _mark_listed),
)
BY_MINING = (
    Stage("Counting runs of words", _plan_counts, _count),
    Stage("Summing the counts", _plan_sums, _sum, _shuffles),
    Stage("Marking phrases and entities", _plan_mining, _mark_mined, _reduced),
)
