"""A rank's seconds and memory up to its first batch, with made-up shards that stand for terabytes of text.

    python benchmarks/loader_start.py 'corpus/*.jsonl.gz' [--terabytes 1.5 15]

The corpus is preprocessed, and the record of its largest shard is listed once for every 32 MB of text. Each copy is
opened and checked against its hash by itself, but all name the same files, whose bytes come from the page cache.

Each rank is a new process. It opens the run, turns its length into steps, and reads its first batch and its validation
sample with the real loader. Its memory is the peak resident size, which includes the pages of mapped files that it has
touched. That is given whole, and as its growth once torch and the loader are imported. The seconds begin then too.
The pages of files are shared by a node's ranks, so the last figure leaves them out.
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import repeat
from pathlib import Path
from typing import Any

from pipeline.config.load import open_run
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.shards.manifest.table import ShardTable

SHARD_SIZE, BATCH_SIZE = 32_000_000, 256


def megabytes(figure: str = "VmHWM") -> float:
    """Returns this process's peak resident size, or another. `getrusage` would count its parent's peak too."""
    found = re.search(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def multiply(root: str, count: int) -> dict[str, float]:
    """Gives the run a manifest of so many shards."""
    _, run = open_run(root)
    manifest = Manifest.of(run)
    shard, _ = (shards := manifest.dataset(TRAIN))[int(shards.tokens.argmax())]
    started = time.perf_counter()
    manifest.shard_table = ShardTable.write(run.manifest.parent, repeat(shard, count), manifest.tokenizer)
    manifest.save(run.manifest)
    return {
        "Shards": count,
        "MB in a shard's files": manifest.size / 1e6,
        "Writing the manifest: seconds": time.perf_counter() - started,
        "Writing the manifest: peak MB": megabytes(),
    }


def start(root: str, processes: int) -> dict[str, float]:
    """Reads what the first of so many ranks reads before its first step."""
    began = time.perf_counter()
    from training.data.loader import Loader, validation_batches
    from training.distributed.parallel_config import ParallelConfig
    from training.phase import aimed
    from training.progress import Progress

    layout = ParallelConfig(device="cpu", processes=processes, zero=1, precision="fp32", micro_batch_size=4)
    imported, started, cpu = megabytes(), time.perf_counter(), time.process_time()
    config, run = open_run(root)
    aimed(Progress(), config, manifest := Manifest.of(run))
    loader = Loader(manifest, run, BATCH_SIZE, layout, rank=0)
    loader.micro_batches(0)
    validation_batches(manifest, run, config.train.eval_examples, layout, rank=0)
    figures = {
        "seconds to import torch and the loader": started - began,
        "seconds from there to the first batch": time.perf_counter() - started,
        "CPU seconds of those": time.process_time() - cpu,
        "peak MB with the imports": megabytes(),
        "peak MB beyond the imports": megabytes() - imported,
        "MB of no file at the end, with the imports": megabytes("RssAnon"),
    }
    return {f"One of {processes} ranks: {name}": value for name, value in figures.items()}


def in_new_process(function: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--terabytes", nargs="+", type=float, default=[1.5, 15])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--recipe", default="bert")
    arguments, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.executable).with_name("maskwright")), "preprocess", arguments.recipe, "model.size=tiny"]
        settings = [f"corpus={arguments.corpus}", f"output={folder}", "data.passes=5", "tokenizer.vocab_size=8000"]
        subprocess.run([*command, *settings], check=True, capture_output=True)
        in_new_process(start, folder, max(arguments.ranks))  # So that numba's cache is filled, as in any later start.
        for terabytes in arguments.terabytes:
            results.append(in_new_process(multiply, folder, round(terabytes * 1e12 / SHARD_SIZE)))
            for processes in arguments.ranks:
                results[-1] |= in_new_process(start, folder, processes)
    print("| |", *(f"{size:g} TB |" for size in arguments.terabytes))
    for name in results[0]:
        print(f"| {name} |", *(f"{result[name]:,.1f}".removesuffix(".0") + " |" for result in results))


if __name__ == "__main__":
    main()
