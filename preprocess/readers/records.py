"""What every reader gives, and the limits that they all keep to."""

from typing import NamedTuple

from preprocess.readers.annotations import Annotations
from preprocess.readers.files import CorpusFile, printable
from preprocess.readers.form import UTF8, Form

# Part of a store shard's key: raise it with any change to the documents that a file gives.
READER_VERSION = 1
MAX_DOCUMENT_SIZE = 64_000_000
TOO_DEEP = "a record is nested more than about 1,000 levels deep. Flatten or remove it."
_EXCERPT_SIZE = 2000


class Document(NamedTuple):
    id: str
    text: bytes  # UTF-8
    annotations: Annotations | None = None
    piece: int = 0  # its index in the group


class BadRecord(NamedTuple):
    line: int  # Or row. It counts from the start of the piece, as a task in mid-file knows no better.
    cause: str
    text: bytes  # Its first bytes.

    @classmethod
    def of(cls, line: int, cause: str, raw: bytes) -> "BadRecord":
        return cls(line, printable(cause), raw[:_EXCERPT_SIZE].strip())


Record = Document | BadRecord


class Unreadable(Exception):
    """Reading cannot go on past this line of the piece. The caller adds the place."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def check_size(size: int, line: int) -> None:
    if size > MAX_DOCUMENT_SIZE:
        raise Unreadable(line, f"a document is over {MAX_DOCUMENT_SIZE // 10**6} MB. Split it, or check its layout.")


def truncated(line: int, how: str) -> Unreadable:
    return Unreadable(line, f"the file is truncated: {how}. Copy it again, or remove its unfinished end.")


def encoding_fault(raw: bytes, file: CorpusFile, form: Form) -> str | None:
    try:
        raw.decode()
    except UnicodeDecodeError as error:
        what = f"byte 0x{raw[error.start]:02x}" if form.encoding == UTF8 else "a byte"
        remedy = "Mend it." if form.unit == "row" else f"Mend it, or set {file.key}.encoding."
        return f"{what} is not {form.encoding.upper()}. {remedy}"
    return None
