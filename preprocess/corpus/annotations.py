"""Reading a record's annotations of its text: words, entities, phrases and the turns of a dialogue."""

from dataclasses import dataclass, fields
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from pipeline.ragged import offsets_of
from pipeline.shards.entity_table import entity_key
from preprocess.readers.records import MalformedRecord, show

_SPACES = dict.fromkeys(code for code in range(0x3001) if chr(code).isspace())
# The last of each is ShareGPT's.
_SAID, _SPEAKER = ("text", "content", "value"), ("speaker", "role", "from")


@dataclass(frozen=True)
class Annotations:
    """The word boundaries, spans, turns and entity links that a record gives for its text.

    Places count the characters that are not whitespace, so no change of spacing moves them.
    """

    words: np.ndarray | None = None  # [words]: starts
    entities: np.ndarray | None = None  # [spans, 2]: start and end, in order and apart
    phrases: np.ndarray | None = None
    turns: np.ndarray | None = None  # [turns, 2]: start, and 1 for a response
    links: np.ndarray | None = None  # [mentions, 2]: start, in order, and the key of the entity's id
    tokens: np.ndarray | None = None  # [tokens, 2]: id and first byte, if the record was already tokenised
    texts: np.ndarray | None = None  # [texts, 2]: start and end in bytes, if it has several that are tokenised apart


# Those that a source's `KIND_field` names.
KINDS = tuple(kind.name for kind in fields(Annotations) if kind.name not in ("tokens", "texts"))


def annotate(record: dict[str, Any], text: Any, names: dict[str, str]) -> tuple[str, Annotations | None]:
    """Reads a record's annotations from the fields in `names`, and returns the document's text with them.

    `text` is the record's own, which only a dialogue may lack.
    """
    given = {kind: record[name] for kind, name in names.items() if record.get(name) is not None}
    for kind, value in given.items():
        if not isinstance(value, list):
            raise MalformedRecord(f"`{names[kind]}` is {show(value)}, not a list. Fix or remove it.")
    found: dict[str, np.ndarray] = {}
    counted_in = text
    if "turns" in given and (given["turns"] or not isinstance(text, str)):
        turns = read_turns(given["turns"], names["turns"])
        counted_in = "\n".join(said for said, _ in turns)
        if text and text != counted_in and any(map(given.get, ("entities", "phrases", "links"))):
            raise MalformedRecord(
                f"its spans could count in its text or in `{names['turns']}`, which differ. Remove one of the two."
            )
        text, found["turns"] = _join_turns(turns)
    if "words" in given:
        found["words"] = _read_words(given["words"], names["words"], text)
    for kind in ("entities", "phrases"):
        if kind in given:
            found[kind] = _longest_first(_read_spans(given[kind], names[kind], counted_in))
    if "links" in given:
        found["links"] = _read_links(given["links"], names["links"], counted_in)
    return text, Annotations(**found) if found else None


def _without_spaces(text: str) -> str:
    return text.translate(_SPACES)


def read_turns(items: list[Any], name: str) -> list[tuple[str, Any]]:
    """Reads the text and speaker of each turn of a dialogue. Where none is named, two take turns."""
    turns = []
    for number, item in enumerate(items, 1):
        said, speaker = item, None
        if isinstance(item, dict):
            said, speaker = _first_of(item, _SAID, item), _first_of(item, _SPEAKER, None)
        if not isinstance(said, str | None):
            raise MalformedRecord(
                f"turn {number} of `{name}` is {show(item)}. "
                'Write a turn as a string, or like {"speaker": "A", "text": "…"} or {"role": "user", "content": "…"}.'
            )
        turns.append((said or "", speaker))
    if all(speaker is None for _, speaker in turns):
        return [(said, index % 2) for index, (said, _) in enumerate(turns)]
    for number, (said, speaker) in enumerate(turns, 1):
        if speaker is None and said.strip():
            raise MalformedRecord(f"turn {number} of `{name}` has no `speaker` or `role`, as others do. Add one.")
    return turns


