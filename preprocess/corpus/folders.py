"""What the names in a folder say: that it is a source tree, or a dataset with splits and a card."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.io.nested import parse_json
from pipeline.io.paths import place
from preprocess.readers.files import Context, InputFile, files_of, real_name
from preprocess.readers.head import BY_SUFFIX

TRAIN, VALIDATION, TEST, CARD = "training split", "validation split", "test split", "description"
MARKUP = frozenset("md markdown mdx rmd qmd rst adoc asciidoc org tex".split())  # noqa: SIM905
_CODE = frozenset(
    "asm bash bat bzl c cc cfg cjs clj cmake cpp css cu cuh cxx dart erl ex exs f90 go gradle groovy h hcl hh hpp hs "  # noqa: SIM905
    "ini ipynb java jl js jsx kt kts lean less lisp lua m mjs mk mm nim nix php pm proto ps1 pxd py pyi pyx r rb rkt "
    "rs s scala scm scss sh sol sql svelte swift tcl tf toml ts tsx v vb vhd vim vue yaml yml zig zsh".split()
)
# A large file with one of these is text in Czech, Greek, Malayalam, Polish or Swedish.
_CODE_OR_LANGUAGE, _LARGEST_SUCH_CODE = ("cs", "el", "ml", "pl", "sv"), 200_000
# So many plain-text files, this small on average, are a document each.
_MANY_FILES, _SMALL_FILE = 50, 100_000
# What Spark, Hadoop, Python and `datasets` leave beside the files that matter.
_BOOKKEEPING = re.compile(r"(^|/)(_SUCCESS$|_(common_)?metadata$|__pycache__/|dataset_dict\.json$)")
_DESCRIPTION = re.compile(r"(?i)(^|/)((readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json)$")
_SPLITS = {TRAIN: "train|training", VALIDATION: "validation|valid|val|dev", TEST: "test|testing|eval|evaluation"}
_ANY_SPLIT = "|".join(f"({words})" for words in _SPLITS.values())
_NAMED_AFTER = re.compile(rf"(?i)(?:split=)?(?:{_ANY_SPLIT})(?:[-_]?(?:set|data))?(?:[-_]?\d[-\w]*)?(?:\..*)?")
_MENTION = re.compile(rf"(?i)(?<![a-z])(?:{_ANY_SPLIT})(?:set)?(?![a-z])")


def is_code(file: InputFile) -> bool:
    name = file.name.rpartition("/")[2]
    if file.suffix in _CODE_OR_LANGUAGE:
        return file.size <= _LARGEST_SUCH_CODE and not _NAMED_AFTER.fullmatch(name)
    return file.suffix in _CODE or name in ("Makefile", "Dockerfile", "CMakeLists.txt")


def list_files(sources: Sequence[Source], key: str, excluded: Sequence[Path] = ()) -> list[InputFile]:
    """Every file of `sources`, leaving out hidden ones in folders and all under `excluded`."""
    files: dict[str, InputFile] = {}
    ours = tuple(f"{real_name(path)}/" for path in excluded)
    for source in sources:
        if not (found := _without_bookkeeping(files_of(source, key, ours))):
            is_ours = f"{real_name(place(source.path))}/".startswith(ours)
            where = " outside the run's own folders" if is_ours else ""
            raise InputError(f"{key}: no files{where} match {source.path}. Check the path.")
        if not any(file.size for file in found):
            raise InputError(f"{found[0].location} is empty. Check the path.")
        context = _context_of(found)
        for file in found if context == Context() else (replace(file, context=context) for file in found):
            if files.setdefault(file.real, file) is not file:
                raise InputError(f"{key} names {file.location} twice, which would double its text. Give it once.")
    return list(files.values())


def _context_of(files: list[InputFile]) -> Context:
    if files[0].source.reading.keys() - {"encoding", "control_tokens", "format", "layout"}:
        return Context()
    code = [file.size for file in files if is_code(file)]
    others = [file for file in files if not (file.suffix in MARKUP or _DESCRIPTION.search(file.name))]
    # A few scripts beside their data are no source tree. A project has small JSON and text files of its own.
    data = [file for file in others if _is_data(file) or (file.size > 10 * _SMALL_FILE and not is_code(file))]
    is_dataset = any(_NAMED_AFTER.fullmatch(file.name.removeprefix("data/")) for file in data)
    texts = sum(file.size for file in data if file.suffix in (*BY_SUFFIX, "txt", ""))
    if len(code) > max(1, len(others) / 2) and sum(code) > texts and not is_dataset:
        return Context("source tree")
    is_small = len(files) >= _MANY_FILES and sum(file.size for file in files) < _SMALL_FILE * len(files)
    return Context("small texts" if is_small else "data")


def _without_bookkeeping(files: list[InputFile]) -> list[InputFile]:
    """A folder that `datasets` saved also holds descriptions, and caches that repeat its rows."""
    saved: dict[str, set[str]] = {}
    for file in files:
        if file.location.endswith("/state.json") and file.size < 2**24:
            folder = file.location.rpartition("/")[0]
            with suppress(ValueError, KeyError, TypeError):
                saved[folder] = {
                    f"{folder}/{one['filename']}" for one in parse_json(file.path.read_bytes())["_data_files"]
                }
    listed = set().union(*saved.values())
    if missing := listed and listed - {file.location for file in files}:
        raise InputError(f"{min(missing)} is missing, though the dataset's state.json lists it. Copy the folder again.")
    return [
        file
        for file in files
        if file.location in listed or not (file.location.rpartition("/")[0] in saved or _BOOKKEEPING.search(file.name))
    ]


def _is_data(file: InputFile) -> bool:
    return file.suffix in BY_SUFFIX and file.suffix != "json"


def by_split(files: list[InputFile]) -> dict[str, list[InputFile]]:
    """One source's files, under TRAIN, VALIDATION, TEST or CARD. Those that name no split are for training."""
    if files[0].context.folder == "source tree" or len(files) == 1:
        return {TRAIN: files}
    scripts = [file for file in files if file.suffix == "py"]
    cards = {file.name for file in files if _DESCRIPTION.search(file.name)}
    if len(scripts) <= 3:
        cards |= {file.name for file in scripts if "/" not in file.name}
    data = [file for file in files if file.name not in cards]
    skeletons = Counter(_skeleton(name) for name in {re.sub(r"\d", "", file.name) for file in data})
    splits = defaultdict(list, {CARD: [file for file in files if file.name in cards]} if cards else {})
    named = [_split_of(file, skeletons) for file in data]
    for file, split in zip(data, named, strict=True):
        splits[split or TRAIN].append(file)
    # Among notes and code, `README.md` and `dev/testing.md` are pages like the others.
    is_written = all(file.suffix in MARKUP or is_code(file) for file in data)
    if is_written and TRAIN not in named:
        return {TRAIN: files}
    return dict(splits)


def _skeleton(name: str) -> str:
    """What the files of a dataset's splits have in common."""
    return re.sub(r"[\W\d_]+", "", _MENTION.sub("", name))


def _split_of(file: InputFile, skeletons: Counter[str]) -> str | None:
    """By the innermost name that is a split's, or has one among its words.

    `test-drive.txt` is an article, so such a word needs a data file, or another file that differs by just that.
    """
    if is_code(file) or not re.search(_ANY_SPLIT, file.name, re.IGNORECASE):
        return None
    has_sibling, found = skeletons[_skeleton(file.name)] > 1, None
    for name in reversed(file.name.split("/")):
        mention = _MENTION.search(name)
        is_plain = mention and _is_data(file) and mention[0].lower() in ("train", "validation", "test")
        found = found or _NAMED_AFTER.fullmatch(name) or (mention if has_sibling or is_plain else None)
    return list(_SPLITS)[found.lastindex - 1] if found and found.lastindex else None
