"""Many training runs in one DeepSpeed process group, which is slow to start. Also that group's program."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

from launch.local import rank_environment
from tests.support import wait_until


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
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-m", "tests.training.group", job],
                        cwd=Path(__file__).parents[2],
                        env=environment,
                        stdout=log,
                        stderr=log,
                    )
                )
        # One failure is enough: its peers would wait for it.
        wait_until(lambda: any(statuses := [rank.poll() for rank in ranks]) or None not in statuses, seconds=500)
        statuses = [process.poll() for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert statuses == [0] * processes, "\n".join(log.read_text()[-3000:] for log in logs)


def main(job):
    from pipeline.config.load import load_config
    from training import engine as engine_module
    from training import worker
    from training.checkpoint import Checkpoint
    from training.engine import join_processes
    from training.layout import choose_layout

    rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    join_processes("cpu", f"file://{job}.rendezvous", rank, processes)
    gc.freeze()
    start_engine, deepspeed_config = worker.start_engine, engine_module._deepspeed_config

    def start_poisoned(*arguments):
        """The last process alone gets an infinite loss at one step."""
        engine = start_engine(*arguments)

        def poison(model, inputs, losses):
            if model.training and engine.progress.step + 1 == case.get("poison") and rank == processes - 1:
                return {name: loss * float("inf") for name, loss in losses.items()}
            return losses

        engine.model.register_forward_hook(poison)
        return engine

    def partitioning_config(*arguments):
        """ZeRO 3 would keep tensors as small as these whole, and so behave as it does for no real model."""
        config = deepspeed_config(*arguments)
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 2000, "stage3_max_reuse_distance": 0}
        config["zero_optimization"] |= {"reduce_bucket_size": 5000}
        return config

    worker.start_engine, engine_module._deepspeed_config = start_poisoned, partitioning_config
    for case in json.loads(Path(job).read_text()):
        config = load_config(case["recipe"], [*case["settings"], f"launch.processes={processes}"])
        checkpoint = Checkpoint.open(Path(case["checkpoint"])) if case.get("checkpoint") else None
        worker.run_training(config, list(map(choose_layout, config.in_phases)), checkpoint)


if __name__ == "__main__":
    main(sys.argv[1])