def _first_of(item: dict[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((item[key] for key in keys if key in item), default)


def _join_turns(turns: list[tuple[str, Any]]) -> tuple[str, np.ndarray]:
    spoken = [(said, speaker) for said, speaker in turns if said.strip()]
    # A system prompt comes before the dialogue: were it the opening, every other turn would be a response.
    opening = next((speaker for _, speaker in spoken if speaker != "system"), None)
    starts = offsets_of([len(_without_spaces(said)) for said, _ in spoken])[:-1]
    responses = np.array([speaker not in (opening, "system") for _, speaker in spoken], np.int64)
    return "\n".join(said for said, _ in spoken), np.column_stack([starts, responses])


def _read_words(items: list[Any], name: str, text: str) -> np.ndarray:
    for item in items:
        if not isinstance(item, str):
            raise MalformedRecord(f"`{name}` holds {show(item)}. Write each word as a string.")
    words = list(filter(None, map(_without_spaces, items)))
    spelled, expected = "".join(words), _without_spaces(text)
    if spelled != expected:
        same = next(index for index, pair in enumerate(zip_longest(spelled, expected)) if pair[0] != pair[1])
        ours, theirs = (show(rest[same : same + 15]) if rest[same:] else "nothing more" for rest in (expected, spelled))
        raise MalformedRecord(
            f"`{name}` has {theirs} where the text has {ours}. "
            "List all of the text in order and as it is written, punctuation included."
        )
    return offsets_of(list(map(len, words)))[:-1]


def _read_spans(items: list[Any], name: str, text: str) -> np.ndarray:
    spans = []
    for item in items:
        span = [item.get("start"), item.get("end")] if isinstance(item, dict) else item
        # A label may follow, as in spaCy's training data.
        if isinstance(span, list) and len(span) == 3 and isinstance(span[2], str):
            span = span[:2]
        if not (isinstance(span, list) and len(span) == 2 and all(map(_is_whole_number, span))):
            raise MalformedRecord(
                f'`{name}` holds {show(item)}. Write a span as [start, end] or {{"start": …, "end": …}}, '
                "in whole numbers."
            )
        if not 0 <= span[0] < span[1] <= len(text):
            raise MalformedRecord(
                f"`{name}` holds {show(span)}, which is no span of a text of {len(text)} characters. "
                "Count characters from 0, not bytes or words, and end after the last one."
            )
        spans.append(span)
    places, order = np.unique(np.array(spans, np.int64), return_inverse=True)
    visible = [len(_without_spaces(text[start:end])) for start, end in pairwise([0, *places.tolist()])]
    return np.cumsum(visible, dtype=np.int64)[order].reshape(-1, 2)


def _read_links(items: list[Any], name: str, text: str) -> np.ndarray:
    spans, keys = [], []
    for item in items:
        link = [item.get("start"), item.get("end"), item.get("id")] if isinstance(item, dict) else item
        entity: Any = link[2] if isinstance(link, list) and len(link) == 3 else None
        if not (_is_whole_number(entity) or (isinstance(entity, str) and entity.strip())):
            raise MalformedRecord(
                f'`{name}` holds {show(item)}. Write a link as [start, end, id] or {{"start": …, "end": …, "id": …}}.'
            )
        spans.append(link[:2])
        keys.append(entity_key(entity.strip() if isinstance(entity, str) else f"{int(entity)}"))
    places = _read_spans(spans, name, text)
    key_at = dict(zip(map(tuple, places[::-1].tolist()), keys[::-1], strict=True))  # Of two on one span, the first.
    kept = [(start, key_at[start, end]) for start, end in _longest_first(places).tolist()]
    return np.array(kept, np.int64).reshape(-1, 2)


def _is_whole_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _longest_first(spans: np.ndarray) -> np.ndarray:
    """Of spans that overlap, the longest stays, and of equal ones the earliest."""
    taken = bytearray(int(spans.max(initial=0)))
    kept = []
    for start, end in sorted(spans.tolist(), key=lambda span: (span[0] - span[1], span[0])):
        if start < end and 1 not in taken[start:end]:
            taken[start:end] = b"\1" * (end - start)
            kept.append((start, end))
    return np.array(sorted(kept), np.int64).reshape(-1, 2)
