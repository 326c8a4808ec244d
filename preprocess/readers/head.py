"""Detecting a file's format from its name and first bytes. What cannot be read is never taken for plain text."""

import codecs
import io
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from pipeline.errors import InputError
from preprocess.readers.cursor import Cursor, Piece
from preprocess.readers.dialects import find_table, hidden_table
from preprocess.readers.files import InputFile
from preprocess.readers.form import Form
from preprocess.readers.json_values import has_record_per_line, wrapping_key
from preprocess.readers.raw import BLOCK_SIZE
from preprocess.readers.streams import UTF8, open_bytes

BY_SUFFIX = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "json", "csv": "csv", "tsv": "tsv", "tab": "tsv"}
BY_SUFFIX |= {"parquet": "parquet", "arrow": "arrow", "feather": "arrow", "wet": "wet"}
_BYTE_ORDER_MARKS = [
    ("\ufeff".encode(name), name) for name in (UTF8, "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
]
_COLUMNAR = re.compile(rb"(?P<parquet>PAR1[\x00-\x1f])|(?P<arrow>ARROW1\x00|\xff\xff\xff\xff...\x00)", re.DOTALL)
_ARCHIVE = "an archive. Unpack it: single files may be compressed once, with gzip, zstd, bzip2 or xz"
_AS_A_FOLDER = "A corpus may have one, if its name ends in .{} and it is in no other archive"
_NEVER_TEXT = {
    rb"\s*%PDF-|\{\\rtf|%!PS": "a PDF, RTF or PostScript file. Extract its text, or leave it out",
    rb"PK\x03\x04": "a zip archive or an office document. Unpack it, or save it as CSV or plain text. "
    + _AS_A_FOLDER.format("zip"),
    rb"\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY|\xfd7zXZ|\x1f\x8b|\x04\x22\x4d\x18": _ARCHIVE,
    rb"7z\xbc\xaf|Rar!\x1a": _ARCHIVE,
    rb"(?s:.{257})ustar[\x00 ]": "a tar archive. Unpack it. " + _AS_A_FOLDER.format("tar or the like of .tar.gz"),
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    rb"\xba\x16\x4f\x2f": "a binary fastText model. Give the .vec file that comes with it",
}
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_XML = re.compile(r"(?i)<(\?xml|!doctype|html|mediawiki)")
_ARRAY = re.compile(r'\[\s*(\{\s*["}]|"(?:[^"\\\n]|\\.)*+("\s*[,\]]|\\?\Z)|\]\s*\Z|\[\s*["{])')
_OBJECT = re.compile(r"""\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_UNDECODED = re.compile("[\udc80-\udcff]")


class NotText(InputError):
    """Raised for a file that is binary, or in a format that holds no plain text, such as PDF."""


def _has_undecoded(line: str) -> bool:
    return line.encode(errors="ignore") != line.encode(errors="replace")  # A search takes ten times as long.


class Head:
    """The first bytes of a file, decompressed and decoded, from which its format is detected."""

    def __init__(self, file: InputFile) -> None:
        with open_bytes(file) as (stream, compression):
            self.file, self.raw = file, stream.read(BLOCK_SIZE)
        self.is_whole = len(self.raw) < BLOCK_SIZE
        for pattern, kind in _NEVER_TEXT.items():
            if re.match(pattern, self.raw):
                raise NotText(f"{file.location} is {kind}.")
        given = UTF8 if file.source.encoding == "auto" else file.source.encoding
        unmarked = {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(given, given)
        encoding = next((name for mark, name in _BYTE_ORDER_MARKS if self.raw.startswith(mark)), unmarked)
        text = self.raw.decode(encoding, "surrogateescape" if encoding == UTF8 else "replace").removeprefix("\ufeff")
        text = text.replace("\r\n", "\n")
        lone_returns = text.count("\r") > text.count("\n")
        self.text = text.replace("\r", "\n") if lone_returns else text
        self.form = Form("text", compression, encoding, lone_returns)

    @cached_property
    def lines(self) -> list[str]:
        """The whole lines among these bytes, with their ends."""
        lines = io.StringIO(self.text, newline="\n").readlines()
        return lines if self.is_whole else lines[:-1] or lines

    def as_text(self) -> Form:
        """The file's form, if it is to be read as plain text whatever it looks like."""
        file, start = self.file, self.text[:4096]
        if start.count("\0", 0, 1024) > 3 or len(_CONTROLS.findall(start)) > 1 + len(start) // 20:
            remedy = "save it in UTF-8" if file.key is None else f"set {file.setting('encoding')}"
            raise NotText(f"{file.location} is binary. Leave it out, or if it is text in UTF-16, {remedy}.")
        if self.form.encoding != UTF8 and self._is_plainly_utf8():
            raise InputError(
                f"{file.location} is UTF-8, which {file.setting('encoding')}={file.source.encoding} would garble. "
                "Remove that setting, or read the file as a source of its own."
            )
        return replace(self.form, format="empty") if self.is_whole and not self.text.strip() else self.form

    def _is_plainly_utf8(self) -> bool:
        """With more beyond ASCII than would be valid by chance."""
        text = codecs.getincrementaldecoder(UTF8)("replace").decode(self.raw, self.is_whole)
        return "\ufffd" not in text and len(text) - len(text.encode("ascii", "ignore")) >= 3

    def check_encoding(self) -> None:
        """Refuses a file in another encoding at once. A few damaged lines cost only their own records."""
        faulty = [number for number, line in enumerate(self.lines, 1) if _has_undecoded(line)]
        if len(faulty) > max(0.05, self.file.source.max_bad_share) * len(self.lines):
            undecoded = len(_UNDECODED.findall(self.text))
            if 2 * undecoded > len(self.text) - len(self.text.encode("ascii", "ignore")):
                cursor = Cursor(Piece(self.file), self.form)
                fault = cursor.fault_in(self.lines[faulty[0] - 1].encode(errors="surrogateescape"))
                raise cursor.error(faulty[0], fault or "")

    def format(self) -> str:
        """Detects the format's name, as in `Source.format`, or `empty`.

        A table may yet hide in what is called `text`.
        """
        file, given = self.file, self.file.source.format
        if columnar := _COLUMNAR.match(self.raw):
            if given not in ("auto", columnar.lastgroup):
                raise InputError(
                    f"{file.location} is {columnar.lastgroup}, not {given}. Remove {file.setting('format')}."
                )
            return str(columnar.lastgroup)
        if given in ("parquet", "arrow"):
            return given
        if self.as_text().format == "empty":
            return "empty"
        self.check_encoding()
        name = self._guess_format() if given == "auto" else given
        if name in ("json", "jsonl") and given != "jsonl":
            return "jsonl" if has_record_per_line(self.text.strip(), self.file.suffix) else "json"
        return name

    def _guess_format(self) -> str:
        file, text = self.file, self.text.lstrip()
        first = list(filter(None, map(str.strip, text[:8192].split("\n", 10)[:10])))
        if re.match(r'<doc id="[^\n]*>', text):
            return "wikiextractor"
        if re.match(r"WARC/\d", text):
            return "wet"
        if _ARRAY.match(text) or _OBJECT.match(text) or sum(bool(_OBJECT.match(one)) for one in first) > len(first) / 2:
            return "json"
        is_tagged = sum(line[0] + line[-1] == "<>" for line in first) > len(first) / 2 and "</" in text
        if _XML.match(text) or (is_tagged and text[0] == "<") or file.suffix in ("xml", "html", "htm", "xhtml"):
            remedy = "Convert it to JSONL, with a record to a line"
            raise InputError(
                f"{file.location} looks like XML or HTML, which has no one layout of records. "
                f"{'For a Wikipedia dump, run wikiextractor' if '<mediawiki' in text[:1000] else remedy}. "
                f"If it is plain text, set {file.setting('format')}=text."
            )
        if (named := BY_SUFFIX.get(file.suffix, "text")) in ("parquet", "arrow", "wet"):
            raise InputError(f"{file.location} does not begin as a .{file.suffix} file does. Copy it again.")
        return named

    def form_as(self, name: str, given: Collection[str] = (), may_hide_table: bool = False) -> Form:
        """The file's form in the format of that name. `given` are the fields or columns that the user has named."""
        if name in ("parquet", "arrow"):
            return Form(name, self.form.compression)
        if name in ("csv", "tsv"):
            table = find_table(self.file, self.lines, "tab" if name == "tsv" else "comma", given)
            return replace(self.form, format="csv", table=table)
        if name == "text" and may_hide_table and hidden_table(self.lines, given):
            return self.form_as("tsv", given)
        key = wrapping_key(self.file, self.text, given) if name in ("json", "jsonl") else None
        return replace(self.form, format="json" if key else name, records=key)
