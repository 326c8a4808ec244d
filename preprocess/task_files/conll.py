"""A word to a line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator

from pipeline.errors import InputError
from preprocess.task_files.content import ENTITY_TAG
from preprocess.task_files.names import is_known
from preprocess.task_files.sheet import Sheet, numbered

_CONLLU = ["index", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NOT_A_WORD = re.compile(r"\d+[-.]\d+\t")  # Multiword ranges and empty nodes.
_COMMENT = re.compile(r"# \S+ = |# newdoc|# newpar|#(begin|end) document")

Sentence = list[tuple[int, list[str]]]  # Each word's line and cells.


def _blocks(lines: list[str]) -> Iterator[list[tuple[int, str]]]:
    block = []
    for number, line in enumerate([*lines, ""], 1):
        if line.strip(" \t") and not line.startswith("-DOCSTART-"):
            block.append((number, line))
        elif block:
            yield block
            block = []


def _sheet(file: str, form: str, names: list[str], sentences: list[Sentence], layout: str) -> Sheet:
    for sentence in sentences:
        for number, cells in sentence:
            if len(cells) != len(names):
                raise InputError(
                    f"{file}, line {number}: it has {len(cells)} columns, and not {len(names)}. "
                    f"Give each word a line with every column, divided by {layout}."
                )
    rows = [list(zip(*(cells for _, cells in sentence), strict=True)) for sentence in sentences]
    lines = [[number for number, _ in sentence] for sentence in sentences]
    return Sheet(file, form, names, rows, [numbers[0] for numbers in lines], word_lines=lines)


def read_conllu(file: str, lines: list[str]) -> Sheet:
    sentences, ids = [], []
    for block in _blocks(lines):
        words = [(n, line.rstrip().split("\t")) for n, line in block if line[0] != "#" and not _NOT_A_WORD.match(line)]
        if restart := next((number for number, cells in words[1:] if cells[0] == "1"), None):
            raise InputError(f"{file}, line {restart}: a sentence begins within another. Put a blank line before it.")
        if words:
            sentences.append(words)
            ids.append(next((line.partition("=")[2].strip() for _, line in block if line[:9] == "# sent_id"), None))
    sheet = _sheet(file, "CoNLL-U", _CONLLU, sentences, "tabs")
    sheet.names = [*_CONLLU, "sent_id"]
    sheet.rows = [[*row, name] for row, name in zip(sheet.rows, ids, strict=True)]
    sheet.usual = {"text": "form", "label": "upos", "id": "sent_id"}
    return sheet


def read_conll(file: str, lines: list[str]) -> Sheet:
    blocks = list(_blocks(lines))
    tabs = sum("\t" in line for block in blocks for _, line in block) > sum(map(len, blocks)) / 2

    def split(line: str) -> list[str]:
        line = line.rstrip(" \t")
        return line.split("\t") if tabs and "\t" in line else re.split("[ \t]+", line.lstrip(" \t"))

    widths = Counter(len(split(line)) for block in blocks[:200] for _, line in block if line[0] != "#")
    width = widths.most_common(1)[0][0] if widths else 1
    sentences = []
    for block in blocks:
        # `#` is also a word, and so is a hashtag.
        while block and (line := block[0][1])[0] == "#":
            is_word = len(split(line)) == width and ("\t" in line or not tabs)
            if not _COMMENT.match(line) and (is_word or line[1:2] not in " \t"):
                break
            block = block[1:]
        if block:
            sentences.append([(number, split(line)) for number, line in block])
    names, header_line = numbered(width), 0
    if sentences and len(top := sentences[0][0][1]) == width > 1 and is_known(top[-1]) and any(map(is_known, top[:-1])):
        header_line, names = sentences[0].pop(0)
    sheet = _sheet(file, "CoNLL", names, list(filter(None, sentences)), "tabs" if tabs else "spaces")
    sheet.is_named, sheet.header_line = bool(header_line), header_line
    if sheet.rows and not header_line:
        sheet.usual = _usual(sheet)
    return sheet


def _usual(sheet: Sheet) -> dict[str, str]:
    """The word is first, or follows its number. Of several tags, only CoNLL-2003's entities have a usual place."""
    rows, width = sheet.rows[:200], len(sheet.names)
    counted = width > 1 and all(list(row[0]) == numbered(len(row[0])) for row in rows)
    usual = {"text": sheet.names[counted]}
    are_entities = width > 2 and not counted and all(ENTITY_TAG.fullmatch(tag) for row in rows for tag in row[-1])
    return usual | ({"label": sheet.names[-1]} if width - counted == 2 or are_entities else {})
