"""How preprocessing grows with the corpus, and its speed against datatrove.

    python benchmarks/corpus_scaling.py 'corpus/*.jsonl.gz' many one tokenise minhash --peer-python peer/bin/python

  prepare   Only writes the corpora to --work and warms the caches, so that later calls start at once
  many      Time and memory with near deduplication, at 1× and 10× the corpus, as many files
  one       The same, as one file
  tokenise  Ours without curation, against datatrove's DocumentTokenizer
  minhash   Ours with near deduplication, against datatrove's MinHash stages and DocumentTokenizer

Each run is a fresh command with an empty output, timed by the wall clock from start to exit. They take turns on the
same cores, and read the same uncompressed files. The peer's Python needs:

    pip install datatrove orjson regex spacy 'tokenizers<1' 'xxhash<4'
"""

import argparse
import glob
import gzip
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil
from huggingface_hub import hf_hub_download

from pipeline.io.storage import digest, staged

TOKENIZER = "google-bert/bert-base-uncased"
SCALE = 10
MODES = ("prepare", "many", "one", "tokenise", "minhash")


@dataclass(frozen=True)
class Result:
    seconds: float
    tree_gb: float  # The peak of all processes' resident memory together. Pages that they share count in each.
    largest_gb: float
    report: dict[str, Any]  # with the `documents` and `tokens` that were kept


def write_copies(source: str, number: int, folder: Path) -> None:
    """Copy 0 is the text itself. In the others, each document's plain words change places with others of their case.

    That keeps the bytes, tokens and sentences, and leaves almost no run of five words as it was.
    """
    draws = np.random.default_rng(number)
    files = [(folder / f"{copy}-{number:05}.jsonl").open("wb") for copy in range(SCALE)]
    with (gzip.open if source.endswith(".gz") else open)(source, "rb") as lines:
        for row, line in enumerate(lines):
            split = orjson.loads(line)["text"].split(" ")
            words, kinds = np.array(split, object), np.array([word.isalpha() and 1 + word.islower() for word in split])
            groups = [np.flatnonzero(kinds == kind) for kind in (1, 2)]
            for copy, file in enumerate(files):
                file.write(orjson.dumps({"id": f"{copy}-{number}-{row}", "text": " ".join(words.tolist())}) + b"\n")
                for places in groups:
                    words[places] = words[draws.permutation(places)]
    for file in files:
        file.close()


def write_corpora(sources: list[str], work: Path, workers: int) -> Path:
    """Returns a folder with `many-1`, `many-10`, `one-1` and `one-10`."""
    folder = work / digest([(source, os.path.getsize(source), os.path.getmtime(source)) for source in sources])
    if folder.is_dir():
        return folder
    with staged(folder) as temporary:
        large, small = temporary / f"many-{SCALE}", temporary / "many-1"
        large.mkdir(parents=True)
        small.mkdir()
        with ProcessPoolExecutor(workers) as pool:
            list(pool.map(partial(write_copies, folder=large), sources, range(len(sources))))
        for path in large.glob("0-*"):
            shutil.copy(path, small)
        for scale, parts in ((1, small), (SCALE, large)):
            (temporary / f"one-{scale}").mkdir()
            with (temporary / f"one-{scale}" / "all.jsonl").open("wb") as whole:
                for path in sorted(parts.iterdir()):
                    with path.open("rb") as part:
                        shutil.copyfileobj(part, whole)
    return folder


def measure(command: list[str], report: Path) -> Result:
    """`report` is a JSON file that the command writes."""
    tree = largest = 0
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        # The tokenizer is in the hub's cache by now, and neither side may wait for the network.
        process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.2)
                break
            resident = 0
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    with suppress(OSError, IndexError):
                        text = Path(f"/proc/{member.pid}/status").read_text()
                        now, peak = (int(text.split(key)[1].split()[0]) for key in ("VmRSS:", "VmHWM:"))
                        resident, largest = resident + now, max(largest, peak)
            tree = max(tree, resident)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return Result(seconds, tree * 1024 / 1e9, largest * 1024 / 1e9, json.loads(report.read_text()))


