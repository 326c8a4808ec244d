"""One labelled item, whatever file it came from."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Answer(NamedTuple):
    start: int  # in characters of the passage
    text: str


@dataclass(frozen=True, slots=True)
class Record:
    """
    task      texts                     options         label, which is None where the file has none
    classify  one text, or two                          the class, as a string
    regress   one text, or two                          a float
    choice    the prompt                the endings     the index of the right one
    rank      the query                 the candidates  a tuple of floats: each one's relevance
    tag       the words                                 a tuple of strings: each word's tag
    span      the question and passage                  a tuple of Answers; empty if there is no answer
    seq2seq   the source                                a tuple of strings: the references. The first is trained on.
    """

    place: str  # such as "train.tsv, line 7"
    id: str  # the file's own, or else the record's number, from 1
    texts: tuple[str, ...]
    options: tuple[str, ...] = ()
    label: Any = None
