"""Fine-tuning against transformers' Trainer from the same checkpoint: scores over several seeds, and wall time.

    python benchmarks/finetune_quality.py TASKS [sst-2 mrpc sts-b ud-ewt squad] --seeds 3

TASKS is a folder with those sets. Both sides have the same rate, schedule, batch, epochs, length and precision, and are
timed from the start of the command to its scores, saving included. The two take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "google/bert_uncased_L-2_H-128_A-2"
# Each with its task, files, epochs, rate and metric.
SETS = {
    "sst-2": ("classify", "train.tsv.gz", "dev.tsv", 1, 1e-4, "accuracy"),
    "mrpc": ("classify", "train.tsv", "dev.tsv", 3, 1e-4, "accuracy"),
    "sts-b": ("regress", "train.tsv", "dev.tsv", 3, 1e-4, "spearman"),
    "ud-ewt": ("tag", "train.conllu.gz", "dev.conllu.gz", 2, 3e-4, "accuracy"),
    "squad": ("span", "train.json.gz", "dev.json", 1, 5e-4, "f1"),
}


def timed(command: list[str]) -> tuple[dict[str, float], float]:
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    for name in options.sets:
        task, train, valid, epochs, rate, metric = SETS[name]
        train, valid = (str(options.folder / name / file) for file in (train, valid))
        results: dict[str, list[tuple[float, float]]] = {"maskwright": [], "transformers": []}
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                ours = [str(Path(sys.executable).with_name("maskwright")), "finetune", options.model, f"task={task}"]
                ours += [f"train_file={train}", f"valid_file={valid}", f"output={folder}/ours", f"seed={seed}"]
                ours += [f"train.epochs={epochs}", f"train.lr={rate}", "train.precision=fp32", "wandb.mode=disabled"]
                peer = [sys.executable, str(Path(__file__).with_name("finetune_peer.py")), options.model, task]
                peer += [train, valid, f"{folder}/theirs", str(epochs), str(rate), str(seed)]
                for side, command in zip(results, ([*ours, "--json"], peer), strict=True):
                    scores, seconds = timed(command)
                    results[side].append((scores[metric], seconds))
                    print(f"{name} {side} seed {seed}: {scores[metric]:.4f} in {seconds:.1f} s", file=sys.stderr)
        times = {side: statistics.median(seconds for _, seconds in runs) for side, runs in results.items()}
        for side, runs in results.items():
            values = [value for value, _ in runs]
            spread = statistics.stdev(values) if values[1:] else 0
            print(f"{name:8}{side:14}{metric} {statistics.fmean(values):.3f} ± {spread:.3f}  {times[side]:.0f} s")
        print(f"{name:8}{times['transformers'] / times['maskwright']:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
