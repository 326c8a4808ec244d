"""The names that a run uses in its folder, and how Maskwright tells its own files there from a user's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

from pipeline.errors import InputError
from pipeline.io.paths import children, files_under, is_link, is_remote, is_taken, read_range, remove, remove_if_empty
from pipeline.io.storage import not_ours

KEY = "[0-9a-f]{32}"  # A hash or a random number of ours, in a file's name.
CHECKPOINT_FILE = re.compile(r"checkpoint\.json|part-\d{5,}\.safetensors")
CHECKPOINT_FORMAT_VERSION = 2
STEP_FOLDER = re.compile(r"step-\d{8,}")
MANIFEST_PARTS = "manifest-parts"  # In `data`: the index and the records of the shards.
MOVES_LOG = "moves.log"  # In `logs`: each `output` that the run's config took on after a move.
LEASE_LOG_ROOT_KEY = "desk"  # The key under which stored leases have their holder's `log_root`.

_HEAD_SIZE = 4096
_MARKER, _ANY = rb'\{\s*"format_version":', b""
_BLANK = rb"\Z|\0"  # A full disk leaves an empty file, and a machine's crash one of zeros.
# The files that a run overwrites, appends to or removes by their names, each with the way in which it begins.
# The rest have a `KEY` in their names, or are checked against their folder's marker before they are replaced.
_FILES = {
    "": {
        r"config\.yaml": rb"(?s).*format_version:",
        r"metrics\.jsonl": rb'\{"step": [^}]*("skipped_steps"|\Z)',
        r"(scores|evals)\.json": _MARKER,
    },
    "data": {
        r"manifest\.json": _ANY,  # It is always read first, and one that is not ours counts as damaged.
        r"(word-vectors|expansion)\.json": _MARKER,
        r"(word-vectors|expansion)\.arrow": rb"ARROW1",
    },
    "checkpoints": {r"rollbacks\.json": _MARKER},
    "logs": {
        r"lock": rb" \(process \d+ on ",
        r"journal\.jsonl": rb'(.*\n)?\{"time": [\d.]+, "kind": ',
        r"progress\.(json|new)": rb'\{"task": ',
        r"bad-records\.jsonl": rb'\{"file": ?',
        r"dropped-documents\.jsonl": rb'\{"reason": ?',
        r"(submission|wandb-offline|wandb-deleted)\.json": _MARKER,
        r"wandb-\w+\.lock": rb"\Z",
        r"(job|moves|preprocess|wandb|(rank|node|dask)-\d+)\.log|job\.out|submitted\.txt": _ANY,
        r"invitation-[\w,-]+\.json": rb'\{"addresses": ',
    },
}
_FOLDERS = ("tokenizer", "initial", "checkpoints", "export", "eval-corpora", "logs/wandb")
# A project often has such folders already, and may keep them.
_SHARED_FOLDERS = ("data", f"data/{MANIFEST_PARTS}", "logs", ".scratch")
_SCRATCH_ENTRY, _SCRATCH_FOLDERS = re.compile(rf"[a-z-]+-{KEY}"), ("chunks", "samples", "counts", "word-counts")


def has_run(root: Path) -> bool:
    """Returns whether a job has taken this folder. A config alone does not show that, as people copy it."""
    return _begins_as_ours(root, "config.yaml") and (
        _begins_as_ours(root, "logs/lock")
        or _begins_as_ours(root, "logs/journal.jsonl")
        or _has_lease(root)
        or any(_begins_with(marker, _MARKER) for marker in markers_of(root))
    )


def markers_of(root: Path) -> list[Path]:
    """Returns the paths at which a run's manifest and its checkpoints' markers would be."""
    steps = [folder for folder in children(root / "checkpoints") if STEP_FOLDER.fullmatch(folder.name)]
    return [root / "data" / "manifest.json", *(folder / "checkpoint.json" for folder in steps)]


def check_run_folder(root: Path, config: str | None = None) -> None:
    """Refuses a folder in which a run would change a file of the user's. `config` is about to be written there."""
    if has_run(root) or _is_cleared_run(root):
        for path, beginning in _named_files(root):
            if beginning == _ANY and is_remote(path):  # It can be no link or folder, and each look is a request.
                continue
            # A live job replaces and removes some of them.
            if not _begins_with(path, beginning + b"|" + _BLANK) and is_taken(path):
                raise not_ours(path)
        return
    taken = [path for path, _ in _named_files(root)] + scratch_entries(root / ".scratch")
    taken += [root / name for name in _FOLDERS if is_taken(root / name)]
    taken += [root / name for name in _SHARED_FOLDERS if is_taken(root / name) and not (root / name).is_dir()]
    if not _has_lease(root):
        taken += children(root / "logs" / "lease")
    # A command that was refused leaves its lock, and a user who starts a run over may leave its config.
    lock = root / "logs" / "lock"
    left = [lock] if _begins_as_ours(root, "logs/lock") or _begins_with(lock, _BLANK) else []
    if _begins_as_ours(root, "config.yaml") and (root / "config.yaml").read_bytes() == (config or "").encode():
        left.append(root / "config.yaml")
    if name := next((path.relative_to(root) for path in taken if path not in left), None):
        raise InputError(f"{root} is not a run folder, yet it holds {name}. Choose another output, or move that away.")


