"""Checkpoints by parameter name, in fp32, which any number of processes and any ZeRO stage can load."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch.distributed as dist
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from pipeline import events
from pipeline.config.schema import Config
from pipeline.errors import DamagedError
from pipeline.run_folder import RunFolder
from pipeline.storage import Marker, StoredFile, staged
from training.layout import Layout
from training.schedule import Horizon

MARKER_NAME = "checkpoint.json"


class Progress(BaseModel):
    """All of a run's state besides its tensors. Data order and dropout follow from `step`."""

    horizons: list[Horizon]
    step: int = 0
    phase: int = 0  # of the last step
    tokens: int = 0
    skipped_steps: int = 0  # Their gradient was not finite.
    loss_scale: float = 2.0**16  # Used in fp16 only.
    steps_since_skip: int = 0


class CheckpointMarker(Marker):
    config: Config
    data: str  # the manifest's fingerprint
    tokenizer: str  # as in the manifest
    layout: Layout
    progress: Progress
    files: list[StoredFile]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    marker: CheckpointMarker

    @classmethod
    def open(cls, folder: Path, verify: bool = True) -> Self:
        marker = CheckpointMarker.load(folder / MARKER_NAME)
        for file in marker.files if verify else ():
            file.checked(folder)
        return cls(folder, marker)

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Callable[[], Tensor]]]:
        """Reads one tensor at a time, by a name such as `weight/head_dense.bias` or `exp_avg/head_dense.bias`."""
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(self.folder / file.path, "pt")) for file in self.marker.files]
            yield {name: partial(file.get_tensor, name) for file in files for name in file.keys()}  # noqa: SIM118

    def load_weights(self, model: nn.Module) -> None:
        with self.tensors() as readers:
            for name, weight in model.state_dict().items():
                weight.copy_(readers[f"weight/{name}"]())


def step_folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:08d}"


def saved_folders(run: RunFolder) -> list[Path]:
    """Oldest first. A save in progress has another name."""
    return sorted(path for path in run.checkpoints.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))


def latest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The newest sound one. If there are only damaged ones, that is an error: a run never starts over silently."""
    folders = saved_folders(run)
    for folder in reversed(folders):
        try:
            return Checkpoint.open(folder)
        except DamagedError as error:
            events.notice(f"{error} Passing over this checkpoint.")
    if folders:
        raise DamagedError(f"Every checkpoint in {run.checkpoints} is damaged. Restore one, or choose a new output.")
    return None


def save_checkpoint(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], own: dict[str, Tensor], marker: CheckpointMarker
) -> None:
    """Called on all processes. Each is shown all of `tensors` and writes its share of them, and its `own`."""
    rank, processes = dist.get_rank(), dist.get_world_size()
    loads = [0] * processes
    mine = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in own.items()}
    for name, tensor in tensors:
        writer = loads.index(min(loads))
        loads[writer] += tensor.numel()
        if writer == rank:
            mine[name] = tensor.detach().to("cpu", copy=True)
    unfinished = folder.with_name(".unfinished")
    if rank == 0:
        shutil.rmtree(unfinished, ignore_errors=True)
    dist.barrier()
    name = f"part-{rank:05d}.safetensors"
    with staged(unfinished / name) as temporary:
        save_file(mine, temporary)
    files: list[StoredFile | None] = [None] * processes
    dist.all_gather_object(files, StoredFile.describe(unfinished, name))
    if rank == 0:
        marker.model_copy(update={"files": files}).save(unfinished / MARKER_NAME)
        if folder.exists():  # A damaged one, which this run has passed over.
            _discard(folder)
        unfinished.rename(folder)


def prune(run: RunFolder, newest: Path, keep: int) -> None:
    """Keeps `keep` checkpoints up to `newest`; any beyond it were passed over as damaged and do not count."""
    for folder in [folder for folder in saved_folders(run) if folder <= newest][:-keep]:
        _discard(folder)


def _discard(folder: Path) -> None:
    # Renamed first, so that a kill in mid-removal leaves nothing that looks like a checkpoint.
    discarded = folder.with_name(".discarded")
    shutil.rmtree(discarded, ignore_errors=True)
    shutil.rmtree(folder.rename(discarded))
