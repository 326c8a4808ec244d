"""Preprocessing for `bert`, against Hugging Face `datasets` tokenising and grouping the same files.

    python benchmarks/preprocess_speed.py 'corpus/*.jsonl.gz'

Each side is a fresh command with an empty cache, timed by the wall clock from start to exit. They take turns.
"""

import argparse
import glob
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

import psutil

SEQ_LEN = 512
PASSES = 5


def run_peer(corpus: str, tokenizer_folder: str, workers: int, cache: str) -> None:
    """The way of transformers' `run_mlm.py`, keeping only the ids, which spares it work."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)

    def tokenise(batch):
        return tokenizer(batch["text"], return_attention_mask=False, return_token_type_ids=False)

    def group(batch):
        ids = list(chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[start : start + SEQ_LEN] for start in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]}

    files = sorted(glob.glob(corpus))
    data = datasets.load_dataset("json", data_files=files, split="train", cache_dir=cache, num_proc=workers)
    data = data.map(tokenise, batched=True, num_proc=workers, remove_columns=data.column_names)
    data.map(group, batched=True, num_proc=workers)


def measure(command: list[str], environment: dict[str, str] | None = None) -> tuple[float, float]:
    """Seconds, and the peak resident GB of the largest process."""
    peak = 0
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | (environment or {}))
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.25)
                break
            with suppress(psutil.Error, OSError, IndexError):
                for member in (process, *process.children(recursive=True)):
                    peak = max(peak, int(Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds, peak * 1024 / 1e9


def prepare_tokenizers(corpus: str, hub_name: str, folder: Path) -> dict[str, tuple[Path, Path]]:
    """For each kind, our copy and the peer's. Training ours also warms numba's cache."""
    import transformers

    from pipeline.tokenizer.folder import load_tokenizer

    transformers.AutoTokenizer.from_pretrained(hub_name).save_pretrained(folder / "hub")
    measure([maskwright(), "preprocess", "bert", f"corpus={corpus}", f"output={folder / 'warm'}", "data.passes=1"])
    trained = load_tokenizer(folder / "warm" / "tokenizer").to_huggingface()
    transformers.PreTrainedTokenizerFast(tokenizer_object=trained).save_pretrained(folder / "converted")
    return {
        hub_name: (folder / "hub", folder / "hub"),
        "SentencePiece BPE, 30,522 pieces": (folder / "warm" / "tokenizer", folder / "converted"),
    }


def maskwright() -> str:
    return str(Path(sys.executable).with_name("maskwright"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="a glob of JSONL files")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-cache", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    corpus, workers = arguments.corpus, arguments.workers
    if arguments.peer_cache:
        run_peer(corpus, arguments.tokenizer, workers, arguments.peer_cache)
        return

    with tempfile.TemporaryDirectory() as folder:
        for name, (our_copy, their_copy) in prepare_tokenizers(corpus, arguments.tokenizer, Path(folder)).items():
            ours, theirs = [], []
            for _ in range(arguments.repeats):
                with tempfile.TemporaryDirectory() as scratch:
                    settings = [f"corpus={corpus}", f"output={scratch}/run", f"tokenizer.pretrained={our_copy}"]
                    settings += [f"data.seq_len={SEQ_LEN}", f"data.passes={PASSES}", f"preprocess.workers={workers}"]
                    ours.append(measure([maskwright(), "preprocess", "bert", *settings]))
                    options = [f"--tokenizer={their_copy}", f"--workers={workers}", f"--peer-cache={scratch}/peer"]
                    theirs.append(measure([sys.executable, __file__, corpus, *options], {"HF_HUB_OFFLINE": "1"}))
            print(name)
            medians = []
            for side, results in (("maskwright", ours), ("datasets", theirs)):
                seconds, peaks = zip(*results, strict=True)
                medians.append(statistics.median(seconds))
                spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
                print(f"  {side:12}{medians[-1]:6.1f} s ({spread}), largest process {max(peaks):.2f} GB")
            turns = [their[0] / our[0] for our, their in zip(ours, theirs, strict=True)]
            spread = f"{min(turns):.2f} to {max(turns):.2f} by turn"
            print(f"  ratio       {medians[1] / medians[0]:6.2f}× ({spread})", flush=True)


if __name__ == "__main__":
    main()
