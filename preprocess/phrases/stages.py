"""The stages that write the side files, from a list or by mining."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.io.storage import Marker
from pipeline.ragged import Columns, Ragged
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import current_tokenizer
from preprocess.beam.reduce import Counts, Reduction
from preprocess.beam.shuffle import Partition
from preprocess.job import Job, Stage
from preprocess.phrases import matching, mining
from preprocess.phrases.list_file import read_list
from preprocess.phrases.mentions import KINDS, Mentions
from preprocess.phrases.side_files import StoredUnits, UnitPlan, UnitTask, list_path
from preprocess.phrases.spelling import cached_spellings
from preprocess.phrases.words import Words


class IndexedList(Marker):
    """The marker of the hash table that is built from the user's list of units."""

    table: ArrowFile
    entries: int


def _unfinished(job: Job) -> list[UnitTask]:
    return [task for task in UnitPlan.of(job).tasks if not task.is_done(job.run.shards)]


def _open(job: Job, task: UnitTask, split: bool = False) -> tuple[Store, Words]:
    store = Store.open(job.run.shards, task.shard.file, task.shard.marks)
    spellings = cached_spellings(current_tokenizer(job.run.tokenizer))
    return store, Words.read(store.tokens, store.marks.values, spellings, split)


def _write_marks(job: Job, task: UnitTask, store: Store, words: Words, mentions: dict[str, Mentions]) -> StoredUnits:
    marks = np.array(store.marks.values)
    for kind, found in mentions.items():
        marks[found.continuing_tokens(words)] |= KINDS[kind]
    columns: Columns = {"marks": Ragged(marks, store.marks.offsets)}
    file = ArrowFile.write(job.run.shards, f"units/{task.marker.stem}.arrow", [columns])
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
    found = ArrowFile.write(job.run.shards, f"units/{task.marker.stem}-found.arrow", [{"keys": keys}])
    units = _write_marks(job, task, store, parts, mentions)
    units.model_copy(update={"entries": entries, "found": found}).save(task.marker)


def _plan_counts(job: Job) -> list[UnitTask]:
    """One lost side file needs the counts of the whole corpus again."""
    if not _unfinished(job):
        return []
    plan = UnitPlan.of(job)
    training = {shard.marked_content for shard in plan.training}
    return [task for task in plan.tasks if task.shard.marked_content in training]


def _count(job: Job, task: UnitTask) -> None:
    Reduction(task.scratch).add(task.shard.marked_content, mining.count(_open(job, task)[1]))


def _shuffles(job: Job) -> list[Path]:
    return [Reduction(task.scratch).added.folder for task in _unfinished(job)[:1]]


def _plan_sums(job: Job) -> list[tuple[Reduction, Partition, int]]:
    if not (tasks := _unfinished(job)):
        return []
    reduction = Reduction(tasks[0].scratch).merged()
    fewest = mining.fewest_occurrences(sum(shard.tokens for shard in UnitPlan.of(job).training))
    return [(reduction, partition, fewest) for partition in reduction.partitions()]


def _sum(_: Job, task: tuple[Reduction, Partition, int]) -> None:
    reduction, partition, fewest = task
    reduction.reduce(partition, at_least=fewest)


@lru_cache(1)
def _totals(scratch: Path) -> Counts:
    return Reduction(scratch).all_totals()


def _mark_mined(job: Job, task: UnitTask) -> None:
    store, words = _open(job, task)
    _write_marks(job, task, store, words, mining.mine(words, _totals(task.scratch))).save(task.marker)


FROM_LIST = (
    Stage("Reading the list of units", _plan_index, _index_list),
    Stage("Marking phrases and entities", _unfinished, _mark_listed),
)
BY_MINING = (
    Stage("Counting runs of words", _plan_counts, _count),
    Stage("Summing the counts", _plan_sums, _sum, _shuffles),
    Stage("Marking phrases and entities", _unfinished, _mark_mined),
)
