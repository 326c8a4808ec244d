"""A model's likeliest tokens for each `[MASK]` in a text."""

from typing import Any

import numpy as np
import torch

from pipeline.errors import InputError
from pipeline.marks import SEQUENCE
from pipeline.shards.reader import Example
from training.data.batch import Batch
from training.trained import Trained


@torch.no_grad()
def fill_masks(trained: Trained, texts: list[str], top_k: int) -> list[dict[str, Any]]:
    """For each text, `masks` has a list of candidates for each mask in it."""
    tokenizer, mask = trained.prompt_tokenizer(), trained.special_names()["mask"]
    results = []
    for text in texts:
        if text.encode(errors="replace").decode() != text:
            raise InputError(f"{text!a} is not valid UTF-8. Check the terminal's encoding.")
        ids = np.array(tokenizer.encode(text.replace("[MASK]", mask)).ids)
        positions = np.flatnonzero(ids == trained.tokenizer.specials.mask)
        if not len(positions):
            raise InputError(f"There is no [MASK] in “{text}”. Put one where a token should be predicted.")
        if len(ids) > trained.config.data.seq_len:
            raise InputError(
                f"A text has {len(ids)} tokens, and the model takes {trained.config.data.seq_len}. Shorten it."
            )
        marks = np.where(np.arange(len(ids)) == 0, SEQUENCE, 0)
        example = Example(ids, ids, marks, np.zeros_like(ids), positions, documents=[], labels={})
        logits, _ = trained.model.logits(Batch.of([example]))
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
