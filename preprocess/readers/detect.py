"""Telling from a file's name and first bytes how to read it. What we cannot read is never taken for plain text."""

import codecs
import itertools
import re
from dataclasses import dataclass

from pipeline.errors import InputError
from preprocess.readers.annotations import named_fields
from preprocess.readers.files import CorpusFile, open_bytes

_HEAD_SIZE = 2**18
# A few blank lines among thousands are strays, not boundaries between documents.
_MOST_LINES_PER_BLOCK = 200
_WIDEST_WRAP = 100

_CONVERT = "Convert it to JSONL or plain text, or leave it out of the corpus."
_UNPACK = "Unpack it, or compress it with gzip alone."
_TO_UTF8 = "Convert it to UTF-8, for example with iconv."
_NEVER_TEXT = (
    (rb"\xff\xfe|\xfe\xff|\x00\x00\xfe\xff", "UTF-16 or UTF-32 text", _TO_UTF8),
    (rb"%PDF-", "a PDF", _CONVERT),
    (rb"PAR1[\x00-\x1f]|ARROW1\x00", "Parquet or Arrow", _CONVERT),
    (rb"\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY|\xfd7zXZ|PK\x03\x04|\x1f\x8b|(?s:.{257})ustar[\x00 ]", "an archive", _UNPACK),
    (rb"[^\x00]{0,1024}\x00", "binary, or UTF-16 text", "Leave it out of the corpus, or convert it to UTF-8."),
)
_STRUCTURED = (
    (rb"(?i)<(\?xml|!doctype|html|doc |mediawiki)", "XML or HTML"),
    (rb"WARC/\d", "a WARC or WET archive"),
    (rb'\[\s*(\{\s*"|"[^"\n]*"\s*[,\]])', "a JSON array"),
)
_STRUCTURED_SUFFIXES = {".csv": "a table", ".tsv": "a table", ".xml": "XML", ".html": "HTML", ".htm": "HTML"}
_SENTENCE_END = re.compile(r"""[.!?:;。！？…][\s"'”’)\]」』]*$""")


@dataclass(frozen=True)
class Form:
    """How a file holds its documents."""

    field: str | None = None  # For JSONL; None for plain text.
    layout: str = "line"
    wrapped: bool = False  # Single line ends are only where a line was full.
    annotations: tuple[tuple[str, str], ...] = ()  # For JSONL: each kind, and its field.

    def __str__(self) -> str:
        if self.field:
            return "JSONL" + "".join(
                f", {kind} in `{name}`" for kind, name in (("text", self.field), *self.annotations)
            )
        unit = {"block": "block between blank lines"}.get(self.layout, self.layout)
        return f"plain text, a document per {unit}" + (", hard-wrapped" if self.wrapped else "")


def detect_form(file: CorpusFile) -> Form:
    with open_bytes(file.path) as stream:
        raw_head = stream.read(_HEAD_SIZE)
    for pattern, kind, remedy in _NEVER_TEXT:
        if re.match(pattern, raw_head):
            raise InputError(f"{file.path} is {kind}, which Maskwright cannot read. {remedy}")
    head = raw_head.removeprefix(codecs.BOM_UTF8).lstrip()
    if not head and len(raw_head) < _HEAD_SIZE:
        raise InputError(f"{file.path} is empty. Remove it, or narrow the corpus so that it is left out.")
    if b"\r" in head.rstrip() and b"\n" not in head:
        raise InputError(f"{file.path} ends its lines with a lone carriage return. Convert it: tr '\\r' '\\n'.")
    source = file.source
    if (_guess_format(file, head) if source.format == "auto" else source.format) == "jsonl":
        return Form(field=source.field or "text", annotations=tuple(named_fields(source).items()))
    lines = [line.strip() for line in head.rstrip().decode(errors="replace").split("\n")]
    layout = _guess_layout(lines) if source.layout == "auto" else source.layout
    return Form(layout=layout, wrapped=layout != "line" and _is_wrapped(lines))


def _guess_format(file: CorpusFile, head: bytes) -> str:
    suffix = "." + file.path.name.lower().removesuffix(".gz").rpartition(".")[2]
    kinds = [kind for pattern, kind in _STRUCTURED if re.match(pattern, head)]
    if kind := next(iter(kinds), _STRUCTURED_SUFFIXES.get(suffix)):
        raise InputError(
            f"{file.path} looks like {kind}, which Maskwright cannot read. {_CONVERT} "
            f"If it is plain text, set {file.key}.format=text."
        )
    is_json = suffix in (".jsonl", ".ndjson", ".json") or re.match(rb'\{\s*"[^"\n]*"\s*:', head)
    return "jsonl" if is_json else "text"


def _guess_layout(lines: list[str]) -> str:
    blocks = 1 + sum(bool(line) and not previous for previous, line in itertools.pairwise(lines))
    # The fewer the blank lines, the shorter the blocks must be for us to believe in them.
    most_lines = min(_MOST_LINES_PER_BLOCK, 10 * (blocks - 1) ** 2)
    return "block" if len(lines) / blocks <= most_lines else "line"


def _is_wrapped(lines: list[str]) -> bool:
    """Whether most lines that have a successor are nearly full, and stop in mid-sentence."""
    continued = [line for line, following in itertools.pairwise(lines) if line and following]
    if len(continued) < 4:
        return False
    width = sorted(map(len, continued))[len(continued) * 9 // 10]
    broken = sum(len(line) >= 0.8 * width and not _SENTENCE_END.search(line) for line in continued)
    return 40 <= width <= _WIDEST_WRAP and broken > 0.6 * len(continued)
