"""Whether the labels that a method makes up are mixed enough to learn from, by a fixed bound.

A sampler can only do what the text allows: a lone sentence has no true partner. So the bound owes nothing to either.
"""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.audit.figures import Figure
from pipeline.config.continual import CLASSES, ContinualObjective
from pipeline.config.objectives import KnowledgeObjective, PairedObjective
from pipeline.config.sentences import NEIGHBOURS, SentenceTasksObjective
from pipeline.errors import InputError
from pipeline.ragged import Columns
from pipeline.samplers.example import NO_LABEL
from pipeline.shards.dataset import Dataset
from pipeline.shards.manifest import Manifest
from pipeline.strided_sample import spread_over

# Of one answer. BERT's pairs are two thirds random if every document has two sentences, and less with more.
MOST_OF_AN_ANSWER = 0.8
_SHARDS_TO_LOOK_AT = 16
_NEGLIGIBLE = 0.05  # A label that fewer of the examples have does not decide what a run learns.

_LONE_SENTENCES = (
    "Most documents have one sentence, or sentences too long for data.seq_len. Check corpus.layout, which says where "
    "plain-text documents end, raise data.seq_len, or use a recipe with no pairs, such as `modernbert`."
)
_LONE_DIALOGUES = (
    "A false turn needs a second dialogue in its shard. Add dialogues, or use a recipe without them, such as `bert`."
)


class _Question(NamedTuple):
    figure: str
    column: str
    answers: int
    expected: float
    fault: str  # follows the share of the commonest answer
    only: int | None = None  # the one answer that may not prevail, if any other may


def _questions(objective: object) -> Iterator[_Question]:
    if isinstance(objective, PairedObjective):
        fault = f"of the sentence pairs are random, where half should be. {_LONE_SENTENCES}"
        yield _Question("commonest_pair_label", "pair_label", 2, 1 / 2, fault)
    if isinstance(objective, KnowledgeObjective):
        fault = f"of the dialogues are real, where half should be. {_LONE_DIALOGUES}"
        yield _Question("commonest_dialogue", "dialogue_label", 2, 1 / 2, fault)
    if isinstance(objective, ContinualObjective):
        for task, count in CLASSES.items():
            fault = f"of the {task} task's examples have one label. Vary its text, or set objective.tasks.{task}=0."
            yield _Question(f"commonest_{task}", f"{task}_label", count, 1 / count, fault)
    if isinstance(objective, SentenceTasksObjective) and objective.neighbours == "pick_both":
        fault = f"of the sentences follow no other, so few have a neighbour to pick. {_LONE_SENTENCES}"
        yield _Question("opening_sentences", "answer_label", 2, 0, fault, only=0)


def balance_figures(manifest: Manifest, root: Path, dataset: Dataset) -> Iterator[tuple[Figure, str]]:
    """A figure for each kind of label, with what it means if it is out of bounds."""
    if isinstance(objective := manifest.config.objective, SentenceTasksObjective) and dataset.split == "train":
        yield from _text_without_neighbours(manifest, objective, dataset)
    if not (questions := list(_questions(objective))):
        return
    passes = list(_weighted_passes(manifest, root, dataset))
    for question in questions:
        drawn, count = np.zeros(question.answers), 0
        for columns, weight in passes:
            labels = _labels(columns, question.column)
            drawn += weight * np.bincount(labels, minlength=question.answers)[: question.answers]
            count += len(labels)
        if drawn.sum() >= _NEGLIGIBLE:
            share = float((drawn.max() if question.only is None else drawn[question.only]) / drawn.sum())
            yield _bounded(question.figure, share, question.expected, count, question.fault)


def _text_without_neighbours(
    manifest: Manifest, objective: SentenceTasksObjective, dataset: Dataset
) -> Iterator[tuple[Figure, str]]:
    """Where a row needs a neighbour, a lone sentence is cut off. With no row at all, the task is left out."""
    tasks = objective.source_tasks(manifest.config)
    own = sum((manifest.totals(dataset, index) for index, task in enumerate(tasks) if task == NEIGHBOURS), Counter())
    if own["examples"]:
        fault = f"of the text is cut off from the neighbours task. {_LONE_SENTENCES}"
        yield _bounded("neighbours_cut_off", own["cut_off"] / own["tokens"], 0, own["documents"], fault)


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


def _labels(columns: Columns, name: str) -> np.ndarray:
    labels = np.asarray(columns[name])
    if name == "answer_label":  # Its meaning differs from task to task.
        return labels[np.asarray(columns["task_label"]) == NEIGHBOURS]
    return labels[labels != NO_LABEL]


def _weighted_passes(manifest: Manifest, root: Path, dataset: Dataset) -> Iterator[tuple[Columns, float]]:
    """The first pass over a few shards, each with the share of all drawn examples that one of its rows stands for."""
    parts = [(shard.source, part.file) for shard, part in manifest.dataset(dataset) if part.file.rows[0]]
    weights = manifest.config.source_weights if dataset.split == "train" else []
    mix = [([file for source, file in parts if source == index], weight) for index, weight in enumerate(weights)]
    for files, weight in mix or [([file for _, file in parts], 1)]:
        chosen = spread_over(files, _SHARDS_TO_LOOK_AT) if weight else []
        rows = sum(file.rows[0] for file in chosen)
        yield from ((file.read(root)[0], weight / (sum(weights) or 1) / rows) for file in chosen)
