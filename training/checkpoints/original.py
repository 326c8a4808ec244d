"""Taking a checkpoint's `Original`: its files, and the tensors that we may not train."""

from collections.abc import Iterable
from typing import Any

import torch
from safetensors.torch import save

from pipeline.hub.model_files import ModelFiles
from pipeline.hub.original import Original, read_side_files
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.pretrained import read_settings
from training.checkpoints.lazy_tensors import LazyTensors
from training.export.weight_layout import POSITIONS, TOKENS, WeightLayout

# The position table's rows before its first position, which no text reads.
UNREAD_POSITIONS = "unread_positions"


def original_of(
    files: ModelFiles,
    stored: LazyTensors,
    layout: WeightLayout,
    parameters: Iterable[str],
    tokenizer: Tokenizer,
    settings: dict[str, Any],
    is_adopted: bool,
) -> Original:
    """Returns what a checkpoint has beside our model of it, which has these `parameters`.

    `stored` are its tensors, and `settings` is the config.json that we would write for it.
    """
    architecture, taken = layout.architecture, layout.all_names_for(parameters)
    weights = layout.by_current_names(stored)
    spare = {name: weight for name, weight in weights.items() if name not in taken or architecture.is_spare(name)}
    if rows := architecture.unread_positions(layout.settings):
        spare[UNREAD_POSITIONS] = weights[layout.names_for(POSITIONS)[0]].map(lambda table: table[:rows])
    values = read_settings(files).values
    return Original(
        config=layout.config,
        settings=settings,
        tokenizer=tokenizer.fingerprint,
        specials=tokenizer.specials,
        tokenizer_settings={key: value for key, value in values.items() if key != "added_tokens_decoder"},
        adopted_rows=tokenizer.vocab_size if is_adopted else None,
        dtype=name_of(weights[layout.names_for(TOKENS)[0]].dtype),
        dtypes={name: name_of(weight.dtype) for name, weight in stored.items()},
        files=read_side_files(files, layout.config),
        spare=save({name: weight.read().contiguous().clone() for name, weight in spare.items()}),
    )


def name_of(dtype: torch.dtype) -> str:
    """Returns a dtype's name in config.json."""
    return str(dtype).removeprefix("torch.")
