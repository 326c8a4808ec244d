"""Telling a text file's format from its name and first lines."""

import re
from pathlib import PurePath

from pipeline.config.tasks import Task
from pipeline.errors import InputError
from preprocess.task_files.content import ENTITY_TAG
from preprocess.task_files.delimited import names_in
from preprocess.task_files.lines import FASTTEXT, TREC

_BY_SUFFIX = {"tsv": "tsv", "tab": "tsv", "csv": "csv", "json": "json", "jsonl": "json", "ndjson": "json"}
_BY_SUFFIX |= {"conllu": "conllu"} | dict.fromkeys(("conll", "iob", "iob2", "bio", "bmes"), "conll")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*\[\s*"|\s*\[\s*"[^\n]*"\s*[,\]]')
_XML = re.compile(r"(?i)\s*<(\?xml|!doctype|html)")
_CONLLU = re.compile(r"\d+([-.]\d+)?(\t[^\t]+){9}\s*")


def detect_format(file: str, text: str, task: Task, labelled: bool) -> str:
    """One of `Task.format`, with `json` for all its forms, or `trec` or `fasttext`."""
    top = text[:100_000].split("\n")[:300]
    lines = [line for line in top if line.strip()]
    if task.format == "text":
        return _labelled_lines(lines, task) or "text"
    if task.format != "auto":
        return "json" if task.format in ("jsonl", "squad") else task.format
    suffix = PurePath(_COMPRESSED.sub("", file.lower())).suffix[1:]
    named = _BY_SUFFIX.get(suffix)
    if _XML.match(text) or (suffix in ("xml", "html") and text.lstrip().startswith("<")):
        raise InputError(
            f"{file} is XML or HTML, which has no one layout of records. "
            "Convert it to JSONL or TSV, with a row for each record, as with Python's xml.etree or pandas.read_xml."
        )
    if suffix == "parquet":
        raise InputError(f"{file} does not begin as a Parquet file does. Copy it again, or rename it.")
    if named == "json" or (_JSON.match(text) and (named is None or text.lstrip()[0] == "{")):
        return "json"
    words = [line for line in lines if not line.startswith("#")]
    if named == "conllu" or (task.task == "tag" and _most([bool(_CONLLU.fullmatch(line)) for line in words])):
        return "conllu"
    if named == "conll" or (task.task == "tag" and named != "csv" and _is_conll(top, words, labelled)):
        return "conll"
    if kind := _labelled_lines(lines, task):
        return kind
    if named:
        return named
    if _most(["\t" in line for line in lines]):
        return "tsv"
    return "csv" if lines and names_in(re.split("[,;|]", lines[0]), task) > 1 else "text"


def _most(facts: list[bool]) -> bool:
    return sum(facts) > len(facts) / 2


def _labelled_lines(lines: list[str], task: Task) -> str | None:
    if _most([bool(FASTTEXT.search(line)) for line in lines]):
        return "fasttext"
    return "trec" if task.task == "classify" and _most([bool(TREC.match(line)) for line in lines]) else None


def _is_conll(top: list[str], lines: list[str], labelled: bool) -> bool:
    """And not a sentence to a line."""
    if _most(["\t" in line for line in lines]):
        return sum(" " in line.strip() for line in lines) <= len(lines) / 3
    rows = [line.split() for line in lines]
    if labelled or not rows:
        return _most([len(row) == len(rows[-1]) > 1 for row in rows])
    if len({len(row) for row in rows[:-1]}) > 1:
        return False
    has_gaps = "\n\n" in "\n".join(line.strip() for line in top).strip()
    are_tags = len(rows[0]) > 1 and all(ENTITY_TAG.fullmatch(row[-1]) for row in rows[:-1] or rows)
    return are_tags or (has_gaps and (len(rows[0]) == 1 or len({row[-1] for row in rows}) <= len(rows) / 2))
