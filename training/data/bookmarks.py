"""Handing the reading position on, from one phase to the next and from a run to its fork."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from pipeline.ragged import Ragged
from pipeline.run.folder import RunFolder
from pipeline.sampling.layout import SEGMENT
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.manifest.lists import DatasetShards
from training.data.order import pretraining_order
from training.data.position import Bookmark, Position
from training.phase import Phase
from training.stability.rollbacks import Rollbacks

_OPENERS = 16


class Read(NamedTuple):
    """A position among the examples of one phase of one run."""

    manifest: Manifest
    root: Path  # of the shards
    phase: int
    position: Position


def bookmarks_through(
    phase: Phase, phases: Sequence[Phase], known: Sequence[Bookmark], manifest: Manifest, run: RunFolder
) -> list[Bookmark]:
    """Returns the bookmarks of the phases up to `phase`, whose own is the last. Only those not `known` are computed."""
    found = [bookmark for bookmark in known if bookmark.phase <= phase.index]
    for later in phases[found[-1].phase + 1 : phase.index + 1]:
        if not later.steps:
            continue
        if found[-1].version == 1 or manifest.config.tasks:
            found.append(Bookmark(phase=later.index, version=found[-1].version))
        else:
            read = read_by(phases[found[-1].phase].steps.stop, phases, found[-1], manifest, run)
            found.append(Bookmark.at(carry_over([read], manifest, run.shards, later.index)[0], later.index))
    return found


def read_by(step: int, phases: Sequence[Phase], bookmark: Bookmark, manifest: Manifest, run: RunFolder) -> Read:
    """Returns what is read once `step` steps are done, in the bookmark's phase. Batches that were left out count."""
    phase = phases[bookmark.phase]
    batches = Rollbacks.of(run).batch_of(phase.index, step - 1 - phase.steps.start) + 1
    order = pretraining_order(manifest, phase.index, phase.config.train.batch_size, bookmark)
    return Read(manifest, run.shards, phase.index, order.position_after(batches - bookmark.batch))


def carry_over(reads: Sequence[Read], manifest: Manifest, root: Path, phase: int) -> tuple[Position, np.ndarray]:
    """Returns the position among a phase's examples, and which of its shards are known to `reads`.

    A shard is known by its content, and the first read that has it counts. Only partly read ones are opened.
    """
    shards = manifest.dataset(Dataset("train", phase))
    position, is_known = Position.start(len(shards)), np.zeros(len(shards), bool)
    for read in reads:
        theirs, unknown = read.manifest.dataset(Dataset("train", read.phase)), np.flatnonzero(~is_known)
        found, other = _matches(shards[unknown].contents, theirs.contents)
        own = unknown[found]
        position.passes[own], position.done[own] = read.position.passes[other], read.position.done[other]
        is_known[own] = True
        is_partly_read = np.isin(other, list(read.position.unread))
        own, other = own[is_partly_read], other[is_partly_read]
        with ThreadPoolExecutor(_OPENERS, "opener") as threads:
            old, new = threads.map(_file_of, repeat(theirs), other), threads.map(_file_of, repeat(shards), own)
            left = threads.map(_unread, repeat(read), other.tolist(), old, new, repeat(root))
            for index, unread in zip(own.tolist(), left, strict=True):
                position.leave(index, unread)
    return position, is_known


def _matches(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of equal values on both sides, in our order. Of several alike, each side's n-th go together."""
    own_order, their_order = np.argsort(ours, kind="stable"), np.argsort(theirs, kind="stable")
    ours, theirs = ours[own_order], theirs[their_order]
    places = theirs.searchsorted(ours) + np.arange(len(ours)) - ours.searchsorted(ours)
    has_match = places < theirs.searchsorted(ours, side="right")
    own, other = own_order[has_match], their_order[places[has_match]]
    return np.sort(own), other[np.argsort(own)]


def _file_of(shards: DatasetShards, index: int) -> ArrowFile:
    return shards[index][1].file


def _unread(read: Read, shard: int, old: ArrowFile, new: ArrowFile, root: Path) -> np.ndarray:
    """[rows] of `new`: whether an example holds none of the text that was read."""
    number, unread = int(read.position.passes[shard]), read.position.unread[shard]
    if old.content == new.content:
        return unread
    after = cast(Ragged, new.read(root)[number % len(new.rows)]["ranges"])
    if not old.is_present(read.root):  # A fork's parent may have lost its shards.
        return np.zeros(len(after), bool)
    before = cast(Ragged, old.read(read.root)[number % len(old.rows)]["ranges"])
    if not (len(before.values) and len(after.values)):  # Nothing says what such examples hold.
        return np.zeros(len(after), bool)
    if np.array_equal(before.offsets, after.offsets) and np.array_equal(before.values, after.values):
        return unread
    _, starts, ends = _own_text(before.take(np.flatnonzero(~unread)))
    order = np.argsort(starts)
    reach = np.append(0, np.maximum.accumulate(ends[order]))  # of the first so many
    rows, new_starts, new_ends = _own_text(after)
    return np.bincount(rows[reach[starts[order].searchsorted(new_ends)] > new_starts], minlength=len(after)) == 0


def _own_text(ranges: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, start and end of each range, in a numbering of all the shard's tokens.

    A segment that comes from another document is left out: a random partner is borrowed, and has a turn of its own.
    """
    documents, starts, lengths, flags = ranges.values.astype(np.int64).T
    rows = np.arange(len(ranges)).repeat(ranges.lengths)
    opens_row = np.diff(rows, prepend=-1) != 0
    opens_segment = opens_row | (np.diff(flags & SEGMENT, prepend=0) != 0)
    is_own = (opens_row | (np.diff(documents, prepend=0) == 0))[opens_segment][np.cumsum(opens_segment) - 1]
    kept, starts = is_own & (lengths > 0), (documents << 32) + starts
    return rows[kept], starts[kept], (starts + lengths)[kept]
