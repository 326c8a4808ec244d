"""Telling how a corpus file holds its documents."""

from dataclasses import replace
from itertools import islice
from typing import Any

from pipeline.errors import InputError
from preprocess.corpus.document import CorpusForm
from preprocess.corpus.fields import choose_field, fields_of, named_fields
from preprocess.corpus.file_names import MARKUP, is_code
from preprocess.corpus.layout import with_layout
from preprocess.corpus.tokenised import field_of_ids
from preprocess.readers.columnar import schema_of
from preprocess.readers.cursor import Cursor, Piece
from preprocess.readers.files import InputFile
from preprocess.readers.form import Form
from preprocess.readers.head import Head, NotText
from preprocess.readers.megatron import index_of
from preprocess.readers.names import plain
from preprocess.readers.raw import BLOCK_SIZE
from preprocess.readers.records import Row
from preprocess.readers.rows import WITH_FIELDS, read_rows

_WIKIEXTRACTOR_KEYS = {"id", "revid", "url", "title", "text"}
_SAMPLE_ROWS = 50


def detect_form(file: InputFile) -> CorpusForm:
    """Detects a corpus file's format, encoding, layout and text field, where its source does not set them."""
    source = file.source
    if source.format == "inference":
        return CorpusForm("inference")
    try:
        is_indexed = source.format == "auto" and index_of(file)
        form = CorpusForm("megatron", is_tokenised=True) if is_indexed else _detect(Head(file))
    except NotText:
        if file.context.folder != "source tree":
            raise
        return CorpusForm("binary")
    if form.format in WITH_FIELDS:
        form = _with_fields(file, form)
    if source.parallel and form.format not in ("parallel", "empty"):
        raise InputError(
            f"{file.location} is {form.name}. Parallel files are plain text, with a sentence on each line."
        )
    if source.where and form.format not in (*WITH_FIELDS, "empty"):
        raise InputError(
            f"{file.location} is {form}, which has no fields for `where` to test. Give it as a source of its own "
            f"without that key, or if it is a table, set {file.key}.format."
        )
    if (source.query_field or source.text_fields) and not form.field and form.format != "empty":
        lack = "`query_field` finds no search pairs" if source.query_field else "`text_fields` finds no fields"
        raise InputError(
            f"{file.location} is {form}, so {lack} in it. Give it as a source of its own "
            f"without that key, or if it is a table, set {file.key}.format."
        )
    return form


def _detect(head: Head) -> CorpusForm:
    file, source = head.file, head.file.source
    may_be_whole = source.format in ("auto", "text") and source.layout in ("auto", "file") and not source.parallel
    if may_be_whole and (file.context.folder == "source tree" or is_code(file) or head.text.startswith("#!/")):
        text = _widened(head.as_text())
        return text if text.format == "empty" else replace(text, format="code", layout="file", lone_returns=False)
    is_markup = source.format == "auto" and file.suffix in MARKUP
    name = head.as_text().format if is_markup else head.format()
    if name == "text" and source.format == "auto" and file.suffix in ("conll", "conllu"):
        raise InputError(
            f"{file.location} is CoNLL, with a token to a line. Convert it to plain text, or leave it out."
        )
    if name == "text" and source.parallel:
        return replace(_widened(head.form), format="parallel")
    named = source.first_field, *named_fields(source).values()
    given = [plain(field) for field in named if field and not field.isdigit()]
    may_hide_table = source.format == source.layout == "auto" and not is_markup
    form = _widened(head.form_as(name, given, may_hide_table))
    return with_layout(form, head) if form.format == "text" else form


def _widened(form: Form) -> CorpusForm:
    return CorpusForm(**vars(form))


def _with_fields(file: InputFile, form: CorpusForm) -> CorpusForm:
    source, others = file.source, named_fields(file.source)
    sample = _sample(file, form)
    field = choose_field(source, sample)
    if not source.text_fields and (ids := field_of_ids(file, form, field, sample)):
        return replace(form, field=ids, is_tokenised=True)
    if form.table and (names := _names(form)).count(field) != 1:
        key, wanted = file.key, "text_fields to those" if source.text_fields else "field to the one"
        raise InputError(
            f"{file.location} is {form.name}, and has {'several columns' if field in names else 'no column'} `{field}` "
            f"among {', '.join(names[:20])}. Set {key}.{wanted} with the text. If that is not its form, set "
            f"{key}.delimiter, {key}.header or {key}.format."
        )
    escaped = form.format == "jsonl" and not others and bool(sample) and sample[0].keys() == _WIKIEXTRACTOR_KEYS
    return replace(form, field=field, other_fields=tuple(others.items()), escaped=escaped)


def _names(form: Form) -> list[str]:
    return list(form.table.columns) if form.table else []


def _sample(file: InputFile, form: CorpusForm) -> list[dict[str, Any]]:
    """The first records. Where a schema settles the field, none is read."""
    if form.is_columnar and (file.source.first_field or "text") in (names := schema_of(file, form).names):
        return [dict.fromkeys(names)]
    sample, size = [], 0
    for row in islice(read_rows(Cursor(Piece(file), form)), 20 * _SAMPLE_ROWS):
        if isinstance(row, Row) and isinstance(fields := fields_of(row, form), dict):
            sample.append(fields)
            size += len(row.raw) or sum(len(value) for value in fields.values() if isinstance(value, str))
            if len(sample) == _SAMPLE_ROWS or size > BLOCK_SIZE:
                break
    return sample or [dict.fromkeys(_names(form), "")]
