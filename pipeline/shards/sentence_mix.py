"""Which share of the steps each of a sentence encoder's tasks takes."""

from fractions import Fraction
from typing import NamedTuple

from pipeline.config.sentences import INFERENCE, SentenceTasksObjective
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest


class Part(NamedTuple):
    task: int
    sources: list[int]
    share: Fraction


def parts_of(manifest: Manifest, dataset: Dataset) -> list[Part]:
    """Each task that has examples, or each source if they have weights. Inference comes first."""
    config = manifest.config
    objective = config.in_phases[dataset.phase].objective
    assert isinstance(objective, SentenceTasksObjective)
    tasks, weights = objective.source_tasks(config), config.source_weights if dataset.split == "train" else []
    found = sorted({shard.source for shard, part in manifest.dataset(dataset) if part.file.rows[0]})
    if weights:
        parts = [Part(tasks[source], [source], Fraction(str(weights[source]))) for source in found if weights[source]]
    else:
        present = sorted({tasks[source] for source in found})
        parts = [Part(task, [one for one in found if tasks[one] == task], Fraction(1)) for task in present]
    parts.sort(key=lambda part: part.task != INFERENCE)
    if objective.inference_share and not weights and parts[1:] and parts[0].task == INFERENCE:
        share = Fraction(str(objective.inference_share))
        parts[0] = parts[0]._replace(share=share / (1 - share) * (len(parts) - 1))
    return [part._replace(share=part.share / sum(one.share for one in parts)) for part in parts]
