"""The checkpoints of a run, on disk. Finding and checking them needs no torch."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import ClassVar, Self

from pydantic import field_validator

from pipeline.config.schema import Config
from pipeline.errors import DamagedError, InputError
from pipeline.io.paths import (
    children,
    files_under,
    is_link,
    is_remote,
    is_taken,
    move_file,
    remove,
    remove_files,
    remove_if_empty,
)
from pipeline.io.storage import Marker, StoredFile, flush, not_ours, temporary_for
from pipeline.run import events
from pipeline.run.files import CHECKPOINT_FILE, CHECKPOINT_FORMAT_VERSION, checkpoint_files
from pipeline.run.folder import RunFolder
from pipeline.run.growing_files import upload_growing
from training.distributed.parallel_config import ParallelConfig
from training.progress import Progress

MARKER_NAME = "checkpoint.json"
_UNFINISHED = r"\.step-\d{8,}\.(unfinished|[0-9a-f]{8}\.tmp)"  # A save's, or a fork's copy's.


class DamagedCheckpoint(DamagedError):
    """A checkpoint has proved damaged as it was read, and the one before it may serve."""


class CheckpointMarker(Marker):
    """The contents of checkpoint.json: a checkpoint's config, progress and files."""

    FORMAT_VERSION: ClassVar[int] = CHECKPOINT_FORMAT_VERSION

    config: Config
    data: str  # the manifest's fingerprint
    data_format: int = 1  # as in the manifest, so that data which is gone is made again in the same way
    tokenizer: str  # as in the manifest
    layout: ParallelConfig
    progress: Progress
    valid_loss: float | None = None  # if this step was validated
    files: list[StoredFile]
    headers: dict[str, str] = {}  # noqa: RUF012  The hash of each part's header. A part without one is checked whole.
    tensors: dict[str, tuple[int, ...]] = {}  # noqa: RUF012  Their whole shapes.

    @field_validator("progress", mode="before")
    @classmethod
    def _name_the_draws(cls, progress: object) -> object:
        """A run whose checkpoints do not say has drawn whole dropout masks, and reads in version 1 of the order."""
        if not isinstance(progress, dict):
            return progress
        bookmarks = [{"phase": phase, "version": 1} for phase in range(progress.get("phase", 0) + 1)]
        return {"dropout": "drawn", "bookmarks": bookmarks} | progress


@dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint, as its folder and its marker."""

    folder: Path
    marker: CheckpointMarker
    # The parts that are known to be sound, each with the place of those bytes: for object storage, a local copy.
    checked: dict[str, Path] = field(default_factory=dict, compare=False)

    @classmethod
    def open(cls, folder: Path, verify: bool = True) -> Self:
        """Reads a checkpoint's marker, and with `verify` checks all of its files. What is read is checked anyway."""
        checkpoint = cls(folder, CheckpointMarker.load(folder / MARKER_NAME))
        if verify:
            for file in checkpoint.marker.files:
                checkpoint.check(file)
        return checkpoint

    def check(self, file: StoredFile) -> None:
        """Checks one whole part against its hash."""
        if file.path not in self.checked:
            try:
                self.checked[file.path] = file.checked(self.folder)
            except DamagedError as error:
                raise DamagedCheckpoint(*error.args) from None

    def check_sizes(self) -> None:
        """Checks that no part is missing or cut short, which takes no reading."""
        listing = files_under(self.folder)
        for file in self.marker.files:
            if not file.is_among(listing):
                fault = "damaged: its size is not the one recorded" if file.path in listing else "missing"
                raise DamagedCheckpoint(f"{self.folder / file.path} is {fault}.")

    def read(self, file: StoredFile, read: Callable[[Path], bytes]) -> bytes:
        """Returns what `read` takes from a part, or from its local copy while the cache keeps that."""
        if copy := self.checked.get(file.path):
            with suppress(FileNotFoundError):
                return read(copy)
        try:
            return read(self.folder / file.path)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{self.folder / file.path} is missing.") from None

    @property
    def step(self) -> int:
        return self.marker.progress.step

    def local_path(self, file: StoredFile) -> Path:
        """Returns a local path to one of its files, which is downloaded if it is in object storage."""
        return file.checked(self.folder) if is_remote(self.folder) else self.folder / file.path


def step_folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:08d}"


