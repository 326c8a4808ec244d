"""Models. A new objective adds its model here."""

import torch

from pipeline.config.schema import Config
from pipeline.draws import derive_key
from training.models.masked_lm import MaskedLM


def build_model(config: Config, vocab_size: int) -> MaskedLM:
    """With the initial weights that `config.seed` decides."""
    torch.manual_seed(derive_key(config.seed, "weights"))
    return MaskedLM(config.model, vocab_size, config.data.seq_len, pairs=config.objective.kind == "mlm_nsp")
