"""`train.deepspeed`: what may be handed on to DeepSpeed, which itself passes over unknown sections in silence."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

# The others would take over the precision, the optimizer, the batch or the checkpoints.
_SECTIONS = ("zero_optimization", "comms_logger", "wall_clock_breakdown", "memory_breakdown", "steps_per_print")
_OUR_KEYS = {
    r"zero_optimization\.stage": "train.zero",
    r"zero_optimization\.(cpu_offload.*|offload_\w+(\.device|\.nvme_path|\.ratio|\.super_offload)?)": "train.offload",
    r"(fp16|bf16|amp|torch_autocast)\b.*": "train.precision",
    r"(optimizer|scheduler)\b.*": "train.optimizer and train.schedule",
    r"train_.*|gradient_accumulation_steps": "train.batch_size and train.micro_batch_size",
    r"gradient_clipping": "train.clip",
    r"activation_checkpointing\b.*": "train.activation_checkpointing",
}


def read_passthrough(written: Any) -> Any:
    """With dotted keys."""
    if not isinstance(written, dict):
        return written or {}
    settings = {key: value for key, value in _leaves(written, "") if value is not None}
    for key in settings:
        for pattern, ours in _OUR_KEYS.items():
            if re.fullmatch(pattern, key):
                raise ValueError(f"`{key}` is decided by {ours}. Set that instead.")
        if key.partition(".")[0] not in _SECTIONS or key in ("zero_optimization", "comms_logger"):
            raise ValueError(f"`{key}` cannot be passed on. Use a setting within {', '.join(_SECTIONS)}.")
    return settings


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, str):  # As the command line gives all values. YAML takes 5e8 for text.
            with suppress(ValueError, yaml.YAMLError):
                value = float(value) if re.fullmatch(r"[\d.]+e\d+", value) else yaml.safe_load(value)
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
