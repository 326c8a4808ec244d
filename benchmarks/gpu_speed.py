"""Checks and times the attention kernels, and BERT-base, GPT-2 and XLNet steps beside transformers, on one GPU.

    python benchmarks/gpu_speed.py [--output figures.json]

It runs from a checkout with nothing of ours installed, and needs no network, corpus, DeepSpeed, Beam or pydantic.
`--tiny` runs the same code in seconds, on a CPU if need be, and its times mean nothing.

A kernel is held to the reference, and timed forward and backward. A step is forward, backward, clipping and fused
AdamW, on the same made-up rows under the same autocast, with no dropout and with neither model compiled. Before a
model is timed, its loss and gradient with the chosen kernels are held to those with SDPA. The peer has SDPA, but for
XLNet, where transformers offers none. Times are medians, with the least and the most. The status is 1 if a check
fails or time runs out.
"""

import argparse
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from benchmarks.without_pydantic import pydantic_or_stand_in, recipe_config

with pydantic_or_stand_in():
    from pipeline.config.schema import Config
    from pipeline.samplers.example import Example
    from training.data.batch import Batch
    from training.kernel_check import TOLERANCES, check_kernel, random_inputs, run_both_ways, settle_kernels
    from training.kernel_probes import probes
    from training.layers.attention import Call, rehearsal
    from training.layers.grid import Grid
    from training.layers.state import Carried
    from training.models import build_model

# Each recipe's rows and their length.
BATCHES = {"bert": (128, 128), "gpt2": (16, 1024), "xlnet": (16, 512)}
TINY = {"model.layers": 2, "model.width": 32, "model.heads": 2, "tokenizer.vocab_size": 400}
WARM_UP, TIMED_TOGETHER = 3, 5


