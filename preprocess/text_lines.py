"""The lines of one file that a setting names. It is streamed, so it may be larger than memory."""

import codecs
from collections.abc import Iterator

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.places import place
from preprocess.readers.encodings import as_utf8, detect_encoding
from preprocess.readers.files import CorpusFile
from preprocess.readers.form import UTF8
from preprocess.readers.streams import BLOCK_SIZE, open_bytes


def numbered_lines(path: str) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, unpacked and without their ends. They are UTF-8 if the file is, or has a mark."""
    file = _file_at(path)
    with open_bytes(file) as (stream, _):
        head = stream.peek(BLOCK_SIZE)
        if head.startswith(b"PK\3\4"):
            raise InputError(
                f"{path} is a zip archive or a workbook. Unpack it or save it as text, and name that file."
            )
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
        lone_returns = head.count(b"\r") > 2 * head.count(b"\n")
        try:
            for number, line in enumerate(as_utf8(stream, detect_encoding(file, head), lone_returns), 1):
                # Files joined with `cat` keep their marks, and DOS ends a file with Ctrl-Z.
                if line := line.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a").rstrip():
                    yield number, line
        except EOFError as error:
            raise InputError(f"{path} is truncated: {error}. Copy it again.") from None


def decoded(text: bytes, path: str, number: int) -> str:
    try:
        if b"\0" not in text:  # NUL is valid, but betrays a binary file.
            return text.decode()
    except UnicodeDecodeError:
        pass
    raise InputError(f"{path}, line {number}: this is not UTF-8 text. Convert the file, for example with iconv.")


def _file_at(path: str) -> CorpusFile:
    found = place(path)
    try:
        if found.is_dir():
            raise InputError(f"{path} is a folder. Name one file in it.")
        size = found.stat().st_size
    except OSError as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
        raise InputError(f"{path} cannot be read: {cause}. Check the path, and your access to it.") from None
    return CorpusFile(path, path, found.name, size, 0, Source(path=path, encoding=UTF8), "")
