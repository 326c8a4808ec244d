"""A record that is a search pair: a query, a result that was shown for it, and whether that was clicked."""

from typing import Any

import numpy as np

from preprocess.readers.annotations import Annotations, MalformedRecord, show

_ANSWERS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)


def search_pair(query: Any, result: str, clicked: Any, names: tuple[str, str]) -> tuple[str, Annotations]:
    """Two turns, as `marks.QUERY` describes them. `names` are the fields of `query` and `clicked`."""
    if type(query) is int:  # People search for years.
        query = str(query)
    if not isinstance(query, str) or not query.strip():
        raise MalformedRecord(f"`{names[0]}` is {show(query)}, which is no query. Mend or remove the pair.")
    if not result.strip():
        raise MalformedRecord("its result has no text. Mend or remove the pair.")
    answer = _ANSWERS.get(str(clicked).strip().lower())
    if answer is None:
        raise MalformedRecord(
            f"`{names[1]}` is {show(clicked)}. Write true or false, 1 or 0, or yes or no for whether it was clicked."
        )
    words = query.split()
    turns = np.array([[0, 1], [sum(map(len, words)), answer]], np.int64)
    return f"{' '.join(words)}\n{' '.join(result.split())}", Annotations(turns=turns)
