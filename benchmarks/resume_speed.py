"""What a checkpoint costs training, and what finding a step's data costs a resume.

    python benchmarks/resume_speed.py 'corpus/*.jsonl.gz'

`bert` trains in this process, in rounds that take turns: with no save, with a background save, and with the same save
awaited. The stall is how long the loop stands still. A round's added time also counts the writing's share of
the cores.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from launch.cluster.processes import ALLOCATOR_SETTINGS
from launch.stages.stage_processes import rank_environment
from pipeline.config.load import open_run
from pipeline.shards.manifest import Manifest
from training.data.order import pretraining_order
from training.data.position import Bookmark, Position
from training.data.reading_order import ReadingOrder, ShardSizes

SETTINGS = ["model.size=small", "data.seq_len=128", "train.batch_size=2", "tokenizer.sample_size=16MB"]


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_saves(root: str, steps: int, repeats: int) -> None:
    from training.callbacks.checkpointing import Checkpointing
    from training.checkpoints.saver import Saver
    from training.data.loader import Loader
    from training.distributed.devices import choose_parallel_config
    from training.distributed.processes import join_processes
    from training.phase import phases_of
    from training.progress import Progress
    from training.worker import start_engine

    config, run = open_run(root)
    join_processes("cpu", f"file://{root}/rendezvous", 0, 1)
    progress, layout, manifest = (
        Progress().aimed_at(config.train.steps),
        choose_parallel_config(config),
        Manifest.of(run),
    )
    engine, saver = start_engine(config, phases_of(config, progress.horizons)[0], layout, progress, None), Saver(run)
    checkpointing = Checkpointing(engine, saver, None, config, manifest)
    batches = Loader(manifest, run, config.train.batch_size, layout, rank=0).micro_batches(0)
    run.metrics.touch()
    run.journal.touch()
    ways = {
        "none": lambda: None,
        "background": checkpointing.save,
        "blocking": lambda: (checkpointing.save(), saver.wait()),
    }
    stalls, rounds = defaultdict(list), defaultdict(list)
    for _ in range(1 + repeats):
        for name, save in ways.items():
            stalls[name].append(seconds_of(save))
            training = seconds_of(lambda: [engine.train_step(batches, 1e-5, np.inf) for _ in range(steps)])
            stalls[name][-1] += seconds_of(saver.wait)
            rounds[name].append(stalls[name][-1] + training)
    stall, whole = ({name: statistics.median(found[name][1:]) for name in ways} for found in (stalls, rounds))
    print(f"{engine.num_parameters:,} parameters, {12 * engine.num_parameters / 1e6:,.0f} MB in a checkpoint")
    for name in ("background", "blocking"):
        print(f"{name:11}stall {stall[name]:.3f} s, round longer by {whole[name] - whole['none']:.3f} s")
    print(f"A background save stalls for {stall['background'] / stall['blocking']:.2f} of a blocking one's time.")


def time_seeks(name: str, new_order: Callable[[], ReadingOrder], rows: range) -> None:
    """From a cold start, as in a resume."""
    times = defaultdict(list)
    for _ in range(31):
        for step in (10, 1_000_000):
            times[step].append(seconds_of(lambda step=step: new_order().locate(step, rows)))
    early, late = (1000 * statistics.median(found) for found in times.values())
    print(f"{name}: step 10 in {early:.2f} ms, step 1,000,000 in {late:.2f} ms, ratio {late / early:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--steps", type=int, default=6, help="in a round")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--saves-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.saves_of:
        time_saves(arguments.saves_of, arguments.steps, arguments.repeats)
        return
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.executable).with_name("maskwright")), "preprocess", "bert", *SETTINGS]
        subprocess.run([*command, f"corpus={arguments.corpus}", f"output={folder}"], check=True, capture_output=True)
        environment = ALLOCATOR_SETTINGS | os.environ | rank_environment("cpu", 0, 1)
        subprocess.run([sys.executable, *sys.argv, f"--saves-of={folder}"], env=environment, check=True)
        manifest = Manifest.of(open_run(folder)[1])
    time_seeks("This corpus", lambda: pretraining_order(manifest, 0, 256, Bookmark()), range(256))
    counts = np.random.default_rng(0).integers(50_000, 70_000, (30_000, 10))
    sizes, start = ShardSizes(counts, 128 * counts[:, 0]), Position.start(len(counts))
    time_seeks("Made-up counts for 30,000 shards", lambda: ReadingOrder(sizes, [], start, 256, seed=0), range(256))


if __name__ == "__main__":
    main()
