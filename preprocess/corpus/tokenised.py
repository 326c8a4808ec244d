"""Making documents of text that is already tokenised. Each keeps its ids, and has the text that they decode to."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.errors import InputError
from pipeline.tokenizer.decoding import Decoder, decoder_of
from preprocess.corpus.annotations import Annotations
from preprocess.corpus.document import PACKING_FIELDS, CorpusForm, Document, Record
from preprocess.corpus.fields import needed_field, selected_rows
from preprocess.corpus.frames import decode_documents
from preprocess.readers.columnar import schema_of
from preprocess.readers.cursor import Cursor
from preprocess.readers.files import InputFile
from preprocess.readers.megatron import read_indexed
from preprocess.readers.names import count_words, plain
from preprocess.readers.records import MalformedRecord, Skipped, Unreadable, check_size, show

_USUAL_FIELD = "input_ids"
_MOST_SPECIAL_IDS, _MOST_IDS_OF_A_WORD = 4, 12
_LONGEST_LABEL = 400  # characters


def field_of_ids(file: InputFile, form: CorpusForm, chosen: str, sample: list[dict[str, Any]]) -> str | None:
    """The field that is read as token ids: the one that the source names, or `input_ids` where there is no text."""
    source = file.source
    if form.table or (not source.field and (source.turns_field or _has_text(chosen, sample))):
        return None
    name = chosen if source.field else _USUAL_FIELD
    if form.is_columnar:
        kind = next((field.type for field in schema_of(file, form) if field.name == name), pa.null())
        item = getattr(kind, "value_type", pa.null())
        item = getattr(item, "value_type", item)
        return (
            name
            if not pa.types.is_dictionary(kind) and (pa.types.is_integer(item) or pa.types.is_floating(item))
            else None
        )
    firsts = [value[0] for record in sample if isinstance(value := record.get(name), list) and value]
    return name if any(name == _USUAL_FIELD or isinstance(first, int | float | list) for first in firsts) else None


def _has_text(field: str, sample: list[dict[str, Any]]) -> bool:
    """A field such as `document` may only name what the ids beside it were made from."""
    records = [record for record in sample if field in record]
    labels = sum(_is_label(record[field], record.get(_USUAL_FIELD)) for record in records)
    return bool(records) and (plain(field) == "text" or 2 * labels <= len(records))


def _is_label(text: Any, ids: Any) -> bool:
    """Whether a string is too short to have given the ids. Only distinct ones count, as a row may be padded."""
    if not (isinstance(text, str) and len(text) <= _LONGEST_LABEL and isinstance(ids, list)):
        return False
    most = min(len(text.encode(errors="replace")), _MOST_IDS_OF_A_WORD * count_words(text))
    return len(set(map(str, ids[0] if ids and isinstance(ids[0], list) else ids))) > most + _MOST_SPECIAL_IDS


def decoder_for(file: InputFile) -> Decoder:
    """The decoder for a file of token ids. Refuses one that comes without a pretrained tokenizer."""
    if file.context.tokenizer is None:
        raise InputError(
            f"{file.location} holds token ids, which only `corpus` and `data.valid` of a pretraining run can take, "
            "with the tokenizer that made them. Set tokenizer.pretrained or model.init_from, or give the text."
        )
    return decoder_of(file.context.tokenizer.tokenizer)


def read_id_fields(cursor: Cursor[CorpusForm]) -> Iterator[Record]:
    """Reads the documents in each record of a JSON, Parquet or Arrow piece that has a field of token ids."""
    decoder, field = decoder_for(cursor.file), cursor.form.field or _USUAL_FIELD
    for row in selected_rows(cursor, cursor.form.fields):
        if isinstance(row, Skipped):
            yield row
            continue
        try:
            if not isinstance(record := row.value, dict):
                raise MalformedRecord(f'not a JSON object. Each record must be like {{"{field}": [1, 2]}}.')
            ids = _numbers(needed_field(record, field, f"{cursor.file.key}.field"), field)
            given = record.get("id")
            name = str(given) if isinstance(given, (str, int)) and given != "" else f"{cursor.label}@{row.position}"
            name = name.encode(errors="backslashreplace").decode()
            yield from _documents(name, _sequences(ids, record), decoder, row.line)
        except MalformedRecord as error:
            yield Skipped.bad(row.line, error, row.raw or show(row.value, 500).encode())


def read_megatron(cursor: Cursor[CorpusForm]) -> Iterator[Record]:
    """Reads the documents that start in a piece of a Megatron dataset."""
    decoder = decoder_for(cursor.file)
    for number, ids in read_indexed(cursor.piece):
        cursor.count += 1
        try:
            yield from _documents(f"{cursor.label}@{number}", [ids.astype(np.int64)], decoder, number)
        except MalformedRecord as error:
            yield Skipped.bad(cursor.count, error, show(ids[:200].tolist(), 500).encode())
        except Unreadable as error:
            raise InputError(f"{cursor.file.location}, document {number}: {error.problem}") from None


def _numbers(value: Any, field: str) -> np.ndarray:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # A batch of one, as `return_tensors` gives.
    kinds = {int, float, bool} if field == "attention_mask" else {int, float}
    if isinstance(value, list) and set(map(type, value)) <= kinds:
        numbers = np.array(value)
        if numbers.dtype.kind in "ib" or all(abs(number) < 2**63 and number % 1 == 0 for number in value):
            return numbers.astype(np.int64)
    raise MalformedRecord(f"`{field}` is {show(value)}, not a list of whole numbers. Fix or remove the record.")


def _sequences(ids: np.ndarray, record: dict[str, Any]) -> list[np.ndarray]:
    """Divides a row where its other fields say that it was packed, and leaves out what its mask hides."""
    mask, positions, lengths = (
        None if record.get(name) is None else _numbers(record[name], name) for name in PACKING_FIELDS
    )
    for name, values in (("attention_mask", mask), ("position_ids", positions)):
        if values is not None and len(values) != len(ids):
            raise MalformedRecord(f"`{name}` has {len(values):,} values for {len(ids):,} ids. Fix the record.")
    is_start = np.zeros(len(ids) + 1, bool)
    if mask is not None:
        is_start[1:-1] |= np.diff(mask) != 0  # Some packers number the sequences in the mask.
    if positions is not None:
        is_start[1:-1] |= np.diff(positions) <= 0
    if lengths is not None:
        if (lengths < 0).any() or lengths.sum() > len(ids):
            raise MalformedRecord(f"`seq_lengths` does not divide the {len(ids):,} ids. Fix the record.")
        is_start[lengths.cumsum()] = True
    is_start[[0, -1]] = True
    bounds = pairwise(np.flatnonzero(is_start).tolist())
    return [ids[start:end] for start, end in bounds if mask is None or mask[start]]


def _documents(name: str, sequences: list[np.ndarray], decoder: Decoder, line: int) -> list[Document]:
    """A record's documents, of which an empty record has an empty one. The later ones' ids are numbered."""
    tokenizer, parts = decoder.tokenizer, []
    for ids in sequences:
        if (token := decoder.first_outside(ids)) is not None:
            raise Unreadable(
                line,
                f"the tokenizer has no id {token}. Set tokenizer.pretrained or model.init_from to the one that "
                "made the file.",
            )
        parts += decode_documents(ids, decoder)
    documents = []
    for index, (ids, text, starts) in enumerate(parts):
        if (ids == tokenizer.specials.mask).any() and "mask" not in tokenizer.specials.stand_ins:
            raise MalformedRecord(f"it holds {tokenizer.piece(tokenizer.specials.mask)}. Give the ids before masking.")
        check_size(len(text), line)
        tokens = np.column_stack([ids, starts]).astype(np.int32)
        documents.append(Document(f"{name}#{index + 1}" if index else name, text, Annotations(tokens=tokens)))
    return documents or [Document(name, b"")]
