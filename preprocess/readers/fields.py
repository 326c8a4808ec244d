"""Which field of a record holds its text, whether it came from JSON, a table or Parquet."""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from xml.sax.saxutils import unescape

from pipeline.config.source import Source
from preprocess.readers.annotations import MalformedRecord, annotate, show
from preprocess.readers.pieces import Cursor
from preprocess.readers.records import Document
from preprocess.readers.search_pairs import search_pair

USUAL_NAMES = ("text", "content", "contents", "raw_content", "body", "document", "article", "sentence")


def plain_name(name: str) -> str:
    return name.strip().lower()


def match_name(wanted: str, names: Iterable[str]) -> str | None:
    """The same name, or else the only one that differs in case or spacing alone."""
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


def choose_field(source: Source, sample: list[dict[str, Any]]) -> str:
    """Where nothing is plainly the text this says `text`, and the first record's fault lists the choices."""
    if taken := [plain_name(name) for name in search_fields(source) or ()]:
        sample = [{name: one for name, one in record.items() if plain_name(name) not in taken} for record in sample]
    names = Counter(name for record in sample for name in record)
    wanted = source.field or "text"
    if (found := match_name(wanted, names)) or source.field or source.turns_field:
        return found or wanted
    sizes: Counter[str] = Counter()
    prose: Counter[str] = Counter()
    for record in sample:
        for name, value in record.items():
            sizes[name] += len(str(value))
            prose[name] += isinstance(value, str) and _is_prose(value)
    wordy = [name for name in names if prose[name] > len(sample) / 2]
    strings = [name for name in names if any(isinstance(record.get(name), str) for record in sample)]
    usual = [name for name in strings if plain_name(name) in USUAL_NAMES]
    if len(usual) == 1 and all(sizes[name] <= sizes[usual[0]] for name in wordy):
        return usual[0]
    if any(all(record.get(name) in (None, "") for record in sample) for name in names):
        return wanted  # The text may be in the field that is empty so far.
    if len(wordy) == 1 and sizes[wordy[0]] > sizes.total() / 3 and sizes[wordy[0]] == max(sizes.values()):
        return wordy[0]
    return strings[0] if len(strings) == len(names) == 1 and prose.total() else wanted


def search_fields(source: Source) -> tuple[str, str] | None:
    return (source.query_field, source.clicked_field) if source.query_field and source.clicked_field else None


def _is_prose(value: str) -> bool:
    """Three words, or as much in a script without spaces."""
    start = value[:200]
    return len(start.split()) >= 3 or len(start.encode(errors="replace")) - len(start) >= 12


def look_up(record: dict[str, Any], field: str) -> Any:
    """`meta.body` reaches into an object. Raises KeyError."""
    if name := match_name(field, record):
        return record[name]
    outer, dot, inner = field.partition(".")
    if dot and isinstance(record.get(outer), dict):
        return look_up(record[outer], inner)
    raise KeyError(field)


def document_of(record: Any, cursor: Cursor, position: int | str) -> Document:
    """Raises MalformedRecord."""
    form = cursor.form
    field = form.field or "text"
    if not isinstance(record, dict):
        raise MalformedRecord(f'not a JSON object. Each record must be like {{"{field}": "…"}}.')
    text: Any = record.get(field)
    annotations = None
    if not isinstance(text, str):
        text = _find_text(record, field, cursor)
    try:
        if form.annotations:
            text, annotations = annotate(record, text, dict(form.annotations))
        elif form.search:
            query, clicked = _search_values(record, form.search)
            text, annotations = search_pair(query, text, clicked, form.search)
        elif form.escaped:
            text = unescaped(text)
        given = record.get("id")
        name = str(given) if isinstance(given, (str, int)) and given != "" else f"{cursor.label}@{position}"
        name.encode()
        return Document(name, text.encode(), annotations)
    except UnicodeEncodeError:
        raise MalformedRecord("it holds half a surrogate pair, which is no character. Mend or remove it.") from None


def _search_values(record: dict[str, Any], names: tuple[str, str]) -> list[Any]:
    values = []
    for key, name in zip(("query_field", "clicked_field"), names, strict=True):
        try:
            values.append(look_up(record, name))
        except KeyError:
            raise MalformedRecord(
                f"no field `{name}`, only {', '.join(list(record)[:20])}. Mend it, or check `{key}`."
            ) from None
    return values


def unescaped(text: str) -> str:
    return unescape(text, {"&quot;": '"'})


def _find_text(record: dict[str, Any], field: str, cursor: Cursor) -> Any:
    names, key = dict(cursor.form.annotations), cursor.file.key
    try:
        text = look_up(record, field)
        if isinstance(text, str):
            return text
        problem = f"`{field}` is {show(text)}, not a string. Mend or remove the {cursor.form.unit}."
    except KeyError:
        problem = f"no field `{field}`, only {', '.join(list(record)[:20]) or 'an empty object'}."
        problem += f" Set {key}.field to the one with the text."
    if record.get(names.get("turns")) is not None:  # type: ignore[arg-type]
        return None
    lists = [name for name, value in record.items() if isinstance(value, list) and name not in names.values()]
    if lists:
        problem += f" If `{lists[0]}` is a dialogue, set {key}.turns_field={lists[0]}."
        if cursor.form.format in ("json", "jsonl"):
            problem += f" If it holds the records, take them out: jq -c '.{lists[0]}[]'."
    raise MalformedRecord(problem)
