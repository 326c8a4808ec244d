"""Someone who types commands on the first node."""

import json
import os
import subprocess
import time
from contextlib import suppress

import psutil

from pipeline.run.metrics import read_metrics
from tests.support import COMMAND, settings, steady, wait_until

STEPS = 160
AWKWARD = """it's a "$HOME" $(id) 100%j #1"""


def arguments(output, **changes):
    run = {"train__steps": STEPS, "train__zero": 3, "train__checkpoint_every": 40, "train__eval_every": 80}
    run |= {"train__micro_batch_size": "auto" if "launch__gpus" in changes else 4}
    # Neither ssh nor a pod inherits these, and the number of threads moves the last bits.
    run |= {
        f"launch__env__{name}": os.environ[name] for name in ("OMP_NUM_THREADS", "NUMBA_CACHE_DIR", "NUMBA_BOUNDSCHECK")
    }
    return ["bert", *settings("bert", output=output, **(run | changes))]


class User:
    def __init__(self, network, environment=None):
        self.network, self.environment = network, os.environ | (environment or {})

    def start(self, *words):
        command = self.network.command("n1", [COMMAND, *map(str, words)])
        return psutil.Popen(command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def __call__(self, *words, status=0):
        """Returns all that the command printed."""
        process = self.start(*words)
        try:
            output, errors = process.communicate(timeout=400)
        finally:
            if process.poll() is None:
                process.kill()
        assert process.returncode == status and "Traceback" not in errors, output + errors
        return output + errors

    def status(self, run):
        return json.loads(self("status", run, "--json"))

    def wait_for_step(self, run, step):
        seen, seen_at = 0, time.monotonic()

        def is_reached():
            nonlocal seen, seen_at
            time.sleep(0.05)
            latest = max((row["step"] for row in read_metrics(run / "metrics.jsonl")), default=0)
            if latest == seen and time.monotonic() - seen_at > 20:
                assert (state := self.status(run))["state"] in ("running", "queued"), state
            if latest != seen or time.monotonic() - seen_at > 20:
                seen, seen_at = latest, time.monotonic()
            return latest >= step

        wait_until(is_reached, seconds=300)

    def hold(self, module, node):
        """Suspends a process, so that however fast the machine is, the job does not end before it is interrupted."""
        found = wait_until(lambda: next((one for one in self.workers(node) if module in one.cmdline()), None), 300)
        found.suspend()
        return found

    def hold_at_step(self, run, step):
        self.wait_for_step(run, step)
        return self.hold("training.worker", "n2")

    def release_to_save(self, run, held):
        wait_until(lambda: "Saving, then stopping" in (run / "logs/job.log").read_text())
        with suppress(psutil.NoSuchProcess):  # Slurm wakes what it preempts.
            held.resume()

    def workers(self, *nodes):
        """Our processes on those nodes."""
        found = []
        for pid in (pid for node in nodes or ("n1", "n2") for pid in self.network.pids(node)):
            try:
                if {"pipeline.start", "launch.cluster.nodes.agent", "launch.node"} & set(psutil.Process(pid).cmdline()):
                    found.append(psutil.Process(pid))
            except psutil.NoSuchProcess:
                pass
        return found


def assert_same_curve(run, undisturbed):
    """To the last bit."""
    assert len(steady(run)) == STEPS and steady(run) == steady(undisturbed)
    assert (run / "export/model.safetensors").read_bytes() == (undisturbed / "export/model.safetensors").read_bytes()
