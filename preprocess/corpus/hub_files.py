"""Listing the files of a dataset on the hub: those of a path in it, or of a configuration and a split."""

import glob
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

from pipeline.config.source import Source
from pipeline.errors import InputError
from pipeline.hub.datasets import Address, configs_of, files_in, pinned
from preprocess.corpus.file_names import ANY_SPLIT, DESCRIPTION, SPLITS, TEST, TRAIN, VALIDATION
from preprocess.corpus.splits import split_by_name
from preprocess.readers.files import InputFile, object_version
from preprocess.readers.listing import matches

_MOST_NAMED = 20
_KINDS = (VALIDATION, TEST, TRAIN)


def hub_files(source: Source, key: str) -> list[InputFile]:
    """Lists the files that an `hf://` source names, in order. Each one's location has the commit."""
    address = Address.of(pinned(source.path))
    config = {} if address.path else _chosen_config(address, key)
    folder = config.get("data_dir") or address.path
    files: dict[str, InputFile] = {}
    if patterns := _patterns(config):
        if address.split and address.split not in patterns:
            raise InputError(f"{key}: {address.repository} has no split `{address.split}`. It has {_named(patterns)}.")
        for split in [address.split] if address.split else sorted(patterns, key=_precedence):
            for pattern in patterns[split]:
                found = list(_matching(address, posixpath.join(folder, pattern), source, key))
                if not (found or glob.has_magic(pattern)):
                    raise InputError(f"{key}: {address.repository} lacks {pattern}, which its card lists. Give a path.")
                for file in found:
                    if not DESCRIPTION.search(file.name) and files.setdefault(file.real, file).split is None:
                        files[file.real] = replace(file, split=split)
        if key == "corpus":
            files = _without_held_out_in_training(files, address, folder, patterns)
    else:
        for file in _matching(address, folder, source, key):
            if not address.split or _is_named_after(address.split, file):
                files[file.real] = replace(file, split=address.split)
    return sorted(files.values(), key=lambda file: file.name.replace("/", "\0"))


def _chosen_config(address: Address, key: str) -> dict[str, Any]:
    """The one that is named, or else the default or the only one. A card that declares none has one of all files."""
    configs = {str(config.get("config_name", "default")): config for config in configs_of(address)} or {"default": {}}
    defaults = [name for name, config in configs.items() if config.get("default") or name == "default"]
    name = address.config or next(iter(defaults if len(configs) > 1 else configs), None)
    if name not in configs:
        lack = f"no configuration `{name}`" if name else "no default configuration"
        raise InputError(f"{key}: {address.repository} has {lack}. Add ?config=NAME, with one of {_named(configs)}.")
    return configs[name]


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    """The globs of each split. Those that are given with no split are for training."""
    patterns: dict[str, list[str]] = {}
    for item in _as_list(config.get("data_files") or []):
        splits = {"train": item}
        if isinstance(item, dict):
            splits = {item["split"]: item.get("path", [])} if "split" in item else item
        for split, paths in splits.items():
            patterns.setdefault(str(split), []).extend(map(str, _as_list(paths)))
    return patterns


def _kind_of(split: str) -> str | None:
    """By the words of its name, so that `test_sft` is for testing."""
    words = re.split("[^a-z]+", split.lower())
    return next((kind for kind in _KINDS if any(re.fullmatch(SPLITS[kind], word) for word in words)), None)


def _precedence(split: str) -> tuple[int, bool]:
    """A file that several splits list goes to the first in this order, in which `train` is before `train_small`."""
    return [*_KINDS, None].index(_kind_of(split)), not re.fullmatch(ANY_SPLIT, split)


def _without_held_out_in_training(
    files: dict[str, InputFile], address: Address, folder: str, patterns: dict[str, list[str]]
) -> dict[str, InputFile]:
    """A card's glob for training may also match the files that it holds out, as `data/*` does `data/test.csv`."""
    training = {split for split in patterns if _kind_of(split) == TRAIN and address.split in (None, split)}
    held_out = [
        _parts(posixpath.join(folder, pattern))
        for split in patterns
        if _kind_of(split) in (VALIDATION, TEST)
        for pattern in patterns[split]
    ]
    kept = {
        url: file
        for url, file in files.items()
        if not (file.split in training and any(_is_listed(file.name.split("/"), parts) for parts in held_out))
    }
    if files and training and not any(file.split in training for file in kept.values()):
        raise InputError(
            f"corpus: {address.repository} has no file for training that its card does not list also for validation "
            "or testing. Give the path of the files to train on."
        )
    return kept


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matching(address: Address, pattern: str, source: Source, key: str) -> Iterator[InputFile]:
    """One listing of the folder in which the pattern starts. Names are from there, unless a card gave the pattern."""
    parts = _parts(pattern)
    fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
    for path, entry in files_in(address, "/".join(fixed)).items():
        if (matches if address.path else _is_listed)(names := path.split("/"), parts):
            url = f"hf://{address.root}/{path}"
            name = ("/".join(names[len(fixed) :]) or names[-1]) if address.path else path
            yield InputFile(url, url, name, entry["size"], object_version(entry), source, key)


def _parts(pattern: str) -> list[str]:
    return [part for part in pattern.split("/") if part not in ("", ".")]


def _is_listed(names: list[str], parts: list[str]) -> bool:
    """A card's glob must match the file itself, as in `datasets`: `data/*` leaves out `data/test/a.jsonl`."""
    if not (is_matched := matches(names, parts)) or not any(map(glob.has_magic, parts)):
        return is_matched
    return fnmatchcase(names[-1], parts[-1]) if "**" in parts else len(names) == len(parts)


def _is_named_after(split: str, file: InputFile) -> bool:
    """`train_test/test.csv` mentions two splits, and belongs to one."""
    kind = next((kind for kind, words in SPLITS.items() if split in words.split("|")), None)
    if kind and split_by_name(file) not in (None, kind):
        return False
    words = SPLITS[kind] if kind else re.escape(split)
    return bool(re.search(rf"(?i)(?<![a-z])(?:{words})(?![a-z])", file.name))


def _named(names: dict[str, Any]) -> str:
    others = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[:_MOST_NAMED]) + others
