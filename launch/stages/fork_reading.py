"""Where a fork goes on reading its data."""

from collections.abc import Sequence

import numpy as np

from launch.display import say
from pipeline.config.load import open_run
from pipeline.config.schema import Config
from pipeline.errors import DamagedError, InputError
from pipeline.run.folder import RunFolder
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from training.checkpoints.folder import CheckpointMarker
from training.data.bookmarks import Read, carry_over, read_by
from training.data.position import Bookmark, SetAside
from training.phase import Phase, phases_of


def reads_alike(marker: CheckpointMarker, phases: Sequence[Phase], manifest: Manifest) -> bool:
    """Returns whether a fork with these phases can stay in the order that its parent's checkpoint is in."""
    progress = marker.progress
    theirs = phases_of(marker.config, progress.horizons)
    if manifest.fingerprint != marker.data or len(phases) != len(theirs):
        return False
    bookmark = progress.bookmarks[-1]
    own, other = phases[bookmark.phase].steps, theirs[bookmark.phase].steps
    # The first version of the order could not hand its position on to a later phase that has changed.
    end = len(phases) if bookmark.version == 1 else bookmark.phase + 1
    ours, parents = (
        [(one.config.train.batch_size, one.config.source_weights) for one in each[:end]] for each in (phases, theirs)
    )
    return ours == parents and own.start == other.start and own.stop >= progress.step


def fork_bookmark(
    marker: CheckpointMarker, parent: RunFolder, config: Config, phases: Sequence[Phase], manifest: Manifest
) -> tuple[Bookmark, list[SetAside]]:
    """Returns where a fork that reads in another way begins, and the positions in the shards that it lacks."""
    progress = marker.progress
    phase = next(phase for phase in phases if progress.step in phase.steps)
    reads: list[tuple[Read, SetAside]] = []
    if theirs := _manifest_of(parent, marker.data):
        parents = phases_of(marker.config, progress.horizons)
        read = read_by(progress.step, parents, progress.bookmarks[-1], theirs, parent)
        bookmark = Bookmark.at(read.position, read.phase)
        reads.append((read, SetAside(run=str(parent.root), data=marker.data, bookmark=bookmark)))
    else:
        say(f"The data of {parent.root} is gone, so the fork cannot tell what it read, and begins at the start.")
    for aside in progress.set_aside:
        if found := _read_of(aside):
            reads.append((found, aside))
    position, is_known = carry_over([read for read, _ in reads], manifest, RunFolder.of(config).shards, phase.index)
    shards, names = manifest.dataset(Dataset("train", phase.index)), config.source_names
    if reads and (new := np.unique(shards.sources[~is_known]).tolist()):
        listed = ", ".join(names[source] for source in new)
        say(f"The fork has new shards of {listed}, which it reads from their start.")
    covered, set_aside = shards.contents, []
    for read, aside in reads:
        contents = read.manifest.dataset(Dataset("train", read.phase)).contents
        if not np.isin(contents, covered).all():
            set_aside.append(aside)
            covered = np.union1d(covered, contents)
    return Bookmark.at(position, phase.index, progress.step - phase.steps.start), set_aside


def _read_of(aside: SetAside) -> Read | None:
    try:
        run = open_run(aside.run)[1]
    except InputError:
        run = None
    if not (run and (manifest := _manifest_of(run, aside.data))):
        say(f"The data of {aside.run} is gone, so the fork cannot tell what it read of the sources that were dropped.")
        return None
    phase = aside.bookmark.phase
    return Read(manifest, run.shards, phase, aside.bookmark.position(len(manifest.dataset(Dataset("train", phase)))))


def _manifest_of(run: RunFolder, fingerprint: str) -> Manifest | None:
    try:
        manifest = Manifest.load(run.manifest)
    except DamagedError:
        return None
    return manifest if manifest.fingerprint == fingerprint and manifest.shard_table.has_parts() else None
