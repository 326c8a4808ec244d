"""Training at 4 × 256 on a CPU, against transformers' class for the recipe, in real tokens per second.

    python benchmarks/train_speed.py 'corpus/*.jsonl.gz' --recipe gpt2

Ours is `maskwright train`, whole: loader, DeepSpeed and all. The peer is a bare torch loop over the same rows, with
fused attention where it has it, fused AdamW, and the same precision, dropout and threads. For `bert` its batches are
made beforehand; for `gpt2` and `xlnet` its own collator makes them. It runs as it comes, and again with the allocator
settings that our launcher gives its CPU workers.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from launch.stage_processes import ALLOCATOR_SETTINGS
from pipeline.metrics import read_metrics
from pipeline.run_folder import open_run
from pipeline.shards.manifest import Manifest
from training.data.batch import Batch
from training.data.loader import Loader
from training.devices import DTYPES, choose_layout
from training.layers.visibility import Grid

WARM_UP_STEPS = 3
SETTINGS = ["model.size=mini", "tokenizer.vocab_size=30528", "data.seq_len=128", "data.valid_fraction=0"]
SETTINGS += ["data.passes=1", "train.log_every=1", "launch.processes=1", "wandb.mode=disabled"]
# With dropout, transformers' XLNet would also drop attention weights, which costs it far more than ours costs us.
PER_RECIPE = {"bert": [], "gpt2": [], "xlnet": ["model.dropout=0"]}


def berts_inputs(batch: Batch) -> dict[str, torch.Tensor]:
    pad = Grid.of_tokens(batch).pad
    labels = torch.zeros_like(batch.input_ids).index_copy(0, batch.target_indices, batch.target_ids + 100)
    return {
        "input_ids": pad(batch.input_ids),
        "token_type_ids": pad(batch.segment_ids),
        "attention_mask": pad(torch.ones_like(batch.input_ids)),
        "labels": pad(labels) - 100,
        "next_sentence_label": batch.labels["pair_label"],
    }


def run_peer(root: str) -> list[dict[str, float]]:
    config, run = open_run(root)
    layout = choose_layout(config.updated("train", micro_batch_size=config.train.batch_size))
    loader = Loader(Manifest.of(run), run, config.train.batch_size, layout, rank=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.export)
    collate = {
        "bert": lambda inputs: inputs,
        "gpt2": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        "xlnet": transformers.DataCollatorForPermutationLanguageModeling(tokenizer),
    }[config.recipe]
    (name,) = transformers.AutoConfig.from_pretrained(run.export).architectures
    model = getattr(transformers, name).from_pretrained(run.export).train()
    optimizer = torch.optim.AdamW(model.parameters(), config.train.lr, fused=True)
    rows = []
    for step in range(config.train.steps):
        (batch,) = loader.micro_batches(step).values()
        texts = batch.input_ids.split(batch.row_offsets.diff().tolist())
        ready = berts_inputs(batch) if config.recipe == "bert" else [{"input_ids": text.tolist()} for text in texts]
        started = time.perf_counter()
        with torch.autocast("cpu", DTYPES[layout.precision], enabled=layout.precision != "fp32"):
            loss = model(**collate(ready)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"tokens_per_second": len(batch.input_ids) / (time.perf_counter() - started)})
    return rows


def median_speed(rows: list[dict[str, float]]) -> float:
    return statistics.median(row["tokens_per_second"] for row in rows[WARM_UP_STEPS:])


def call(command: list[str], environment: dict[str, str]) -> str:
    plain = {name: value for name, value in os.environ.items() if name not in ALLOCATOR_SETTINGS}
    result = subprocess.run(command, env=plain | environment, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--recipe", choices=PER_RECIPE, default="bert")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-run", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer_run:
        print(json.dumps(run_peer(arguments.peer_run)))
        return

    threads = {"OMP_NUM_THREADS": arguments.threads, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    peers = {"transformers as it comes": {}, "transformers, our allocator settings": ALLOCATOR_SETTINGS}
    speeds: dict[str, list[float]] = {name: [] for name in ("maskwright", *peers)}
    with tempfile.TemporaryDirectory() as folder:
        for repeat in range(arguments.repeats):
            run = Path(folder, f"run-{repeat}")
            settings = [f"corpus={arguments.corpus}", f"output={run}", f"data.dir={folder}/data", *SETTINGS]
            settings += [f"train.steps={arguments.steps}", f"train.batch_size={arguments.batch_size}"]
            command = [str(Path(sys.executable).with_name("maskwright")), "run", arguments.recipe]
            call([*command, *settings, *PER_RECIPE[arguments.recipe]], threads)
            speeds["maskwright"].append(median_speed(read_metrics(run / "metrics.jsonl")))
            for name, environment in peers.items():
                output = call([sys.executable, __file__, arguments.corpus, f"--peer-run={run}"], threads | environment)
                speeds[name].append(median_speed(json.loads(output)))
    ours = statistics.median(speeds["maskwright"])
    for name, values in speeds.items():
        ratio = f"  ratio {ours / statistics.median(values):.2f}×" if name in peers else ""
        print(f"{name:38}{statistics.median(values):7,.0f} tokens/s ({min(values):,.0f} to {max(values):,.0f}){ratio}")


if __name__ == "__main__":
    main()
