"""How a run is laid over the hardware. It may change between two starts, and moves the loss only by rounding."""

from typing import Literal

from pydantic import BaseModel

Precision = Literal["bf16", "fp16", "fp32"]

MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


class Layout(BaseModel):
    device: Literal["cpu", "cuda"]
    processes: int
    zero: int
    precision: Precision
    micro_batch_size: int
