"""`evaluate` on frozen vectors: finding the protocol and reading its files."""

import os
from collections.abc import Sequence
from typing import Any

from launch.answering import READING, task_from
from launch.arguments import layer_numbers, split_settings
from launch.display import say
from pipeline.config.load import check_keys, parse_overrides
from pipeline.config.tasks import Task
from pipeline.errors import InputError
from pipeline.tasks.records import Record
from preprocess.task_files import read_task
from training import transfer
from training.embedding import Embedder
from training.trained import Trained

# For each `task`, how its files are read unless the user says otherwise.
_PROTOCOLS: dict[str, dict[str, Any]] = {
    "classify": {"task": "classify"},
    "similarity": {"task": "regress", "pairs": True},
    "word_similarity": {"task": "regress", "pairs": True, "columns.text": "1", "columns.text_pair": "2"},
}


def asks_for_transfer(arguments: Sequence[str]) -> bool:
    return any(one.startswith("train_file=") or one in ("task=similarity", "task=word_similarity") for one in arguments)


def score_transfer(trained: Trained, arguments: Sequence[str]) -> dict[str, float]:
    """`arguments` are as typed: ["task=classify", "train_file=train.tsv", "valid_file=dev.tsv"]."""
    keys = ("train_file", "valid_file", "labels", *READING)
    options, settings = split_settings(arguments, "evaluate", "valid_file", ("task", "layers", "pool"), keys)
    if (protocol := options.get("task")) not in _PROTOCOLS:
        raise InputError("train_file fits a classifier to frozen vectors. Set task=classify, or remove it.")
    check_keys(given := parse_overrides(settings), "")
    given = {key.removeprefix("tasks."): value for key, value in given.items()}
    if protocol != "classify" and (idle := given.keys() & {"train_file", "labels"}):
        raise InputError(f"`{min(idle)}` has no effect with task={protocol}, which fits nothing. Remove it.")
    task = task_from(_PROTOCOLS[protocol] | given)
    for key in ("train_file", "valid_file")[protocol != "classify" :]:
        if not getattr(task, key):
            raise InputError(f"task={protocol} needs {key}=PATH. Add it.")
    if options.get("pool") == "none":
        raise InputError("pool=none gives a text no one vector. Choose mean, max or cls.")
    embedder = Embedder(trained, layer_numbers(options.get("layers")), options.get("pool"))
    if protocol == "classify":
        train = _read(task.train_file, task)
        labels = task.labels or sorted({record.label for record in train})
        task = task.model_copy(update={"labels": labels, "pairs": len(train[0].texts) == 2})
        valid = _read(task.valid_file, task)
        say(f"Fitting a linear classifier to frozen vectors of {embedder.width:,} dimensions.")
        return transfer.classify(embedder, task, train, valid)
    records = _read(task.valid_file, task)
    if protocol == "similarity":
        return transfer.similarity(embedder, records)
    scores = transfer.word_similarity(embedder, records)
    if scores["unknown_pairs"]:
        say(f"{scores['unknown_pairs']:,} of {len(records):,} pairs have an unknown word, and are left out.")
    return scores


def _read(files: list[str], task: Task) -> list[Record]:
    say((read := read_task([os.path.expanduser(file) for file in files], task)).description)
    return read.records
