"""All of preprocessing, against libraries that do only a part of it.

    python -m benchmarks.preprocess_speed 'corpus/*.jsonl.gz'

  llama    against `tokenizers` only encoding, and against reading the files and calling gigatoken
  bert     with 5 passes of pairs and masks, against `datasets` only tokenising and grouping

Both modes also compare their workers with one worker.

The corpus is gzipped JSONL, and is copied ten times. Every side but `tokenizers` is a fresh command with an empty
output, timed by the wall clock from start to exit. All get the same cores, and they take turns.
"""

import argparse
import glob
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.preprocess_peers import SEQ_LEN, public_tokenizers

MODES = ("llama", "bert")
PASSES = 5
REFUSED_BY_GIGATOKEN = "SmolLM2"  # A byte has no token.


def measure(command: list[str], environment: dict[str, str] | None = None) -> tuple[float, float]:
    """Seconds, and the peak resident GB of the largest process."""
    peak = 0
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | (environment or {}))
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.2)
                break
            with suppress(psutil.Error, OSError, IndexError):
                for member in (process, *process.children(recursive=True)):
                    peak = max(peak, int(Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds, peak * 1024 / 1e9


def maskwright() -> str:
    return str(Path(sys.executable).with_name("maskwright"))


def described(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}, of {len(seconds)})"


def report(title: str, ours: list[tuple[float, float]], peer: str, theirs: list[float]) -> None:
    """Prints both sides' medians and ranges, the ratio of the medians, and the lowest and highest of any two runs."""
    seconds, peaks = map(list, zip(*ours, strict=True))
    ratio = statistics.median(theirs) / statistics.median(seconds)
    print(
        f"{title}: {described(seconds)}, largest process {max(peaks):.2f} GB; {peer} {described(theirs)}; "
        f"{ratio:.2f}× ({min(theirs) / max(seconds):.2f} to {max(theirs) / min(seconds):.2f})",
        flush=True,
    )


@dataclass(frozen=True)
class Bench:
    work: Path
    workers: int
    repeats: int
    slow_repeats: int

    def ours(self, recipe: str, tokenizer: Path, files: str, *settings: str, workers: int = 0) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=self.work) as scratch:
            settings += (f"corpus={self.work}/corpus/{files}", f"output={scratch}/run")
            settings += (f"tokenizer.pretrained={tokenizer}", f"preprocess.workers={workers or self.workers}")
            return measure([maskwright(), "preprocess", recipe, *settings])

    def peer(self, name: str, tokenizer: Path, files: str) -> list[str]:
        arguments = [name, f"{self.work}/corpus/{files}", str(tokenizer), str(self.workers), str(self.work)]
        return [sys.executable, "-m", "benchmarks.preprocess_peers", *arguments]

    def tokenizers_seconds(self, tokenizer: Path) -> list[float]:
        """For each copy of the corpus, the seconds that one run over all of them spent in `tokenizers`."""
        return json.loads(subprocess.check_output(self.peer("tokenizers", tokenizer, "*.gz")))

    def llama(self, name: str, tokenizer: Path) -> None:
        whole, once, alone, gigatoken, by_copy = [], [], [], [], []
        for turn in range(self.repeats):
            whole.append(self.ours("llama", tokenizer, "*.gz"))
            once.append(self.ours("llama", tokenizer, "0-*.gz"))
            if name != REFUSED_BY_GIGATOKEN:
                gigatoken.append(measure(self.peer("gigatoken", tokenizer, "*.gz"))[0])
            if name == "GPT-2":
                alone.append(self.ours("llama", tokenizer, "*.gz", workers=1)[0])
            if turn < self.slow_repeats:
                by_copy.append(self.tokenizers_seconds(tokenizer))
        report(f"llama, {name}", whole, "tokenizers", list(map(sum, by_copy)))
        report(f"llama, {name}, the corpus once", once, "tokenizers", [one for run in by_copy for one in run])
        for peer, seconds in (("gigatoken", gigatoken), ("one worker", alone)):
            if seconds:
                report(f"llama, {name}", whole, peer, seconds)

    def bert(self, tokenizer: Path) -> None:
        run = partial(self.ours, "bert", tokenizer, "*.gz", f"data.seq_len={SEQ_LEN}", f"data.passes={PASSES}")
        ours, alone, theirs = [], [], []
        for turn in range(self.repeats):
            ours.append(run())
            alone.append(run(workers=1)[0])
            if turn < self.slow_repeats:
                theirs.append(measure(self.peer("datasets", tokenizer, "*.gz"))[0])
        report("bert", ours, "datasets", theirs)
        report("bert", ours, "one worker", alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="a glob of gzipped JSONL files with a `text` field")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2, help="also the number of cores that every side gets")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--slow-repeats", type=int, default=3, help="of `tokenizers` and `datasets`, which take minutes"
    )
    arguments = parser.parse_args()
    if not (sources := sorted(glob.glob(arguments.corpus))):
        parser.error(f"No file matches {arguments.corpus}.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # The peers were compiled when they were installed.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.workers])

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "corpus").mkdir()
        for copy in range(arguments.copies):
            for number, source in enumerate(sources):
                shutil.copy(source, work / "corpus" / f"{copy}-{number:05}.jsonl.gz")
        tokenizers = public_tokenizers(work)
        bert = tokenizers.pop("BERT")
        bench = Bench(work, arguments.workers, arguments.repeats, arguments.slow_repeats)
        # These fill numba's cache and Python's.
        bench.ours("bert", bert, "0-00000.*")
        bench.ours("llama", tokenizers["SmolLM2"], "0-00000.*")
        if "llama" in arguments.modes:
            for name, tokenizer in tokenizers.items():
                bench.llama(name, tokenizer)
        if "bert" in arguments.modes:
            bench.bert(bert)


if __name__ == "__main__":
    main()
