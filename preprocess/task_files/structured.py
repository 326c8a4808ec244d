"""JSONL, JSON, SQuAD's nesting of it, and Parquet."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import InputError
from preprocess.readers.annotations import show
from preprocess.task_files.sheet import Sheet, numbered

_SPACE = re.compile(r"\s*")
_KEPT_WHOLE = ("answers", "answer", "choices")  # Their parts mean something only together.


def read_json(file: str, text: str) -> Sheet:
    found = list(_values(file, text))
    lines, values = [line for line, _ in found], [value for _, value in found]
    if len(values) == 1 and isinstance(values[0], dict):
        inner = next((values[0][key] for key in ("data", "rows", "records", "examples") if key in values[0]), None)
        if isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
            if inner and "paragraphs" in inner[0]:
                return _squad(file, inner)
            return _sheet(file, "JSON", inner, range(1, len(inner) + 1), "record")
    if values and isinstance(values[0], dict) and "paragraphs" in values[0]:
        return _squad(file, values)
    form = "a JSON array" if _is_array(text) else "JSONL"
    if len(set(lines)) < len(lines):
        return _sheet(file, form, values, range(1, len(values) + 1), "record")
    return _sheet(file, form, values, lines, "line")


def _is_array(text: str) -> bool:
    """And not JSONL whose rows are arrays."""
    return bool(re.match(r"\s*\[", text)) and not re.match(r"\s*\[[^\n]*\][ \t]*\n\s*\[", text)


def _values(file: str, text: str) -> Iterator[tuple[int, Any]]:
    """The items of the array, or else the values that follow one another, each with its line."""
    decode, is_array = json.JSONDecoder().raw_decode, _is_array(text)

    def skip(position: int) -> int:
        space = _SPACE.match(text, position)
        assert space
        return space.end()

    line, counted, position = 1, 0, skip(skip(0) + is_array)
    try:
        while not (text.startswith("]", position) if is_array else position == len(text)):
            line, counted = line + text.count("\n", counted, position), position
            value, end = decode(text, position)
            yield line, value
            position = skip(end)
            if is_array and text.startswith(",", position):
                position = skip(position + 1)
            elif is_array and not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting `,` or `]`", text, position)
        if is_array and skip(position + 1) < len(text):
            raise json.JSONDecodeError("Extra data", text, skip(position + 1))
    except json.JSONDecodeError as error:
        begun = f" in the record that begins on line {line}" * (error.lineno != line)
        raise InputError(f"{file}, line {error.lineno}: not valid JSON{begun} ({error.msg}). Mend it.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{file}, line {line}: it is nested too deeply, or has a huge number. Mend it.") from None


def _sheet(file: str, form: str, values: list[Any], places: Sequence[int | str], unit: str) -> Sheet:
    if values and all(isinstance(value, str) for value in values):
        values = [{"text": value} for value in values]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return Sheet(file, form, numbered(len(values[0])), values, places, unit, is_named=False)
    for value, place in zip(values, places, strict=True):
        if not isinstance(value, dict):
            raise InputError(f'{file}, {unit} {place}: {show(value)} is no object. Write it like {{"text": ...}}.')
    flat = list(map(_flattened, values))
    names = list(dict.fromkeys(name for value in flat for name in value))
    return Sheet(file, form, names, [list(map(value.get, names)) for value in flat], places, unit)


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """As in `translation.en`."""
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict) and name.lower() not in _KEPT_WHOLE:
            flat |= {f"{name}.{key}": part for key, part in value.items()}
        else:
            flat[name] = value
    return flat


def _squad(file: str, articles: list[Any]) -> Sheet:
    rows: list[list[Any]] = []
    for number, article in enumerate(articles, 1):
        try:
            for paragraph in article["paragraphs"]:
                for item in paragraph["qas"]:
                    answers = [] if item.get("is_impossible") is True else item.get("answers")
                    rows.append([item.get("id"), item["question"], paragraph["context"], answers])
        except (KeyError, TypeError, AttributeError) as error:
            problem = f"it lacks `{error.args[0]}`" if isinstance(error, KeyError) else "it is not in SQuAD's form"
            raise InputError(
                f"{file}, article {number}: {problem}. Each of its `paragraphs` needs a `context` and a list of `qas`."
            ) from None
    places = [number if row[0] is None else str(row[0]) for number, row in enumerate(rows, 1)]
    return Sheet(file, "SQuAD JSON", ["id", "question", "context", "answers"], rows, places, "question")


def read_parquet(file: str, content: bytes) -> Sheet:
    try:
        table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
        values = table.to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{file} is a truncated or damaged Parquet file ({str(error).strip()}). Copy it again."
        ) from None
    sheet = _sheet(file, "Parquet", values, range(1, len(values) + 1), "row")
    # Hugging Face stores classes as numbers, and their names here.
    with suppress(KeyError, TypeError, AttributeError, ValueError):
        for name, feature in orjson.loads(table.schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and isinstance(inner.get("names"), list):
                sheet.classes[name] = inner["names"]
    return sheet
