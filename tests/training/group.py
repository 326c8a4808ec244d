"""Many training runs in one DeepSpeed process group, which is slow to start. Also that group's program."""

import gc
import json
import math
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

from launch.cluster.processes import ALLOCATOR_SETTINGS
from launch.stages.stage_processes import rank_environment
from pipeline.errors import DamagedError, Stopped
from pipeline.run.folder import RunFolder
from pipeline.run.metrics import read_metrics

# ZeRO 3 would keep tensors as small as the tests' whole, and so behave as it does for no real model.
PARTITIONING = {
    "zero_optimization.stage3_param_persistence_threshold": 2000,
    "zero_optimization.stage3_max_reuse_distance": 0,
    "zero_optimization.reduce_bucket_size": 5000,
}


def run_in_group(processes, cases, folder, environment=None, seconds=1500):
    """Each case has a `recipe`, its `settings`, and maybe another run's `checkpoint`, `faults` and `seconds`.

    One that `damages` some files first changes their last bytes, and may then end with a `DamagedError`.
    Its `backend` takes Inductor's place. The processes train on GPUs if `environment` shows them some.
    """
    environment = os.environ | ALLOCATOR_SETTINGS | (environment or {})
    device = "cuda" if environment["CUDA_VISIBLE_DEVICES"] else "cpu"
    job = folder / f"group-{len(list(folder.glob('group-*.json')))}.json"
    job.write_text(json.dumps(cases))
    with job.with_suffix(".log").open("w") as log:
        parent = subprocess.Popen(
            [sys.executable, "-m", "pipeline.start", "tests.training.group", job],
            cwd=Path(__file__).parents[2],
            env=environment | rank_environment(device, 0, processes),
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        status = parent.wait(seconds)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
    assert status == 0, "\n".join(log.read_text()[-3000:] for log in sorted(folder.glob(f"{job.stem}.*log")))


def curve(run, key="loss"):
    return [row[key] for row in read_metrics(run / "metrics.jsonl") if key in row]


def watched(run, rank=0):
    """For each step the `graphs` compiled so far and any `waits` and `sent`; and Inductor's cache's `hit` and `miss`.

    `read` has the size of each read of a checkpoint.
    """
    return json.loads((run / "logs" / f"watched-{rank}.json").read_text())


def final_state(run):
    from training.checkpoints.folder import Checkpoint
    from training.checkpoints.parts import PartReader

    saved = PartReader(Checkpoint.open(max(run.glob("checkpoints/step-*")), verify=False))
    return {name: saved.read(name) for name in saved.shapes}


def main(job):
    """Forks the ranks, which so share one import of torch and DeepSpeed. CUDA would not outlive a fork."""
    device, processes = os.environ["DS_ACCELERATOR"], int(os.environ["WORLD_SIZE"])
    if device == "cpu":
        import training.worker  # noqa: F401
        from training.distributed.deepspeed_internals import import_muon_uncompiled
        from training.torch_internals import import_dynamo

        import_dynamo()
        import_muon_uncompiled()
        gc.freeze()
    for rank in range(processes):
        if not os.fork():
            log = os.open(Path(job).with_suffix(f".{rank}.log"), os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.environ.update(rank_environment(device, rank, processes))
            try:
                run_cases(job)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    # One failure is enough: its peers would wait for it.
    os._exit(any(os.wait()[1] for _ in range(processes)))


def run_cases(job):
    import torch
    from torch._dynamo.utils import counters

    from pipeline.config.load import load_config
    from training import worker
    from training.callbacks import control
    from training.checkpoints import parts
    from training.checkpoints.folder import Checkpoint, latest_checkpoint
    from training.distributed.devices import choose_parallel_config
    from training.distributed.processes import join_processes
    from training.layers import regions
    from training.monitoring import utilisation

    rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.seed()  # As in processes that were started apart.
    join_processes(os.environ["DS_ACCELERATOR"], f"file://{job}.rendezvous", rank, processes)
    control.listen_for_stop_signals()
    if os.environ["DS_ACCELERATOR"] == "cpu":  # Each rank would time large matmuls.
        utilisation.peak_flops = lambda *_: 1e11
    start_engine, read_range = worker.start_engine, parts.read_range

    def read_and_count(*arguments):
        watched["read"].append(len(data := read_range(*arguments)))
        return data

    def start_faulty(*arguments):
        engine = start_engine(*arguments)
        for fault in case.get("faults", ()):
            add_fault(engine, is_last=rank == processes - 1, **fault)
        take_step = engine.train_step

        def take_watched_step(*arguments):
            with (
                count_waits(engine.device) if case.get("counts_waits") else nullcontext([]) as waits,
                count_collectives(watched["sent"]) if case.get("counts_collectives") else nullcontext(),
            ):
                row = take_step(*arguments)
            watched["graphs"].append(counters["stats"]["unique_graphs"])
            watched["waits"] += waits
            return row

        engine.train_step = take_watched_step
        return engine

    worker.start_engine, parts.read_range = start_faulty, read_and_count
    for case in json.loads(Path(job).read_text()):
        config = load_config(case["recipe"], [*case["settings"], f"launch.processes={processes}"])
        run = RunFolder.of(config)
        if rank == processes - 1:
            for part in case.get("damages", ()):
                data = Path(part).read_bytes()
                with open(part, "r+b") as file:
                    os.pwrite(file.fileno(), bytes([data[-1] ^ 1]), len(data) - 1)
        given = case.get("checkpoint")
        checkpoint = Checkpoint.open(Path(given), verify=False) if given else latest_checkpoint(run, verify=False)
        deadline = case.get("seconds") and time.time() + case["seconds"]
        layouts = list(map(choose_parallel_config, config.in_phases))
        config = config.updated("train", deepspeed=PARTITIONING | config.train.deepspeed)
        watched, regions.BACKEND = {"graphs": [], "waits": [], "sent": [], "read": []}, case.get("backend", "inductor")
        counters.clear()
        if layouts[0].compiled:
            torch.compiler.reset()  # So that its graphs are counted from none. Inductor's code comes from the disk.
        try:
            worker.run_training(config, layouts, checkpoint, deadline)
        except (Stopped, DamagedError) as stop:
            if isinstance(stop, DamagedError) and "damages" not in case:
                raise
            with (run.logs / f"stops-{rank}.txt").open("a") as stops:
                print(stop, file=stops)
        watched |= {name: counters["inductor"][f"fxgraph_cache_{name}"] for name in ("hit", "miss")}
        (run.logs / f"watched-{rank}.json").write_text(json.dumps(watched))
        control._signals.clear()
        gc.freeze()  # Or each later collection would walk all that the cases so far have left behind.


@contextmanager
def count_waits(device):
    """Gives a list, to which it adds how often the host waited for a GPU, or on a CPU would have."""
    import deepspeed
    import torch

    from benchmarks.meters import Communication

    waits = []
    if device.type == "cpu":
        with (meter := Communication()).counting():
            yield waits
        waits.append(meter.waits)
        return
    # torch's warnings leave out these.
    accelerator = deepspeed.get_accelerator()
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(accelerator, "synchronize", wraps=accelerator.synchronize) as synchronize,
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield waits
        torch.cuda.set_sync_debug_mode("default")
    waits.append(synchronize.call_count + sum("called a synchronizing" in str(warning.message) for warning in caught))


def count_collectives(steps):
    """Adds to `steps` the bytes of the whole tensors in each kind of collective, as in "allgather among 4"."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Meter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "c10d" and isinstance(arguments[0], torch.Tensor):
                kind = operator.overloadpacket.__name__.strip("_").removesuffix("_base")
                size = torch.distributed.ProcessGroup.unbox(arguments[2]).size()
                steps[-1][f"{kind} among {size}"] += max(tensor.nbytes for tensor in arguments[:2])
            return operator(*arguments, **(options or {}))

    steps.append(Counter())
    return Meter()


def add_fault(engine, is_last, kind, step, until=0, after_rollbacks=0):
    """From `step` to `until`. Most strike the last process alone."""

    def strike(model, inputs, scores):
        if not (model.training and step <= engine.progress.step + 1 <= max(step, until)):
            return scores
        factor = {"infinite": math.inf, "steep": 1e4}.get(kind, 1) if is_last else {"harder": 2}.get(kind, 1)
        if kind == "infinite until a rollback" and not engine.progress.rollbacks:
            factor = math.inf
        if kind.startswith("SIG") and is_last:
            signal.raise_signal(signal.Signals[kind])
        if (
            kind == "ruinous" and engine.progress.rollbacks == after_rollbacks
        ):  # As if this step's batch had sent the weights astray.
            engine._optimizer.param_groups[0]["lr"] = 3.0
        return {name: score._replace(loss=score.loss * factor) for name, score in scores.items()}

    engine.model.register_forward_hook(strike)


if __name__ == "__main__":
    main(sys.argv[1])
