"""The stages that write each store shard's links into a side file: the supplied ones, or those found by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline.io.storage import digest
from pipeline.ragged import Ragged
from pipeline.shards.arrow_file import FORMAT_VERSION, ArrowFile
from pipeline.shards.entity_table import EntityTable
from pipeline.shards.store import Store
from pipeline.tokenizer.folder import current_tokenizer, tokenizer_digest
from preprocess.beam.reduce import Counts
from preprocess.job import Job, Stage
from preprocess.methods.entities.name_index import NameCounts, NameIndex
from preprocess.methods.entities.table_stage import StoredTable, file_hashes, objective_of, table_marker
from preprocess.phrases.side_files import RULES_VERSION
from preprocess.phrases.spelling import cached_spellings
from preprocess.sequences import Mapped, selected, spooled
from preprocess.stages.markers import TaskMarker, load_markers, unfinished
from preprocess.stages.stored import store_index

# Part of a side file's key: raise it with any change to what is linked.
_VERSION = 1


class StoredLinks(TaskMarker):
    """The marker of one store shard's side file of entity links."""

    file: ArrowFile
    links: int
    unknown: int = 0  # supplied links to entities that have no vector
    first_unknown: str = ""  # the id of a document with one
    names: NameCounts | None = None

    def files(self) -> list[ArrowFile]:
        return [self.file]


@dataclass(frozen=True)
class LinkTask:
    """The work of linking one store shard's mentions to entities."""

    store: ArrowFile
    marks: ArrowFile | None
    table: Path  # its marker
    index: Path | None  # the scratch folder of the names' index; None where the links are supplied
    marker: Path


def link_tasks(job: Job) -> Sequence[LinkTask]:
    """Returns a task for each store shard, in the manifest's order."""
    table = table_marker(job)
    by_name = digest(
        RULES_VERSION, table.stem, tokenizer_digest(job.run.tokenizer), file_hashes(job).get("entity_names")
    )
    store, root, names = store_index(job), job.run.shards, job.run.scratch / f"names-{by_name}"
    shards, sources = store.shards, job.config.sources

    def task(number: int) -> LinkTask:
        shard, index = shards[number], None if sources[store.summary["source"][number]].links_field else names
        key = digest(FORMAT_VERSION, _VERSION, by_name if index else table.stem, shard.marked_content)
        return LinkTask(shard.file, shard.marks, table, index, root / job.shard_file("links", f"{key}.json"))

    return Mapped(task, range(len(shards)))


def stored_links(job: Job) -> Sequence[StoredLinks]:
    """Returns each store shard's marker, once all are linked."""
    return spooled(StoredLinks, load_markers(StoredLinks, (task.marker for task in link_tasks(job))))


def _unfinished(job: Job) -> Sequence[LinkTask]:
    tasks = link_tasks(job)
    indices = unfinished(StoredLinks, Mapped(lambda task: task.marker, tasks), job.run.shards / "links")
    return selected(tasks, indices, store_index(job).summary["size"])


def _plan_index(job: Job) -> list[LinkTask]:
    return list(islice((task for task in _unfinished(job) if task.index), 1))


def _index_names(job: Job, task: LinkTask) -> None:
    assert task.index
    path, tokenizer = str(objective_of(job).entity_names), current_tokenizer(job.run.tokenizer)
    table = EntityTable.open(job.run.shards, StoredTable.load(task.table).entities)
    NameIndex.build(path, table, tokenizer, cached_spellings(tokenizer)).save(task.index)


_name_index = lru_cache(1)(NameIndex.load)


@lru_cache(1)
def _rows_by_key(root: Path, table: Path) -> Counts:
    """Counted from 1, as a key that is absent gives 0."""
    keys = EntityTable.open(root, StoredTable.load(table).entities).key.view(np.uint64)
    order = np.argsort(keys)
    return Counts(keys[order], order + 1)


def _link(job: Job, task: LinkTask) -> None:
    store, names = Store.open(job.run.shards, task.store, task.marks), None
    offsets = store.tokens.offsets
    places = rows = np.zeros(0, np.int64)
    if task.index:
        index = _name_index(task.index)
        places, rows = index.link(store, cached_spellings(current_tokenizer(job.run.tokenizer)))
        names = index.counts
    elif given := store.supplied_links:
        places = offsets[:-1].repeat(given.lengths) + given.values[:, 0]
        rows = _rows_by_key(job.run.shards, task.table)[given.values[:, 1].astype(np.uint64)] - 1
    documents, known = np.searchsorted(offsets, places, side="right") - 1, rows >= 0
    links = np.column_stack([places - offsets[documents], rows])[known].astype(np.uint32)
    column = Ragged(links, np.searchsorted(places[known], offsets))
    StoredLinks(
        file=ArrowFile.write(job.run.shards, job.shard_file("links", f"{task.marker.stem}.arrow"), [{"links": column}]),
        links=len(links),
        unknown=len(rows) - len(links),
        first_unknown="" if known.all() else store.document_id(documents[known.argmin()]),
        names=names,
    ).save(task.marker)


LINKING = (
    Stage("Reading the entities' names", _plan_index, _index_names),
    Stage("Linking mentions", _unfinished, _link),
)
