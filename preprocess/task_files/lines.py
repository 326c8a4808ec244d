"""A record to a line: plain text, two aligned files, TREC's questions and fastText's labels."""

import re

from pipeline.errors import InputError
from preprocess.task_files.sheet import Sheet

TREC = re.compile(r"\s*([A-Z]+):([a-z]+)\s+(\S.*)")
FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)")


def _filled(lines: list[str]) -> dict[int, str]:
    return {number: line for number, line in enumerate(lines, 1) if line.strip()}


def read_plain(file: str, lines: list[str]) -> Sheet:
    """A record's id is its line, so predictions can be matched though blank lines are left out."""
    filled = _filled(lines)
    rows = [[line, number] for number, line in filled.items()]
    return Sheet(file, "plain text", ["text", "line"], rows, list(filled), usual={"text": "text", "id": "line"})


def read_aligned(files: list[str], first: list[str], second: list[str], role: str) -> Sheet:
    """`role` is that of the second file."""
    for lines in (first, second):
        while lines and not lines[-1].strip():
            lines.pop()
    if len(first) != len(second):
        raise InputError(
            f"{files[0]} has {len(first):,} lines, but {files[1]} has {len(second):,}. "
            "Aligned files need a line for each record. Check that they belong together."
        )
    rows = {n: (*pair, n) for n, pair in enumerate(zip(first, second, strict=True), 1) if "".join(pair).strip()}
    names = ["the first", "the second", "line"]
    usual = {"text": names[0], role: names[1], "id": "line"}
    return Sheet(" and ".join(files), "aligned text", names, list(rows.values()), list(rows), usual=usual)


def read_trec(file: str, lines: list[str]) -> Sheet:
    filled, rows = _filled(lines), []
    for number, line in filled.items():
        if not (found := TREC.match(line)):
            raise InputError(f"{file}, line {number}: it is not like the others. Write it as `COARSE:fine question`.")
        # `other` lies under several coarse classes, so a fine one keeps its prefix.
        rows.append([found[1], f"{found[1]}:{found[2]}", found[3]])
    usual = {"text": "question", "label": "coarse"}
    return Sheet(file, "TREC's lines", ["coarse", "fine", "question"], rows, list(filled), usual=usual)


def read_fasttext(file: str, lines: list[str]) -> Sheet:
    filled = _filled(lines)
    rows = [[FASTTEXT.findall(line) or None, FASTTEXT.sub("", line)] for line in filled.values()]
    usual = {"text": "text", "label": "label"}
    return Sheet(file, "fastText's lines", ["label", "text"], rows, list(filled), usual=usual)
