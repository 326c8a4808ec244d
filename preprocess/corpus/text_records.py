"""Records of several texts, such as a question with its answers. Each text is tokenised as if it stood alone."""

from typing import Any

import numpy as np

from pipeline.ragged import offsets_of
from preprocess.corpus.annotations import Annotations
from preprocess.readers.records import MalformedRecord, show

_NEEDED = 2  # The first fields, which may not be empty.


def join_texts(values: dict[str, Any]) -> tuple[str, Annotations]:
    """Makes a document of the texts in a record's fields, which are given by name, with a turn for each text.

    The response marks are set in the first field's turns, and then change with each field that has a text.
    """
    fields = [_texts_in(name, value) for name, value in values.items()]
    for name, own in zip(values, fields[:_NEEDED], strict=False):
        if not own:
            raise MalformedRecord(f"`{name}` has no text. Fix or remove the record.")
    texts = [text for own in fields for text in own]
    flags = [number % 2 for number, own in enumerate(filter(None, fields), 1) for _ in own]
    places = offsets_of([sum(map(len, text.split())) for text in texts])[:-1]
    bounds = offsets_of([len(text.encode()) + 1 for text in texts])
    turns, spans = np.column_stack([places, flags]), np.column_stack([bounds[:-1], bounds[1:] - 1])
    return "\n".join(texts), Annotations(turns=turns, texts=spans)


def _texts_in(name: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(item is None or type(item) in (str, int) for item in items):  # People search for years.
        raise MalformedRecord(f"`{name}` is {show(value)}. Write a string, or a list of strings.")
    return [text for item in items if item is not None and (text := str(item).strip())]
