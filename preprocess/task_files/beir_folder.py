"""Finding the judgements, queries and corpus of a retrieval task, as BEIR and the hub lay them out."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from pipeline.config.evals import DATA_FILE
from pipeline.config.path_keys import absolute
from pipeline.errors import InputError
from pipeline.io.paths import children, place
from preprocess.readers.files import file_at
from preprocess.task_files.sheet import quoted

_SHARD = re.compile(r"-\d+-of-(\d+)(-[0-9a-f]+)?(?=\.)")
_LAYOUT = "BEIR's layout is a folder with corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."

_Sets = dict[str, list[Path]]  # A file, or all the shards of one, by the name without a shard's number.


class BeirFiles(NamedTuple):
    """The files of one split of a retrieval task. Each of the three may be in shards."""

    qrels: list[str]
    queries: list[str]
    corpus: list[str]


def find_beir_files(valid_file: str) -> BeirFiles:
    """Returns the files that go with `valid_file`, which is a split's judgements or a folder that has one split."""
    path = place(absolute("valid_file", valid_file))
    if path.is_dir():
        root = path.parent if path.name == "qrels" else path
        splits = _sets_of(root, "qrels") or _sets_in(root / "data")
        if not splits:
            raise InputError(f"{root} has no qrels. {_LAYOUT}")
        qrels, *others = splits.values()
        if others:
            raise InputError(
                f"{root} has several files of judgements: {quoted(list(splits))}. "
                f"Name the one to score, as in valid_file={qrels[0]}."
            )
    else:
        file_at(valid_file)  # Refuses one that is not there.
        qrels = _sets_in(path.parent).get(_SHARD.sub("", path.name), [path])
        root = path.parent.parent if path.parent.name in ("qrels", "data") else path.parent
        root = path.parent if _sets_of(path.parent, "corpus") else root
    split = _stem(qrels[0].name)
    return BeirFiles(_whole(qrels), _whole(_the(root, "queries", split)), _whole(_the(root, "corpus", split)))


def _stem(name: str) -> str:
    return DATA_FILE.sub("", _SHARD.sub("", name))


def _sets_in(folder: Path) -> _Sets:
    sets: _Sets = defaultdict(list)
    for path in children(folder):
        if DATA_FILE.search(path.name) and not path.name.startswith("."):
            sets[_SHARD.sub("", path.name)].append(path)
    return dict(sets)


def _sets_of(root: Path, name: str) -> _Sets:
    """Those that have this name, or lie in a folder that has."""
    named = {key: paths for key, paths in _sets_in(root).items() if _stem(key) == name}
    return named | {f"{name}/{key}": paths for key, paths in _sets_in(root / name).items()}


def _the(root: Path, name: str, split: str) -> list[Path]:
    """On the hub, each split may have queries and a corpus of its own."""
    if not (sets := _sets_of(root, name)):
        raise InputError(f"{root} has no {name}.jsonl, nor {name} in another form. {_LAYOUT}")
    chosen, *others = [paths for key, paths in sets.items() if _stem(key) == f"{name}/{split}"] or sets.values()
    if others:
        raise InputError(
            f"{root} has several files that may be the {name}: {quoted(list(sets))}. "
            f"Keep one, or if they are its shards, name them like {name}-00000-of-00002.jsonl."
        )
    return chosen


def _whole(shards: list[Path]) -> list[str]:
    """A download that was cut short would make the task easier."""
    for path in shards:
        count = int(found[1]) if (found := _SHARD.search(path.name)) else 1
        if count != len(shards):
            raise InputError(
                f"{path} is one of {count} by its name, but there are {len(shards)} such files. "
                "Copy those that are missing, or remove those of another version."
            )
    return list(map(str, shards))
