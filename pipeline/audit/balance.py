"""The check that the labels which a method makes up are balanced enough to learn from.

A sampler can only do what the text allows: a lone sentence has no true partner. So the bound is fixed, and owes nothing
to the sampler or the text.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.audit.method import audit_of
from pipeline.errors import InputError
from pipeline.ragged import Columns
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.strided_sample import spread_over

# Of one answer. BERT's pairs are two thirds random if every document has two sentences, and less with more.
MOST_OF_AN_ANSWER = 0.8
_SHARDS_TO_LOOK_AT = 16
_NEGLIGIBLE = 0.05  # A label that fewer of the examples have does not decide what a run learns.


def balance_figures(manifest: Manifest, root: Path, dataset: Dataset) -> Iterator[tuple[Figure, str]]:
    """Yields a figure for each kind of label, with what it means if it is out of bounds."""
    audit = audit_of(manifest, root)
    yield from (_bounded(*share) for share in audit.shares(dataset))
    if not (labels := list(audit.labels())):
        return
    passes = list(_weighted_passes(manifest, root, dataset))
    for label in labels:
        drawn, count = np.zeros(label.classes), 0
        for columns, weight in passes:
            values = audit.label_values(columns, label)
            drawn += weight * np.bincount(values, minlength=label.classes)[: label.classes]
            count += len(values)
        if drawn.sum() >= _NEGLIGIBLE:
            share = float((drawn.max() if label.only is None else drawn[label.only]) / drawn.sum())
            yield _bounded(label.figure, share, label.expected, count, label.fault)


def _bounded(name: str, share: float, expected: float, count: int, fault: str) -> tuple[Figure, str]:
    high = min(1, MOST_OF_AN_ANSWER + 1 / math.sqrt(count))  # The addition is at least two standard errors.
    return Figure(name, share, expected, 0, high, count), f"{share:.1%} {fault}"


def refuse_unbalanced_labels(manifest: Manifest, root: Path) -> None:
    """Raises InputError where `verify` would find one answer prevailing."""
    for split, where in (("train", ""), ("valid", "In validation, ")):
        for phase in range(len(manifest.config.phase_shares)):
            for figure, fault in balance_figures(manifest, root, Dataset(split, phase)):
                if not figure.is_ok:
                    raise InputError(where + fault)


def _weighted_passes(manifest: Manifest, root: Path, dataset: Dataset) -> Iterator[tuple[Columns, float]]:
    """The first pass over a few shards, each with the share of all drawn examples that one of its rows stands for."""
    shards = manifest.dataset(dataset)
    shards = shards[shards.rows[:, 0] > 0]
    weights = manifest.config.in_phases[dataset.phase].source_weights if dataset.split == "train" else []
    mix = [(shards[shards.sources == index], weight) for index, weight in enumerate(weights)]
    for own, weight in mix or [(shards, 1)]:
        if not weight:
            continue
        chosen = [part.file for _, part in spread_over(own, _SHARDS_TO_LOOK_AT)]
        rows = sum(file.rows[0] for file in chosen)
        yield from ((file.read(root)[0], weight / (sum(weights) or 1) / rows) for file in chosen)