def checkpoint_files(checkpoints: Path) -> dict[str, list[str]]:
    """Returns the names of our files in each step's folder, oldest first. A folder that has none is the user's."""
    found: dict[str, list[str]] = {}
    for path in sorted(files_under(checkpoints)):
        step, _, name = path.partition("/")
        is_ours = name == "checkpoint.json" or (CHECKPOINT_FILE.fullmatch(name) and not is_link(checkpoints / path))
        if is_ours and STEP_FOLDER.fullmatch(step):
            found.setdefault(step, []).append(name)
    return found


def scratch_entries(scratch: Path) -> list[Path]:
    """Returns the files and folders that jobs have left in a run's scratch folder."""
    inner = [path for name in _SCRATCH_FOLDERS for path in children(scratch / name)]
    entries = [path for path in inner if re.match(rf"\.?{KEY}", path.name)]
    return entries + [path for path in children(scratch) if _SCRATCH_ENTRY.fullmatch(path.name)]


def remove_scratch(scratch: Path) -> None:
    """Removes what jobs have left in a scratch folder, and the folder if nothing else is in it."""
    for path in scratch_entries(scratch):
        remove(path)
    for folder in (*(scratch / name for name in _SCRATCH_FOLDERS), scratch):
        remove_if_empty(folder)


def _named_files(root: Path) -> Iterator[tuple[Path, bytes]]:
    """What is there under the names in `_FILES`, each with the way in which our file begins."""
    for folder, beginnings in _FILES.items():
        for path in children(root / folder if folder else root):
            yield from ((path, beginning) for name, beginning in beginnings.items() if re.fullmatch(name, path.name))


def _is_cleared_run(root: Path) -> bool:
    """Whether it holds what is left of a run whose data, checkpoints and logs were removed, to start it over."""
    return _begins_as_ours(root, "config.yaml") and (
        _begins_with(root / "tokenizer" / "marker.json", _MARKER) or _begins_as_ours(root, "metrics.jsonl")
    )


def _has_lease(root: Path) -> bool:
    beginning = rf'\{{"host": .*"{LEASE_LOG_ROOT_KEY}": '.encode()
    return any(_begins_with(path, beginning) for path in children(root / "logs" / "lease"))


def _begins_as_ours(root: Path, name: str) -> bool:
    folder, _, file = name.rpartition("/")
    return _begins_with(root / name, next(one for key, one in _FILES[folder].items() if re.fullmatch(key, file)))


def _begins_with(path: Path, pattern: bytes) -> bool:
    """Maskwright makes no links, and would write through one to somebody else's file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not is_link(path) and S_ISREG((found := path.stat()).st_mode):
            return bool(re.match(pattern, read_range(path, 0, min(found.st_size, _HEAD_SIZE))))
    return False
