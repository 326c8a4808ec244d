"""Many training runs in one DeepSpeed process group, which is slow to start. Also that group's program."""

import json
import os
import subprocess
import sys
from pathlib import Path

from launch.local import rank_environment


def run_in_group(processes, cases, folder):
    """Each case has a `recipe`, its `settings`, and maybe a `checkpoint` to resume and a step to `poison`."""
    job = folder / f"group-{len(list(folder.glob('group-*.json')))}.json"
    job.write_text(json.dumps(cases))
    logs = [job.with_suffix(f".{rank}.log") for rank in range(processes)]
    ranks = []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                environment = os.environ | rank_environment("cpu", rank, processes) | {"OMP_NUM_THREADS": "1"}
                ranks.append(subprocess.Popen([sys.executable, __file__, job], env=environment, stdout=log, stderr=log))
        statuses = [process.wait(timeout=400) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert statuses == [0] * processes, "\n".join(log.read_text()[-3000:] for log in logs)


def main(job):
    from pipeline.config.load import load_config
    from training import worker
    from training.checkpoint import Checkpoint
    from training.engine import join_processes
    from training.layout import choose_layout

    rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    join_processes("cpu", f"file://{job}.rendezvous", rank, processes)
    start_engine = worker.start_engine

    def start_poisoned(*arguments):
        """The last process alone gets an infinite loss at one step."""
        engine = start_engine(*arguments)

        def poison(model, inputs, losses):
            if model.training and engine.progress.step + 1 == case.get("poison") and rank == processes - 1:
                return {name: loss * float("inf") for name, loss in losses.items()}
            return losses

        engine.model.register_forward_hook(poison)
        return engine

    worker.start_engine = start_poisoned
    for case in json.loads(Path(job).read_text()):
        config = load_config(case["recipe"], [*case["settings"], f"launch.processes={processes}"])
        checkpoint = Checkpoint.open(Path(case["checkpoint"])) if case.get("checkpoint") else None
        worker.run_training(config, choose_layout(config), checkpoint)


if __name__ == "__main__":
    main(sys.argv[1])
