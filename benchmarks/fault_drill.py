"""Kills a 2-process run with SIGKILL at random moments, and holds its final weights to an undisturbed run's.

    python benchmarks/fault_drill.py 'corpus/*.jsonl.gz'

A kill hits one training process, which the launcher then restarts, or the launcher, or all, and the same command is
run again. The moments take turns: in the middle of a save, during training, and during either that or start-up.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.io.storage import file_sha256
from pipeline.run.metrics import read_metrics

VICTIMS = ("process 1", "launcher", "process 0", "all")
MOMENTS = ("saving", "training", "any")
SETTINGS = ["model.size=tiny", "train.batch_size=8", "train.micro_batch_size=2", "train.zero=2", "launch.processes=2"]
SETTINGS += ["train.log_every=1", "train.checkpoint_every=5", "train.eval_examples=16", "wandb.mode=disabled"]


def save_under_way(run: Path) -> bool:
    """A checkpoint that is being removed has such a name too, but is not the newest."""
    newest = max((path.name for path in run.glob("checkpoints/step-*")), default="")
    return any(path.name[1:].partition(".")[0] > newest for path in run.glob("checkpoints/.step-*"))


def workers_of(job: psutil.Popen) -> list[psutil.Process]:
    with suppress(psutil.Error):
        found = [child for child in job.children() if "training.worker" in child.cmdline()]
        return sorted(found, key=lambda child: child.environ()["RANK"])
    return []


def wait_for(condition: Callable[[], object], job: psutil.Popen) -> None:
    while not condition():
        if job.poll() is not None:
            raise RuntimeError(f"The job ended with status {job.returncode} before its next kill.")
        time.sleep(0.002)


def await_moment(moment: str, job: psutil.Popen, run: Path, draw: random.Random) -> None:
    wait_for(lambda: len(workers_of(job)) == 2, job)
    journal, seconds = run / "logs" / "journal.jsonl", draw.uniform(0, 10) if moment == "any" else float("inf")
    started, entries = time.monotonic(), journal.read_bytes().count(b"\n") + draw.randint(2, 12)
    wait_for(lambda: journal.read_bytes().count(b"\n") >= entries or time.monotonic() - started > seconds, job)
    if moment == "saving":
        wait_for(lambda: save_under_way(run), job)


def drill(command: list[str], run: Path, kills: int, seed: int = 0) -> int:
    """Takes `command`, whose output is `run`, to its end. Returns how many kills cut a save short."""
    draw, cut_short = random.Random(seed), 0
    with tempfile.TemporaryFile("w+") as log:
        job = psutil.Popen(command, stdout=log, stderr=log)
        try:
            for number in range(kills):
                victim, moment = VICTIMS[number % len(VICTIMS)], MOMENTS[number % len(MOMENTS)]
                wait_for(lambda: len(workers_of(job)) == 2, job)  # noqa: B023
                workers = workers_of(job)
                await_moment(moment, job, run, draw)
                for process in {"launcher": [job], "all": [job, *workers]}.get(victim) or [workers[int(victim[-1])]]:
                    process.kill()
                cut_short += (in_save := save_under_way(run))
                step = len(read_metrics(run / "metrics.jsonl"))
                print(f"Kill {number + 1}: {victim}, at step {step}{', in a save' * in_save}", flush=True)
                while any(map(is_alive, workers)):
                    time.sleep(0.01)
                if victim in ("launcher", "all"):
                    job.wait()
                    job = psutil.Popen(command, stdout=log, stderr=log)
            if job.wait():
                raise RuntimeError(f"The job ended with status {job.returncode}.")
        except BaseException:
            with suppress(psutil.NoSuchProcess):
                job.kill()
            log.seek(0)
            print(log.read()[-3000:], file=sys.stderr)
            raise
    return cut_short


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--recipe", default="bert")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.executable).with_name("maskwright")), "run", arguments.recipe, *SETTINGS]
        command += [f"corpus={arguments.corpus}", f"data.dir={folder}/data", "model.dropout=0.1"]
        command += [f"train.steps={20 * arguments.kills}", f"launch.max_restarts={arguments.kills}"]
        calm, drilled = Path(folder, "calm"), Path(folder, "drilled")
        subprocess.run([*command, f"output={calm}"], check=True, capture_output=True)
        cut_short = drill([*command, f"output={drilled}"], drilled, arguments.kills, arguments.seed)
        weights = {file_sha256(run / "export" / "model.safetensors") for run in (calm, drilled)}
        curves = {tuple(row["loss"] for row in read_metrics(run / "metrics.jsonl")) for run in (calm, drilled)}
    print(f"{arguments.kills} kills, {cut_short} of them in a save.")
    if len(weights) > 1 or len(curves) > 1:
        sys.exit("The drilled run differs from the undisturbed one.")
    print("The weights and every step's loss are bit-identical to the undisturbed run's.")


if __name__ == "__main__":
    main()
