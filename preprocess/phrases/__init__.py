"""The phrases and entities that `phrase` and `entity` masking mask whole.

Spans that come with the documents are in a shard's marks. Those of a list, or mined ones, go into a copy of these.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.run import events
from pipeline.shards.arrow_file import ArrowFile
from preprocess.job import Job, Stage
from preprocess.phrases.list_file import read_list
from preprocess.phrases.side_files import (
    StoredUnits,
    UnitPlan,
    list_path,
    masked_kinds,
    needs_side_files,
    supplied_kinds,
)
from preprocess.phrases.stages import BY_MINING, FROM_LIST
from preprocess.sequences import spooled
from preprocess.stages.markers import load_markers


def check_units(config: Config) -> None:
    """Refuses a missing or malformed list before any work."""
    if path := list_path(config):
        deque(read_list(path), maxlen=0)


def unit_stages(config: Config) -> list[Stage]:
    """Returns the stages that mark phrases and entities. They follow the tokenising, and come before the examples."""
    if not needs_side_files(config):
        return []
    return list(FROM_LIST if list_path(config) else BY_MINING)


def unit_files(job: Job) -> Sequence[ArrowFile]:
    """Returns the side file of each store shard, in order, or none if the run needs none."""
    if not needs_side_files(job.config):
        return []
    markers = (task.marker for task in UnitPlan.of(job).tasks)
    return spooled(ArrowFile, (units.marks for units in load_markers(StoredUnits, markers)))


def report_units(job: Job) -> None:
    """Says what was marked, and refuses a list that matched nothing."""
    stored = _stored(job)
    mentions = {kind: sum(units.mentions[kind] for units in stored) for kind in masked_kinds(job.config)}
    marked = " and ".join(f"{count:,} {kind} mentions" for kind, count in mentions.items())
    if stored and (path := list_path(job.config)):
        found, entries = _count_found(job, stored), stored[0].entries
        if not found:
            raise InputError(
                f"No entry of objective.units={path} occurs in the corpus. "
                "Check that each line holds one unit, spelled as in the text, or remove the setting."
            )
        events.notice(f"Found {found:,} of the {entries:,} entries of {path}, and marked {marked}.")
    elif stored:
        events.notice(f"Mined the corpus, and marked {marked}. To choose them yourself, set objective.units.")
    for kind, count in mentions.items():
        if not count and kind not in supplied_kinds(job.config):
            events.notice(f"No {kind} is marked, so `{kind}` masking masks single words. List some in objective.units.")


def _stored(job: Job) -> Sequence[StoredUnits]:
    if not needs_side_files(job.config):
        return []
    plan = UnitPlan.of(job)
    return spooled(StoredUnits, load_markers(StoredUnits, plan.markers(plan.distinct)))


def _count_found(job: Job, stored: Sequence[StoredUnits]) -> int:
    """The keys are sorted again only when they have doubled, so a long list does not slow down each shard."""
    parts, known, waiting = [np.zeros(0, np.uint64)], 0, 0
    for units in stored:
        if units.found:
            parts.append(np.array(units.found.read(job.run.shards)[0]["keys"]))
            waiting += len(parts[-1]) + 1
        if waiting > known:
            parts = [np.unique(np.concatenate(parts))]
            known, waiting = len(parts[0]), 0
    return len(np.unique(np.concatenate(parts)))
