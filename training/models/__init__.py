"""Models. A new objective adds its model here."""

import torch

from pipeline.config.continual import ContinualObjective
from pipeline.config.entities import EntityObjective
from pipeline.config.objectives import FragmentObjective, MaskedObjective, NextTokenObjective, PermutationObjective
from pipeline.config.schema import Config
from pipeline.draws import derive_key
from training.models.base import Model
from training.models.causal_lm import CausalLM
from training.models.continual_lm import ContinualLM
from training.models.encoder_decoder import EncoderDecoder
from training.models.entity_lm import EntityLM
from training.models.language_model import LanguageModel
from training.models.masked_lm import MaskedLM
from training.models.permutation_lm import PermutationLM
from training.models.task_model import TaskModel
from training.models.transformer import initialise

_HEAD_STD = 0.02
_MODELS: dict[type, type[LanguageModel]] = {
    ContinualObjective: ContinualLM,
    EntityObjective: EntityLM,
    MaskedObjective: MaskedLM,
    NextTokenObjective: CausalLM,
    PermutationObjective: PermutationLM,
    FragmentObjective: EncoderDecoder,
}


def build_model(config: Config, vocab_size: int) -> LanguageModel:
    """With the initial weights that `config.seed` decides."""
    torch.manual_seed(derive_key(config.seed, "weights"))
    model = next(model for kind, model in _MODELS.items() if isinstance(config.objective, kind))(config, vocab_size)
    initialise(model, config.model)
    return model


def with_task_heads(config: Config, model: LanguageModel) -> Model:
    """`model` itself, unless the config has tasks."""
    if not config.tasks:
        return model
    torch.manual_seed(derive_key(config.seed, "heads"))
    whole = TaskModel(config, model)
    initialise(whole.heads, config.model.model_copy(update={"init_std": _HEAD_STD}))
    whole.reuse_pretrained_heads()
    return whole
