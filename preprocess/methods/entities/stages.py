"""The preprocessing of `ernie-thu`."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.io.storage import file_sha256
from pipeline.methods.entities.settings import EntityObjective
from pipeline.run import events
from pipeline.shards.entity_table import EntityTable
from pipeline.shards.manifest import Manifest
from preprocess.curation.held_out import SplitShard
from preprocess.job import Job, Stage
from preprocess.methods.base import Preprocessing, SideFiles
from preprocess.methods.entities.graph_files import read_names, read_triples
from preprocess.methods.entities.link_stage import LINKING, stored_links
from preprocess.methods.entities.table_stage import READ_VECTORS, TRAIN_VECTORS, StoredTable, file_hashes, table_marker
from preprocess.readers.rows import side_lines
from preprocess.sequences import Mapped

_LINES_TO_PROBE = 10_000


class EntityPreprocessing(Preprocessing):
    """Gives a knowledge graph's entities their vectors, and links their mentions in each shard."""

    @property
    def _objective(self) -> EntityObjective:
        return cast(EntityObjective, self.config.objective)

    def check_inputs(self) -> None:
        """Refuses a missing graph before any work. The first stage reads the rest of a long file."""
        objective = self._objective
        _refuse_missing(self.config, objective)
        for name, path in objective.files.items():
            try:
                reader = {"triples": read_triples, "entity_names": read_names}.get(name, side_lines)
                deque(islice(reader(path), None if name == "entity_names" else _LINES_TO_PROBE), maxlen=0)
            except InputError as error:
                raise InputError(f"objective.{name}: {error}") from None

    def reconcile(self, pinned: Config, manifest: Manifest | None) -> tuple[Config, Config]:
        """Makes the two configs agree on the graph's files, which may be left unnamed, be gone, or have moved."""
        config = self.config
        now, before = config.objective, pinned.objective
        if config.tasks or not (isinstance(now, EntityObjective) and isinstance(before, EntityObjective)):
            return config, pinned
        hashes = manifest.graph_files if manifest else {}
        for name, path in now.files.items():
            if name not in hashes:
                continue
            is_there = Path(path).is_file()
            is_same = is_there and file_sha256(Path(path)) == hashes[name]
            if is_same or not is_there:
                pinned = pinned.updated("objective", **{name: path})
            if not is_same and getattr(pinned.objective, name) == path:
                events.notice(f"{path} is gone or has changed. This run keeps the graph that it was pinned to.")
        return (config if now.files else config.updated("objective", **before.files)), pinned

    def stages_before_reading(self) -> list[Stage]:
        """Returns the stage that makes the vectors. It comes first, so that a fault in the graph shows early."""
        return [READ_VECTORS if self._objective.entity_vectors else TRAIN_VECTORS]

    def stages_before_examples(self) -> list[Stage]:
        return list(LINKING)

    def side_files(self, job: Job, shards: Sequence[SplitShard]) -> Sequence[SideFiles]:
        return Mapped(lambda links: SideFiles(links=links.file), stored_links(job))

    def report(self, job: Job) -> dict[str, Any]:
        """Says what was linked, and refuses a corpus with no link. Returns the manifest's fields for the graph."""
        objective = self._objective
        table, stored = StoredTable.load(table_marker(job)), stored_links(job)
        links, unknown = sum(one.links for one in stored), sum(one.unknown for one in stored)
        trained = f"TransE on {table.triples:,} triples of {table.relations:,} relations"
        origin = objective.entity_vectors or trained
        events.notice(f"Linked {links:,} mentions. {table.entities.rows[0]:,} entities have vectors, from {origin}.")
        if names := next((one.names for one in stored if one.names), None):
            events.notice(
                f"Of the {names.listed:,} names in {objective.entity_names}, these are not used: "
                f"{names.without_vector:,} whose entity has no vector, {names.shared:,} that went to another entity of "
                f"the same name, and {names.too_plain:,} of one character or no letter."
            )
        if unknown:
            document = next(one.first_unknown for one in stored if one.unknown)
            sample = EntityTable.open(job.run.shards, table.entities).id_of(0)
            events.notice(
                f"Left out {unknown:,} supplied links, as in document {document!r}, whose entities have no vector. "
                f"The graph's ids are like {sample!r}."
            )
        if not links:
            remedy = "the names in objective.entity_names are spelled as in the text"
            raise InputError(
                "Nothing in the corpus is linked to an entity of the graph. "
                f"Check that {remedy if names else 'links_field lists the ids that the graph has'}."
            )
        return {"entities": table.entities, "graph_files": file_hashes(job)}


def _refuse_missing(config: Config, objective: EntityObjective) -> None:
    needed = []
    if not (objective.triples or objective.entity_vectors):
        needed.append(
            "  For the entities' vectors: objective.triples=FILE (head, relation and tail on each line), on which "
            "TransE is trained here, or objective.entity_vectors=FILE (an id and its numbers on each line)."
        )
    if not (objective.entity_names or (config.corpus and all(source.links_field for source in config.sources))):
        fields = "corpus.links_field=NAME" + (" and data.valid.links_field=NAME" if config.data.valid else "")
        needed.append(
            "  For their mentions: objective.entity_names=FILE (an id, a tab and a name on each line), "
            f"or {fields} (a field that lists [start, end, id])."
        )
    if needed:
        raise InputError("\n".join([f"`{config.recipe}` needs a knowledge graph. Add:", *needed]))