@dataclass(frozen=True)
class Bench:
    corpora: Path
    tokenizer: str  # the path of its tokenizer.json
    workers: int
    repeats: int
    peer_python: str | None

    def ours(self, corpus: str, dedup: bool) -> Result:
        with tempfile.TemporaryDirectory(dir=self.corpora.parent) as scratch:
            command = [str(Path(sys.executable).with_name("maskwright")), "preprocess", "bert"]
            command += [f"corpus={self.corpora / corpus}", f"output={scratch}/run", f"tokenizer.pretrained={TOKENIZER}"]
            command += ["data.passes=1", f"preprocess.workers={self.workers}", *["curate.dedup=near"] * dedup]
            return measure(command, Path(scratch, "run", "data", "manifest.json"))

    def theirs(self, corpus: str, dedup: bool) -> Result:
        assert self.peer_python
        with tempfile.TemporaryDirectory(dir=self.corpora.parent) as scratch:
            command = [self.peer_python, str(Path(__file__).with_name("corpus_scaling_peer.py"))]
            command += [str(self.corpora / corpus), self.tokenizer, scratch, f"--workers={self.workers}"]
            return measure(command + ["--minhash"] * dedup, Path(scratch, "result.json"))

    def warm_up(self) -> None:
        """Fills numba's cache and Python's, on a few documents."""
        (self.corpora / "few").mkdir(exist_ok=True)
        with min((self.corpora / "many-1").iterdir()).open("rb") as lines:
            (self.corpora / "few" / "few.jsonl").write_bytes(b"".join(lines.readline() for _ in range(20)))
        self.ours("few", dedup=True)
        if self.peer_python:
            self.theirs("few", dedup=False)

    def in_turn(self, sides: dict[str, Callable[[], Result]]) -> list[Result]:
        """Prints and returns each side's median time and highest peaks."""
        rounds = [[side() for side in sides.values()] for _ in range(self.repeats)]
        summaries = []
        for name, results in zip(sides, zip(*rounds, strict=True), strict=True):
            times = [result.seconds for result in results]
            report = results[times.index(statistics.median_low(times))].report
            tree, largest = max(one.tree_gb for one in results), max(one.largest_gb for one in results)
            summaries.append(Result(statistics.median(times), tree, largest, report))
            print(
                f"  {name:12}{summaries[-1].seconds:7.1f} s ({min(times):.1f} to {max(times):.1f}), all processes "
                f"{tree:.2f} GB, largest {largest:.2f} GB, kept {report['documents']:,} documents and "
                f"{report['tokens']:,} tokens"
            )
        return summaries

    def scaling(self, form: str) -> None:
        print("Near deduplication, as", "many files" if form == "many" else "one file", flush=True)
        small, large = self.in_turn({f"{scale}×": partial(self.ours, f"{form}-{scale}", True) for scale in (1, SCALE)})
        if large.report["tokens"] < 0.98 * SCALE * small.report["tokens"]:
            sys.exit("The copies were removed as duplicates, which spares work. Use a text that has spaces.")
        print(
            f"  growth      {large.seconds / small.seconds:7.2f}× in time, {large.tree_gb / small.tree_gb:.2f}× in all "
            f"processes, {large.largest_gb / small.largest_gb:.2f}× in the largest"
        )

    def against_peer(self, dedup: bool) -> None:
        print("Near deduplication and tokenising" if dedup else "Tokenising", flush=True)
        sides = {"maskwright": self.ours, "datatrove": self.theirs}
        ours, theirs = self.in_turn({name: partial(side, "many-1", dedup) for name, side in sides.items()})
        print(f"  ratio       {theirs.seconds / ours.seconds:7.2f}×")
        if dedup:
            stages = theirs.report["stages"]
            print("  its stages  ", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in stages.items()))
            minhash = sum(stages.values()) - stages["tokenising"]
            print(f"  ratio       {minhash / ours.seconds:7.2f}× of its MinHash stages alone to our whole run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="a glob of JSONL files with a `text` field, plain or gzipped")
    parser.add_argument("modes", nargs="+", choices=MODES)
    parser.add_argument("--peer-python", help="a Python that has datatrove")
    parser.add_argument("--work", type=Path, help="keeps the corpora, 22 times the text's size, between calls")
    parser.add_argument("--workers", type=int, default=2, help="also the number of cores that both sides get")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sources, cores = sorted(glob.glob(arguments.corpus)), sorted(os.sched_getaffinity(0))
    has_peer = bool({"tokenise", "minhash"} & set(arguments.modes))
    for is_wrong, problem in (
        (not sources, f"No file matches {arguments.corpus}."),
        (arguments.repeats < 1, "--repeats must be at least 1."),
        (not 0 < arguments.workers <= len(cores), f"--workers must be from 1 to this machine's {len(cores)} cores."),
        (has_peer and not arguments.peer_python, "`tokenise` and `minhash` need --peer-python."),
        (has_peer and len(sources) < arguments.workers, "datatrove needs a file for each worker. Give more files."),
        ("prepare" in arguments.modes and not arguments.work, "`prepare` needs --work, to keep what it writes."),
    ):
        if is_wrong:
            parser.error(problem)
    os.sched_setaffinity(0, cores[: arguments.workers])

    with tempfile.TemporaryDirectory() as scratch:
        corpora = write_corpora(sources, (arguments.work or Path(scratch)).absolute(), arguments.workers)
        tokenizer = hf_hub_download(TOKENIZER, "tokenizer.json")
        bench = Bench(corpora, tokenizer, arguments.workers, arguments.repeats, arguments.peer_python)
        bench.warm_up()
        size = (corpora / "one-1" / "all.jsonl").stat().st_size
        print(f"{size / 1e6:.0f} MB in {len(sources)} files, on {arguments.workers} cores", flush=True)
        for mode in arguments.modes:
            if mode in ("many", "one"):
                bench.scaling(mode)
            elif mode != "prepare":
                bench.against_peer(dedup=mode == "minhash")


if __name__ == "__main__":
    main()
