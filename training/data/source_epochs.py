"""How many epochs of each source a run makes."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from training.data.order import mix_of
from training.data.position import Bookmark
from training.phase import Phase

_MANY_EPOCHS = 10
_MOST_NAMED = 12


def source_epochs(
    manifest: Manifest, phases: Sequence[Phase], bookmarks: Sequence[Bookmark] = (Bookmark(),)
) -> dict[str, float]:
    """Returns each training source's epochs at the run's end, by name: a fork's parent's, and the run's own."""
    bookmark = bookmarks[0] if bookmarks[0].version == 1 else bookmarks[-1]
    config, shards = manifest.config, manifest.dataset(Dataset("train", bookmark.phase))
    if config.tasks:
        return {}
    epochs = bookmark.position(len(shards)).epochs()
    for phase in (phase for phase in phases if phase.index >= bookmark.phase):
        batches = len(phase.steps) - (bookmark.batch if phase.index == bookmark.phase else 0)
        size, objective = phase.config.train.batch_size, phase.config.objective
        unit = size if objective.ONE_TASK_PER_STEP else objective.examples_per_strand
        rows = manifest.dataset(Dataset("train", phase.index)).rows
        slots = (-(-rows // unit) * unit).mean(1)  # A shard's last strand or block is filled up.
        mix = [part for part in mix_of(manifest, phase.index) or [(1.0, np.arange(len(shards)))] if part[0]]
        whole = float(sum(weight for weight, _ in mix))
        for weight, own in mix:
            epochs[own] += batches * size * float(weight) / whole / max(1, slots[own].sum())
    sources, sizes = shards.sources, shards.rows[:, 0]
    read, held, names = np.bincount(sources, epochs * sizes), np.bincount(sources, sizes), config.source_names
    return {names[source]: float(read[source] / held[source]) for source in np.flatnonzero(held)}


def describe_epochs(epochs: dict[str, float]) -> Iterator[str]:
    """Yields a line with each source's epochs, and a warning if any is repeated many times."""
    if epochs:
        yield f"Epochs of each source: {_listed(epochs)}."
    if repeated := {name: count for name, count in epochs.items() if count > _MANY_EPOCHS}:
        yield (
            f"Warning: the run reads the same text more than {_MANY_EPOCHS} times ({_listed(repeated)}), and the model "
            f"may learn it by heart. Add text{', lower its weight' if len(epochs) > 1 else ''} or train for less."
        )


def _listed(epochs: dict[str, float]) -> str:
    """Of very many sources, those that are read most."""
    named = set(sorted(epochs, key=epochs.__getitem__, reverse=True)[:_MOST_NAMED])
    counts = [(name, count) for name, count in epochs.items() if name in named]
    listed = ", ".join(f"{name} {count:,.0f}" if count >= 100 else f"{name} {count:.3g}" for name, count in counts)
    return listed + (f" and {len(epochs) - len(named):,} more" if len(epochs) > len(named) else "")
