"""How much of the hardware a run uses."""

import math
import resource
import sys
import time
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from training.data.batch import Batch
from training.devices import DTYPES
from training.layers.state import Carried

if TYPE_CHECKING:
    from training.engine import Engine

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that fits is taken.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


def peak_memory(device: torch.device) -> int:
    """Bytes, since this process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_tokens_per_second(engine: "Engine", batch: Batch) -> float:
    """The speed at which MFU would be 1. Called on all processes."""
    carried = Carried()
    for _ in range(-(-engine.config.model.memory // (engine.config.data.seq_len // 2))):
        engine.score(replace(batch, continues=True), carried)  # Fills the memory.
    # The compiler would give up for good on a function that it first met under the counter.
    with torch.compiler.set_stance("force_eager"), count_flops() as counter:
        engine.score(replace(batch, continues=True), carried)
    flops = max(1, counter.get_total_flops())  # Tables of vectors may have no product to count.
    per_token = 3 * flops / len(batch.input_ids)  # The backward pass costs two forward ones.
    return engine.layout.processes * peak_flops(engine.device, engine.layout.precision) / per_token


def count_flops() -> FlopCounterMode:
    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(query, key, value)

    def lstm(inputs: Any, input_weight: Any, state_weight: Any, *_: Any, **__: Any) -> int:
        return 2 * math.prod(inputs[:2]) * (math.prod(input_weight) + math.prod(state_weight))

    unknown_to_torch = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
        torch.ops.aten.mkldnn_rnn_layer: lstm,
        torch.ops.aten._cudnn_rnn: lambda inputs, weights, *_, **__: lstm(inputs, *weights[:2]),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest, **__: (
            2 * attention(*rest)
        ),
        torch.ops.aten.mkldnn_rnn_layer_backward: lambda *shapes, **_: 2 * lstm(*shapes),
    }
    return FlopCounterMode(display=False, custom_mapping=unknown_to_torch)


@cache
def peak_flops(device: torch.device, precision: str) -> float:
    """From the data sheet where we have it, and otherwise the fastest of a few large products."""
    is_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if is_gpu and precision != "fp32" else ""
    if listed := next((peak for model, peak in _PEAKS.items() if model in name), None):
        return listed * 1e12
    size = 4096 if is_gpu else 768
    matrix, seconds = torch.full((size, size), 0.01, dtype=DTYPES[precision], device=device), [0.0]
    while len(seconds) < 10 and sum(seconds) < 0.5:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds[1:])
