"""Telling a file's encoding, and turning it into the UTF-8 that every reader takes."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import charset_normalizer

from pipeline.errors import InputError
from preprocess.readers.files import CorpusFile
from preprocess.readers.form import UTF8
from preprocess.readers.streams import BLOCK_SIZE, stream_of

WESTERN = "cp1252"
_MARKS = (
    (codecs.BOM_UTF8, UTF8),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Any bytes are text in some code page, so we take a guess only where a wrong one would not read as a language.
_DISTINCT = ("gb18030", "cp950", "cp932", "euc_jp", "cp949", "cp1251", "koi8_r")
_LEAST_EVIDENCE = 60  # bytes beyond ASCII
# French, German and Spanish, which borrow from each other; Portuguese; Italian; Scandinavian; Icelandic.
_WESTERN_ALPHABETS = ("àâçéèêëîïôùûüœæäößáíóúñò", "áàâãçéêíóôõú", "àèéìòù", "åäöæøé", "áéíóúýþæöð")
# What Windows-1252 makes of other code pages, and of damage.
_NOT_WESTERN = re.compile(
    r"\ufffd|[À-ÖØ-öø-ÿ]{4}|[^\x00-\x7f]{6}|[A-Za-z][¡-¬¯-³µ¶¸-¿×÷ƒˆ˜‰‡†„‚“”][a-z]|[a-z][À-ÖØ-ÞŠŽŸ]"
    r"|(?<![A-Za-z])[ÿÒÕÐÑ]|[.,!?0-9][ÓÐÑ]|ÿþ|Ã(?![A-Z])"
)
# Bytes that cannot be decoded stay bytes that are not UTF-8, which makes their record a bad one.
codecs.register_error("maskwright-keep", lambda error: ("\udcff", error.end))


def detect_encoding(file: CorpusFile, head: bytes) -> str:
    given = file.source.encoding
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    if given == UTF8 or (given != "auto" and not _keeps_ascii(given)):
        return {"utf-16": _utf16_order(head) or "utf-16-le", "utf-32": "utf-32-le"}.get(given, given)
    if order := _utf16_order(head):
        return order
    if head.isascii():
        return UTF8 if given == "auto" else given
    text = codecs.getincrementaldecoder(UTF8)("surrogateescape").decode(head, len(head) < BLOCK_SIZE)
    invalid = len(text.encode(errors="surrogateescape")) - len(text.encode(errors="ignore"))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if given != "auto":
        return UTF8 if valid >= 4 and not invalid else given
    return UTF8 if valid >= invalid or b"\0" in head[:1024] else _guess_legacy(file, head)


def _keeps_ascii(encoding: str) -> bool:
    return b"a\n".decode(encoding, "replace") == "a\n" and not encoding.startswith(("iso2022", "hz", "utf-7"))


def _utf16_order(head: bytes) -> str | None:
    """Without a byte order mark, it shows in the zero half of each Latin letter, digit and space."""
    even, odd = (head[start:4096:2].count(0) for start in (0, 1))
    if max(even, odd) > min(len(head), 4096) / 20 + 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _guess_legacy(file: CorpusFile, head: bytes) -> str:
    lines = head.splitlines()
    foreign = [line for line in lines if line.decode(errors="ignore").encode() != line]
    # Its last character may be cut, and a space is never part of another.
    sample = b"\n".join(foreign) if len(head) < BLOCK_SIZE else re.sub(rb"[^\n ]{1,999}\Z", b"", b"\n".join(foreign))
    if _is_western(b"\n".join(foreign).decode(WESTERN, "replace"), len(head)):
        return WESTERN
    if len(sample) - len(sample.decode("ascii", "ignore")) >= _LEAST_EVIDENCE:
        # ASCII says nothing here, and markup would pass for noise.
        words = b" ".join(word for word in sample.split() if not word.isascii())
        best = charset_normalizer.from_bytes(words, preemptive_behaviour=False).best()
        if best and (known := [name for name in _DISTINCT if name in best.could_be_from_charset]):
            return known[0]
    if len(foreign) <= len(lines) // 20:
        return UTF8  # with a few damaged records
    line = lines.index(foreign[0]) + 1
    guesses = [match.encoding for match in charset_normalizer.from_bytes(sample)][:3]
    raise InputError(
        f"{file.location}, line {line}: the text is not UTF-8, and its encoding is not certain"
        f"{' (perhaps ' + ', '.join(guesses) + ')' if guesses else ''}. "
        f"Set {file.key}.encoding, as to cp1252 or gb18030, or leave the file out if it is not text."
    )


def _is_western(text: str, length: int) -> bool:
    """Its accented letters are rare, as in English with foreign names, or else those of one language."""
    beyond = Counter(re.findall(r"[^\x00-\x7f]", text.lower()))
    if len(_NOT_WESTERN.findall(text)) > beyond.total() // 100:
        return False
    letters = {letter: count for letter, count in beyond.items() if letter.isalpha() and letter not in "ªºµ"}
    total = sum(letters.values())
    fitting = max(sum(letters.get(letter, 0) for letter in alphabet) for alphabet in _WESTERN_ALPHABETS)
    return total <= 0.005 * length or fitting >= 0.95 * total


def as_utf8(stream: io.BufferedReader, encoding: str, lone_returns: bool) -> io.BufferedReader:
    if encoding != UTF8:
        stream = stream_of(_from_western(stream) if encoding == WESTERN else _transcoded(stream, encoding))
    return stream_of(_with_line_feeds(stream)) if lone_returns else stream


def _transcoded(stream: io.BufferedReader, encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("maskwright-keep")
    while block := stream.read(BLOCK_SIZE):
        yield decoder.decode(block).encode(errors="surrogateescape")
    if decoder.getstate()[0]:
        raise EOFError(f"it ends within a character of {encoding.upper()}")


def _from_western(stream: io.BufferedReader) -> Iterator[bytes]:
    """Files joined with `cat` mix it with UTF-8, which a line in Windows-1252 all but never is by chance."""
    for line in iter(partial(stream.readline, 16 * BLOCK_SIZE), b""):
        try:
            line.decode()
        except UnicodeDecodeError:
            line = line.decode(WESTERN, "surrogateescape").encode(errors="surrogateescape")
        yield line


def _with_line_feeds(stream: io.BufferedReader) -> Iterator[bytes]:
    while block := stream.read(BLOCK_SIZE):
        if block.endswith(b"\r") and stream.peek(1)[:1] == b"\n":
            block = block[:-1]
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
