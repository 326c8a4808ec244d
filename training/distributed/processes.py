"""The groups in which the training processes talk."""

import gc
import importlib
import os
from datetime import timedelta
from functools import cache
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch._dynamo  # The optimizer would import it later, after the freeze.
import torch.distributed as dist

# The launcher watches for hangs. A collective that timed out would blame the process that waits.
_PATIENCE = timedelta(days=7)


def join_processes(device: str, meeting: str | dist.Store, rank: int, processes: int) -> None:
    """`meeting` is a store that all share, or the URL of one."""
    # Otherwise start-up compiles a shared-memory op, and fails where there is no compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if device == "cuda" else "gloo"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    url, store = (meeting, None) if isinstance(meeting, str) else (None, meeting)
    dist.init_process_group(backend, url, _PATIENCE, processes, rank, store)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=_PATIENCE)  # Its own would time out.
    # DeepSpeed imports its Muon for every engine, and the decorators there would load the whole compiler.
    with mock.patch.object(torch, "compile", lambda function: function):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    gc.freeze()  # DeepSpeed collects often, and would walk all that was imported each time.
    gc.set_threshold(700)  # Python's own: tensors in a cycle should not wait long.


@cache
def side_group(purpose: str) -> Any:
    """On the CPU, for one thread's small messages. All processes must first ask for their groups in the same order."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE, group_desc=purpose)