class Bench:
    def __init__(self, device: torch.device, is_tiny: bool) -> None:
        self.device, self.is_tiny = device, is_tiny
        self.dtype = torch.bfloat16 if device.type == "cpu" or torch.cuda.is_bf16_supported(False) else torch.float16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype)

    def milliseconds(self, rivals: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
        """The median, least and most of each. They take turns, so that a drifting clock rate favours none."""
        warm_up, together, repeats = (1, 1, 2) if self.is_tiny else (WARM_UP, TIMED_TOGETHER, 7)

        def timed(work: Callable[[], object], count: int) -> float:
            started = time.perf_counter()
            for _ in range(count):
                work()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            return (time.perf_counter() - started) * 1000 / count

        for work in rivals.values():
            timed(work, warm_up)
        rounds = [[timed(work, together) for work in rivals.values()] for _ in range(repeats)]
        times = zip(rivals, zip(*rounds, strict=True), strict=True)
        return {name: [statistics.median(values), min(values), max(values)] for name, values in times}


def measure_kernels(bench: Bench, call: Call) -> dict:
    verdicts = {kernel: check_kernel(kernel, call) for kernel in call.kernels()}
    inputs, sound = random_inputs(call), [kernel for kernel, verdict in verdicts.items() if not verdict.problem]
    return {
        "errors": {kernel: verdict.error for kernel, verdict in verdicts.items()},
        "ms": bench.milliseconds({kernel: partial(run_both_ways, kernel, call, *inputs) for kernel in sound}),
        "problems": [f"{kernel}: {verdict.problem}" for kernel, verdict in verdicts.items() if verdict.problem],
    }


def made_up_batch(config: Config, rows: int) -> Batch:
    draws, length, examples = np.random.default_rng(0), config.data.seq_len, []
    for row in range(rows):
        # As in BERT's data, a tenth of the rows are short.
        size = int(draws.integers(length // 4, length)) if config.recipe == "bert" and row % 10 == 9 else length
        ids, segments = draws.integers(5, config.tokenizer.vocab_size, size), np.arange(size) * 2 // size
        if config.recipe == "gpt2":
            examples.append(replace(Example.of(ids, np.arange(size)), target_ids=np.roll(ids, -1)))
            continue
        targets = np.sort(draws.choice(size, round(size * config.objective.mask_rate), replace=False))
        example, levels = replace(Example.of(ids, targets), segment_ids=segments), np.zeros(size, np.int64)
        levels[targets] = 1 + draws.permutation(len(targets))
        own = {"levels": levels, "is_reversed": 2 * row >= rows}
        examples.append(replace(example, **own if config.recipe == "xlnet" else {"labels": {"pair_label": row % 2}}))
    return Batch.of(examples, continues=True)


def peer_of(config: Config, batch: Batch) -> tuple[torch.nn.Module, dict]:
    """transformers' model of the same shape, and the same rows as it takes them."""
    ours, words, pad = config.transformer, config.tokenizer.vocab_size, Grid.of_tokens(batch).pad
    inputs = {"input_ids": pad(batch.input_ids)}
    if config.recipe == "gpt2":
        shape = {"n_embd": ours.width, "n_layer": ours.layers, "n_head": ours.heads, "n_positions": config.context}
        plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {"use_cache": False}
        settings = transformers.GPT2Config(
            vocab_size=words, activation_function="gelu_pytorch_tanh", attn_implementation="sdpa", **shape, **plain
        )
        return transformers.GPT2LMHeadModel(settings), inputs | {"labels": inputs["input_ids"]}
    inputs["token_type_ids"] = pad(batch.segment_ids)
    if config.recipe == "bert":
        shape = {"hidden_size": ours.width, "num_hidden_layers": ours.layers, "num_attention_heads": ours.heads}
        plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        settings = transformers.BertConfig(
            vocab_size=words, intermediate_size=ours.inner_width, attn_implementation="sdpa", **shape, **plain
        )
        labels = torch.full_like(batch.input_ids, -100).index_copy(0, batch.target_indices, batch.target_ids)
        inputs |= {"attention_mask": pad(torch.ones_like(labels)), "labels": pad(labels + 100) - 100}
        return transformers.BertForPreTraining(settings), inputs | {"next_sentence_label": batch.labels["pair_label"]}
    shape = {"d_model": ours.width, "n_layer": ours.layers, "n_head": ours.heads, "d_inner": ours.inner_width}
    stream = {"mem_len": ours.memory, "reuse_len": config.objective.reused(config.data.seq_len), "bi_data": True}
    settings = transformers.XLNetConfig(vocab_size=words, dropout=0.0, use_mems_train=True, **shape, **stream)
    by_target, levels = Grid.of_targets(batch).pad, pad(batch.levels)
    mapping = F.one_hot(by_target(batch.positions[batch.target_indices]), config.data.seq_len).float()
    hidden = (levels[:, None, :] > levels[:, :, None]).float() + mapping.mT @ mapping
    inputs |= {"perm_mask": hidden, "target_mapping": mapping, "labels": by_target(batch.target_ids)}
    return transformers.XLNetLMHeadModel(settings), inputs


def stepper(bench: Bench, model: torch.nn.Module, loss_of: Callable[[], torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        with bench.autocast():
            loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure_steps(bench: Bench, recipe: str) -> dict:
    rows, length = (10, 24) if bench.is_tiny else BATCHES[recipe]
    changes = {"data.seq_len": length, "model.dropout": 0.0} | (TINY if bench.is_tiny else {})
    config = recipe_config(recipe, changes | ({"model.memory": 16} if bench.is_tiny and recipe == "xlnet" else {}))
    on_cpu = made_up_batch(config, rows)
    model, batch = build_model(config, config.tokenizer.vocab_size).to(bench.device), on_cpu.to(bench.device)
    counts, carried = model.counts(on_cpu), Carried()

    def our_loss(carried: Carried = carried) -> torch.Tensor:
        return sum(score.loss / counts[name] for name, score in model(batch, carried).items())

    def loss_and_gradient() -> tuple[torch.Tensor, torch.Tensor]:
        with bench.autocast():
            loss = our_loss(Carried(carried.tensors))
        return loss.detach(), torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(model.parameters()))])

    with rehearsal(), torch.no_grad(), bench.autocast():
        for _ in range(2):  # Fills XLNet's memory.
            our_loss()
    with rehearsal() as calls:
        expected = loss_and_gradient()
    kernels = settle_kernels(calls, dropout=0.0)
    found = loss_and_gradient()
    errors = [float((one - other).norm() / other.norm()) for one, other in zip(found, expected, strict=True)]
    limits = TOLERANCES[bench.dtype] / 10, TOLERANCES[bench.dtype]

    peer, inputs = peer_of(config, batch)
    peer.to(bench.device).train()

    def their_loss() -> torch.Tensor:
        output = peer(**inputs)
        inputs.update({"mems": output.mems} if recipe == "xlnet" else {})
        return output.loss

    steps = {"maskwright": stepper(bench, model, our_loss), "transformers": stepper(bench, peer, their_loss)}
    times = bench.milliseconds(steps)
    return {
        "kernels": kernels,
        "loss": float(found[0]),
        "errors": dict(zip(("loss", "gradient"), errors, strict=True)),
        "ms": times,
        "tokens_per_second": {name: len(batch.input_ids) / ms[0] * 1000 for name, ms in times.items()},
        "ratio": times["transformers"][0] / times["maskwright"][0],
        "problems": [
            f"its {name} differs by {error:.2g} from that with SDPA"
            for name, error, limit in zip(("loss", "gradient"), errors, limits, strict=True)
            if not error <= limit
        ],
    }


def describe(name: str, figures: dict) -> str:
    lines = [name + (f": {figures['ratio']:.2f}×, by {' and '.join(figures['kernels'])}" if "ratio" in figures else "")]
    for rival, (median, least, most) in figures.get("ms", {}).items():
        speed, error = figures.get("tokens_per_second", {}).get(rival), figures["errors"].get(rival)
        more = f"{speed:,.0f} tokens/s" if speed else f"error {error:.1e}"
        lines.append(f"  {rival:14}{median:9.2f} ms ({least:.2f} to {most:.2f})  {more}")
    return "\n".join(lines + [f"  FAILED: {problem}" for problem in figures["problems"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--minutes", type=float, default=7, help="after which no further part starts")
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each part")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if not (torch.cuda.is_available() or arguments.tiny):
        parser.error("torch sees no GPU. Add --tiny to try the code on a CPU.")
    bench = Bench(torch.device("cuda" if torch.cuda.is_available() else "cpu"), arguments.tiny)
    transformers.logging.set_verbosity_error()
    machine = {
        "device": torch.cuda.get_device_name() if bench.device.type == "cuda" else "cpu",
        "precision": str(bench.dtype),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    sizes = {"rows": 2, "length": 24} if arguments.tiny else {"rows": 16, "length": 512, "heads": 12}
    calls = probes(bench.device, bench.dtype, **sizes)
    # The kernels come first: a model's check would take a failed one out of their list.
    parts = {f"{name} attention": partial(measure_kernels, bench, call) for name, call in calls.items()}
    parts |= {f"{recipe} step": partial(measure_steps, bench, recipe) for recipe in BATCHES}
    results = {}
    for name, measure in parts.items():
        try:
            results[name] = measure() if time.monotonic() < deadline else {"problems": ["time ran out before it"]}
        except Exception as error:  # The other parts still have something to tell.
            traceback.print_exc()
            results[name] = {"problems": [f"{type(error).__name__}: {error}"]}
        print(describe(name, results[name]), flush=True)
        if arguments.output:
            arguments.output.write_text(json.dumps(machine | {"parts": results}, indent=1))
    sys.exit(any(figures["problems"] for figures in results.values()))


if __name__ == "__main__":
    main()
