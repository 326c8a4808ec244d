"""Reading a user's list of Chinese words."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from pipeline.config.source import Source
from pipeline.errors import InputError
from preprocess.readers.files import list_files
from preprocess.readers.streams import open_bytes

# jieba's own format. A word may hold spaces, so the other two columns are told by their shapes.
_LINE = re.compile(r"(?P<word>.+?)(\s+(?P<frequency>[0-9]{1,12}))?(\s+[A-Za-z]+)?")


class Entry(NamedTuple):
    line: int
    word: str
    frequency: int  # 0 if not given


def dictionary_digest(path: Path) -> str:
    return hashlib.sha256(_content(path)).hexdigest()


def _content(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"data.dictionary: {path} is not a file. Give a text file with one word to a line.")
    with open_bytes(list_files([Source(path=str(path))], "data.dictionary")[0]) as (stream, _):
        return stream.read()


def read_dictionary(path: Path) -> list[Entry]:
    content = _content(path)
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: byte 0x{content[error.start]:02x} is not UTF-8. "
            "Convert the file, for example with iconv."
        ) from None
    # Files joined with `cat` keep their byte order marks.
    lines = (_LINE.fullmatch(line.lstrip("\ufeff").strip()) for line in text.splitlines())
    return [
        Entry(number, found["word"], int(found["frequency"] or 0)) for number, found in enumerate(lines, 1) if found
    ]