def saved_folders(run: RunFolder) -> list[Path]:
    """Returns the checkpoints' folders, oldest first.

    A save in progress has another name, or in object storage, no marker yet.
    """
    files = checkpoint_files(run.checkpoints)
    return [run.checkpoints / step for step, names in files.items() if MARKER_NAME in names or not is_remote(run.root)]


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def listed_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Returns the checkpoints whose markers can be read, oldest first, without verifying their files."""
    found = []
    for folder in saved_folders(run):
        with suppress(DamagedError):
            found.append(Checkpoint.open(folder, verify=False))
    return found


def chosen_checkpoint(run: RunFolder, step: int | None, verify: bool = True) -> Checkpoint:
    """Returns the checkpoint of `step`, or else the newest sound one, or with early stopping the best."""
    if step is not None and step_folder(run, step) not in saved_folders(run):
        kept = ", ".join(str(step_of(folder)) for folder in saved_folders(run)) or "none"
        raise InputError(f"{run.checkpoints} has no checkpoint of step {step}. Choose one that it keeps: {kept}.")
    if step is not None:
        return Checkpoint.open(step_folder(run, step), verify)
    checkpoint = latest_checkpoint(run, verify=verify)
    if checkpoint is None:
        raise InputError(f"{run.root} has no checkpoint yet. Train it with `maskwright train {run.config}`.")
    best = checkpoint.marker.progress.best_step
    return checkpoint if best in (None, checkpoint.step) else chosen_checkpoint(run, best, verify)


def latest_checkpoint(run: RunFolder, at_most: float = float("inf"), verify: bool = True) -> Checkpoint | None:
    """Returns the newest sound checkpoint up to step `at_most`. Without `verify`, it goes by the files' sizes alone.

    If there are only damaged ones, that is an error: a run never starts over silently.
    """
    folders = [folder for folder in saved_folders(run) if step_of(folder) <= at_most]
    for folder in reversed(folders):
        try:
            checkpoint = Checkpoint.open(folder, verify)
            checkpoint.check_sizes()
            return checkpoint
        except DamagedError as error:
            pass_over(error)
    if folders:
        raise all_damaged(run, step_of(folders[-1]))
    return None


def pass_over(damage: DamagedError) -> None:
    """Tells the user that a checkpoint is not used, and why."""
    events.notice(f"{damage} Passing over this checkpoint.")


def all_damaged(run: RunFolder, step: int) -> DamagedError:
    """Returns the error for a run that has no sound checkpoint up to `step`."""
    return DamagedError(
        f"Every checkpoint in {run.checkpoints}, up to step {step}, is damaged. Restore one, or choose a new output."
    )


def unfinished_folder(folder: Path) -> Path:
    """Returns where a checkpoint's files lie while they are written or removed."""
    return folder if is_remote(folder) else folder.with_name(f".{folder.name}.unfinished")


def finish(run: RunFolder, marker: CheckpointMarker) -> None:
    """Makes a checkpoint of the parts that are written. No row of metrics before it will be written again."""
    folder = step_folder(run, marker.progress.step)
    if is_remote(folder):
        upload_growing(run.metrics, run.published().metrics)
        marker.save(folder / MARKER_NAME)
        return
    flush(run.metrics)
    flush(run.journal)
    marker.save(unfinished_folder(folder) / MARKER_NAME)
    _move(unfinished_folder(folder), folder)
    flush(run.checkpoints)


def discard(folder: Path) -> None:
    """Deletes a checkpoint, in two steps, so that a kill in mid-removal leaves nothing that looks like one."""
    if is_remote(folder):
        remove(folder / MARKER_NAME)
    else:
        _move(folder, unfinished_folder(folder))
    _remove(unfinished_folder(folder))


def remove_unfinished(run: RunFolder) -> None:
    """Deletes what interrupted saves have left."""
    if is_remote(run.root):
        left = [step for step, names in checkpoint_files(run.checkpoints).items() if MARKER_NAME not in names]
    else:
        left = [one.name for one in children(run.checkpoints) if re.fullmatch(_UNFINISHED, one.name)]
    for name in left:
        _remove(run.checkpoints / name)


def set_aside_after(run: RunFolder, step: int) -> None:
    """Renames the checkpoints that were passed over as damaged, so that none of them counts as kept."""
    for folder in (folder for folder in saved_folders(run) if step_of(folder) > step):
        names = (f"damaged-{folder.name}" + (f"-{number}" if number > 1 else "") for number in count(1))
        _move(folder, renamed := next(path for path in map(folder.with_name, names) if not is_taken(path)))
        events.notice(f"The damaged checkpoint is now {renamed}, which you may remove.")


def _own_files(folder: Path) -> list[Path]:
    """The marker comes last. Whatever else a user has put into a checkpoint's folder stays where it is."""
    named = [folder / name for name in files_under(folder) if CHECKPOINT_FILE.fullmatch(temporary_for(name) or name)]
    return [path for path in sorted(named, key=str, reverse=True) if not (is_link(path) or is_link(folder))]


def _move(source: Path, target: Path) -> None:
    """At once, unless a user's files are in either folder, or they are in object storage."""
    files = _own_files(source)
    if not (is_remote(source) or is_taken(target)) and len(files) == len(children(source)):
        source.rename(target)
        return
    if is_link(target) or target.is_file():
        raise not_ours(target)
    if taken := next(filter(is_taken, (target / file.name for file in files)), None):
        raise not_ours(taken)
    for file in files:
        move_file(file, target / file.name)
    remove_if_empty(source)


def _remove(folder: Path) -> None:
    remove_files(folder, [file.name for file in _own_files(folder)])
    remove_if_empty(folder)
