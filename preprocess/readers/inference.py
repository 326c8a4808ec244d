"""Inference pairs, read as a task's file is. A pair is a document of two turns, whose marks hold its label."""

from collections.abc import Iterator

import numpy as np

from pipeline.config.sentences import RELATIONS
from pipeline.config.tasks import Columns, Task
from pipeline.errors import InputError
from preprocess.readers.annotations import Annotations
from preprocess.readers.files import CorpusFile
from preprocess.readers.pieces import Cursor
from preprocess.readers.records import Document, Record
from preprocess.task_files import TaskFile, read_task

# By name, and by Hugging Face's numbers. SNLI has `-` where its annotators did not agree; such a pair is cut off.
_LABELS = {label: number for number, name in enumerate(RELATIONS) for label in (name, str(number))}
_LABELS |= dict.fromkeys(("-", "-1"), len(RELATIONS))
_LABELS |= {name.upper(): number for number, name in enumerate(RELATIONS)}  # as in SICK
_OUR_KEYS = {"columns.text_pair": "hypothesis_field", "columns.text": "field", "columns.label": "label_field"}


def read_pairs(file: CorpusFile) -> TaskFile:
    source = file.source
    columns = Columns(text=source.field, text_pair=source.hypothesis_field, label=source.label_field)
    task = Task(task="classify", pairs=True, columns=columns, labels=list(_LABELS))
    task = task.model_copy(update={"encoding": source.encoding, "header": source.header})
    try:
        return read_task([file.location], task)
    except InputError as error:
        message = str(error).replace(", or list them all in `labels` when you train", "")
        for theirs, ours in _OUR_KEYS.items():
            message = message.replace(theirs, f"{file.key}.{ours}")
        raise InputError(message) from None


def read_inference(cursor: Cursor) -> Iterator[Record]:
    for record in read_pairs(cursor.file).records:
        cursor.count += 1
        premise, hypothesis = (text.split() for text in record.texts)
        turns = np.column_stack([[0, sum(map(len, premise))], divmod(_LABELS[record.label], 2)])
        text = f"{' '.join(premise)}\n{' '.join(hypothesis)}".encode(errors="replace")
        yield Document(f"{cursor.label}:{record.id}", text, Annotations(turns=turns))
