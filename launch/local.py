"""The processes of each stage, on this machine."""

import json
import os
import socket
import tempfile
from pathlib import Path

from launch.supervisor import Child, supervise
from launch.watchers import HangWatch, StopRelay
from pipeline.hardware import count_cores
from pipeline.run_folder import RunFolder
from training.layout import Layout

# glibc would hand each large array back to the kernel and fault it in again, which can double a CPU step's time.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


def preprocess_locally(run: RunFolder) -> None:
    environment = _unless_set(ALLOCATOR_SETTINGS | {"OMP_NUM_THREADS": "1"})
    driver = Child("Preprocessing", run.logs / "preprocess.log", ["preprocess.prepare", str(run.root)], environment)
    supervise([driver], run.progress)


def train_locally(
    run: RunFolder, layouts: list[Layout], checkpoint: Path | None, deadline: float | None, hang_timeout: float
) -> None:
    """`layouts` has one for each phase."""
    layout, described = layouts[0], json.dumps([layout.model_dump() for layout in layouts])
    # The processes meet through a file, so no port is open to other machines.
    with tempfile.TemporaryDirectory(prefix="maskwright-") as meeting:
        arguments = ["training.worker", str(run.root), f"file://{meeting}/rendezvous", described]
        children = [
            Child(
                f"Training process {rank}",
                run.logs / f"rank-{rank}.log",
                [*arguments, str(checkpoint or ""), str(deadline or "")],
                rank_environment(layout.device, rank, layout.processes),
            )
            for rank in range(layout.processes)
        ]
        relay = StopRelay()
        with relay.listening():
            supervise(children, run.progress, [relay, HangWatch(children, hang_timeout)])


def _unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def rank_environment(device: str, rank: int, processes: int) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    defaults = {"OMP_NUM_THREADS": str(max(1, count_cores() // processes))}
    defaults |= ALLOCATOR_SETTINGS if device == "cpu" else {}
    return _unless_set(defaults) | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(processes),
        "LOCAL_SIZE": str(processes),
        "DS_ACCELERATOR": device,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
