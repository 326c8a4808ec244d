"""A model's likeliest tokens for each `[MASK]` in a text."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pipeline.config.objectives import MaskedObjective, PermutationObjective
from pipeline.errors import InputError
from pipeline.samplers.example import Example
from training.data.batch import Batch
from training.inference.load_model import Trained


@torch.no_grad()
def fill_masks(trained: Trained, texts: list[str], top_k: int) -> list[dict[str, Any]]:
    """For each text, `masks` has a list of candidates for each mask in it."""
    config = trained.config
    if not isinstance(config.objective, MaskedObjective | PermutationObjective):
        if not config.model.layers or config.model.kind == "sentence":
            raise InputError(f"A `{config.recipe}` model knows no mask. Use `maskwright embed` or `evaluate`.")
        if config.model.kind == "bilm":
            raise InputError(f"A `{config.recipe}` model knows no mask. Use `maskwright embed` or `finetune`.")
        raise InputError(f"A `{config.recipe}` model writes from left to right. Use `maskwright generate`.")
    trained.require_vocabulary_head()
    results = []
    for text in texts:
        prompt = trained.read_prompt(text)
        ids = np.array(prompt.ids)
        is_mask = ids == trained.tokenizer.specials.mask
        if not is_mask.any():
            raise InputError(f"There is no [MASK] in “{text}”. Put one where a token should be predicted.")
        if len(ids) > config.context:
            raise InputError(f"A text has {len(ids)} tokens, and the model takes {config.context}. Shorten it.")
        example = Example.of(ids, np.flatnonzero(is_mask))
        if isinstance(config.objective, PermutationObjective):
            # The masks come last in the order, all at once, so nothing sees them.
            example = replace(example, levels=is_mask.astype(int), segment_ids=np.array(prompt.type_ids))
        logits = trained.model.logits(Batch.of([example]).to(trained.device))
        best = logits.softmax(1).topk(min(top_k, logits.shape[1]))
        masks = [
            [
                {"token": trained.tokenizer.decode([token]).strip(), "id": token, "probability": probability}
                for token, probability in zip(tokens, probabilities, strict=True)
            ]
            for tokens, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
        results.append({"text": text, "masks": masks})
    return results
