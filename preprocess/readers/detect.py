"""Telling from a file's name and first bytes how to read it. What we cannot read is never taken for plain text."""

import codecs
import io
import json
import re
from dataclasses import replace

from pipeline.errors import InputError
from preprocess.readers.annotations import named_fields
from preprocess.readers.columnar import sample_columns
from preprocess.readers.dialects import Guess, guess_table, hidden_table
from preprocess.readers.encodings import detect_encoding
from preprocess.readers.fields import choose_field, search_fields
from preprocess.readers.files import CorpusFile
from preprocess.readers.form import UTF8, Form
from preprocess.readers.json_records import sample_json
from preprocess.readers.pieces import Cursor, Piece
from preprocess.readers.plain import guess_layout, is_wrapped
from preprocess.readers.streams import BLOCK_SIZE, open_bytes
from preprocess.readers.wiki import OPENING

_CONVERT = "Convert it to JSONL or plain text, or leave it out of the corpus."
_AS_LINES = "Parallel files are plain text. Save each language in its own, with a sentence on each line."
_UNPACK = "Unpack it. Single files may be compressed once, with gzip, zstd, bzip2 or xz."
_COLUMNAR = re.compile(rb"(?P<parquet>PAR1[\x00-\x1f])|(?P<arrow>ARROW1\x00|\xff\xff\xff\xff...\x00)", re.DOTALL)
_NEVER_TEXT = [
    (re.compile(pattern), kind, remedy)
    for pattern, kind, remedy in (
        (rb"\s*%PDF-", "a PDF", "Extract its text, as with pdftotext, or leave it out of the corpus."),
        (rb"PK\x03\x04", "a zip archive or an office document", "Unpack it, or save it as CSV or plain text."),
        (
            rb"\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY|\xfd7zXZ|\x1f\x8b|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18",
            "an archive",
            _UNPACK,
        ),
        (rb"(?s:.{257})ustar[\x00 ]", "an archive", _UNPACK),
        (rb"\{\\rtf|%!PS", "RTF or PostScript", _CONVERT),
        (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file itself with `git lfs pull`."),
    )
]
_CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])
_STRAY_ZEROS = 3
_MARKUP = re.compile(rb"(?is)<(\?xml|!doctype|!--|html|[a-z][\w:.-]*(\s[^<>]*)?>.*?(</[a-z][\w:.-]*>|/>))")
_ARRAY = re.compile(rb'\[\s*(\{\s*["}]|"(?:[^"\\\n]|\\.)*+("\s*[,\]]|\\?\Z)|\]\s*\Z|\[\s*["{])')
_OBJECT = re.compile(rb"""\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_BY_SUFFIX = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "csv": "csv", "tsv": "tsv", "tab": "tsv"}
_BY_SUFFIX |= {"parquet": "parquet", "arrow": "arrow", "feather": "arrow", "wet": "wet"}
_REFUSED_SUFFIXES = dict.fromkeys(("xml", "html", "htm", "xhtml"), "XML or HTML") | {"pdf": "a PDF"}
_REFUSED_SUFFIXES |= dict.fromkeys(("conll", "conllu"), "CoNLL, with a token to a line")
_WIKIEXTRACTOR_KEYS = {"id", "revid", "url", "title", "text"}


def detect_form(file: CorpusFile) -> Form:
    form, search = _detect(file), search_fields(file.source)
    if search and not form.field:
        raise InputError(
            f"{file.location} is {form}, so `query_field` finds no search pairs in it. Give it as a source of its own "
            f"without that key, or if it is a table, set {file.key}.format."
        )
    return replace(form, search=search) if search else form


def _detect(file: CorpusFile) -> Form:
    with open_bytes(file) as (stream, compression):
        raw = stream.read(BLOCK_SIZE)
    source, is_whole = file.source, len(raw) < BLOCK_SIZE
    if found := never_text(raw):
        raise InputError(f"{file.location} is {found[0]}, which Maskwright cannot read. {found[1]}")
    if source.format == "inference":
        return Form("inference", compression)
    if (columnar := _COLUMNAR.match(raw)) and source.format not in ("auto", columnar.lastgroup):
        raise InputError(f"{file.location} is {columnar.lastgroup}, not {source.format}. Remove {file.key}.format.")
    if columnar and source.parallel:
        raise InputError(f"{file.location} is {columnar.lastgroup}. {_AS_LINES}")
    if columnar or source.format in ("parquet", "arrow"):
        return _with_fields(file, Form((columnar and columnar.lastgroup) or source.format, compression))

    encoding = UTF8 if raw.startswith(b"WARC/") and source.encoding == "auto" else _encoding_of(file, raw)
    head = _as_text(file, raw, encoding)
    lone_returns = head.count(b"\r") - head.count(b"\r\n") > head.count(b"\n")
    head = head.replace(b"\r\n", b"\n").replace(b"\r", b"\n" if lone_returns else b"\r")
    if not head.strip() and is_whole:
        raise InputError(f"{file.location} is empty. Remove it, or narrow {file.key} so that it is left out.")
    name = _guess_format(file, head.lstrip()) if source.format == "auto" else source.format
    if name in ("json", "jsonl") and source.format != "jsonl":
        name = "json" if name == "json" or _spans_lines(head.lstrip()) else "jsonl"
    if source.parallel and name != "text":
        raise InputError(f"{file.location} is {name}. {_AS_LINES}")
    form = Form("parallel" if source.parallel else name, compression, encoding, lone_returns)
    if source.parallel:
        return form
    if name not in ("text", "csv", "tsv"):
        return form if name in ("wikiextractor", "wet", "trees") else _with_fields(file, form)

    lines = io.StringIO(head.decode(errors="replace"), newline="\n").readlines()
    whole_lines = lines if is_whole else lines[:-1] or lines
    if name != "text":
        return _as_table(file, form, guess_table(source, whole_lines, "tab" if name == "tsv" else "comma"))
    if source.format == source.layout == "auto" and (guess := hidden_table(source, whole_lines)):
        return _as_table(file, form, guess)
    lines = [line.strip() for line in "".join(lines).strip().split("\n")]
    layout = guess_layout(lines) if source.layout == "auto" else source.layout
    if source.wrapped is True and source.layout == "auto" and layout == "line":
        layout = "file"
    wrapped = layout != "line" and (is_wrapped(lines) if source.wrapped == "auto" else source.wrapped)
    return replace(form, layout=layout, wrapped=wrapped)


def never_text(raw: bytes) -> tuple[str, str] | None:
    """What its first bytes show it to be, and the remedy."""
    return next(((kind, remedy) for pattern, kind, remedy in _NEVER_TEXT if pattern.match(raw)), None)


def _encoding_of(file: CorpusFile, raw: bytes) -> str:
    may_be_wide = b"\0" in raw[:1024] or raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if file.source.encoding == "auto" and not may_be_wide:
        _refuse_binary(file, raw)
    return detect_encoding(file, raw)


def _as_text(file: CorpusFile, raw: bytes, encoding: str) -> bytes:
    head = raw if encoding == UTF8 else raw.decode(encoding, "replace").encode(errors="replace")
    _refuse_binary(file, head)
    return head.removeprefix(codecs.BOM_UTF8)


def _refuse_binary(file: CorpusFile, head: bytes) -> None:
    start = head[:4096]
    controls = len(start) - len(start.translate(None, _CONTROLS))
    if start.count(0, 0, 1024) > _STRAY_ZEROS or controls > 1 + len(start) // 20:
        raise InputError(
            f"{file.location} is binary, which Maskwright cannot read. Leave it out of the corpus, "
            f"or if it is text in UTF-16, set {file.key}.encoding."
        )


def _guess_format(file: CorpusFile, head: bytes) -> str:
    _, dot, suffix = _COMPRESSED.sub("", file.name.lower()).rpartition(".")
    named = _BY_SUFFIX.get(suffix) if dot else None
    if OPENING.match(head):
        return "wikiextractor"
    if re.match(rb"WARC/\d", head):
        return "wet"
    if _ARRAY.match(head) or (head.startswith(b"[") and suffix == "json"):
        return "jsonl" if suffix in ("jsonl", "ndjson") and re.match(rb"[^\n]*\]\s*\n\s*\S", head) else "json"
    lines = head[:8192].split(b"\n", 10)[:10]
    if _OBJECT.match(head) or sum(bool(_OBJECT.match(line)) for line in lines) > sum(map(bool, lines)) / 2:
        return "jsonl"
    kind = "XML or HTML" if _MARKUP.match(head) else _REFUSED_SUFFIXES.get(suffix) if dot else None
    if kind:
        raise InputError(
            f"{file.location} looks like {kind}, which Maskwright cannot read. {_CONVERT} "
            + "For a Wikipedia dump, run wikiextractor. " * (b"<mediawiki" in head[:1000])
            + f"If it is plain text, set {file.key}.format=text."
        )
    if named in ("parquet", "arrow", "wet"):
        raise InputError(f"{file.location} does not begin as a .{suffix} file does. Copy it again, or rename it.")
    return named or "text"


def _spans_lines(head: bytes) -> bool:
    """Whether the first object goes on beyond its line, or has another beside it."""
    text = head.decode(errors="replace")
    line, _, rest = text.partition("\n")
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except (ValueError, RecursionError):
        return line.strip() == "{" and rest.lstrip().startswith('"')
    return end > len(line) or (line[end:].lstrip().startswith("{") and not rest.strip())


def _with_fields(file: CorpusFile, form: Form) -> Form:
    sample = (sample_json if form.unit == "line" else sample_columns)(Cursor(Piece(file), form))
    annotations = tuple(named_fields(file.source).items())
    escaped = form.format == "jsonl" and not annotations and bool(sample) and sample[0].keys() == _WIKIEXTRACTOR_KEYS
    return replace(form, field=choose_field(file.source, sample), annotations=annotations, escaped=escaped)


def _as_table(file: CorpusFile, form: Form, guess: Guess) -> Form:
    table, key = guess.table, file.key
    field = choose_field(file.source, guess.sample or [dict.fromkeys(table.columns, "")])
    if table.columns.count(field) != 1:
        problem = "several columns" if field in table.columns else "no column"
        raise InputError(
            f"{file.location} is {table}, and has {problem} `{field}` among {', '.join(table.columns[:20])}. "
            f"Set {key}.field to the one with the text. If that is not its form, set {key}.delimiter, {key}.header "
            f"or {key}.format."
        )
    return replace(form, format="csv", table=table, field=field)
