"""The phrases and entities that `phrase` and `entity` masking mask whole.

Spans that come with the documents are in a shard's marks. Those of a list, or mined ones, go into a copy of these.
"""

from collections import deque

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


def check_units(config: Config) -> None:
    """Refuses a missing or malformed list before any work."""
    if path := list_path(config):
        deque(read_list(path), maxlen=0)


def unit_stages(config: Config) -> list[Stage]:
    """Returns the stages that mark phrases and entities. They follow the tokenising, and come before the examples."""
    if not needs_side_files(config):
        return []
    return list(FROM_LIST if list_path(config) else BY_MINING)


def unit_files(job: Job) -> dict[str, ArrowFile]:
    """Returns the side file of each store shard, by the shard's `marked_content`."""
    return {content: units.marks for content, units in _stored(job).items()}


def report_units(job: Job) -> None:
    """Says what was marked, and refuses a list that matched nothing."""
    stored = list(_stored(job).values())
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


def _stored(job: Job) -> dict[str, StoredUnits]:
    tasks = UnitPlan.of(job).tasks if needs_side_files(job.config) else []
    return {task.shard.marked_content: StoredUnits.load(task.marker) for task in tasks}


def _count_found(job: Job, stored: list[StoredUnits]) -> int:
    keys = np.zeros(0, np.uint64)
    for units in stored:
        if units.found:
            keys = np.union1d(keys, np.asarray(units.found.read(job.run.shards)[0]["keys"]))
    return len(keys)
