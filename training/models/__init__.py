"""Models. A new objective adds its model here."""

from collections.abc import Callable
from typing import cast

import torch

from pipeline.config.continual import ContinualObjective
from pipeline.config.entities import EntityObjective
from pipeline.config.objectives import FragmentObjective, MaskedObjective, NextTokenObjective, PermutationObjective
from pipeline.config.schema import Config
from pipeline.rng import derive_key
from training.models.base import Model
from training.models.bidirectional_lm import BidirectionalLM
from training.models.causal_lm import CausalLM
from training.models.continual_lm import ContinualLM
from training.models.document_tables import Doc2Vec
from training.models.encoder_decoder import EncoderDecoder
from training.models.entity_lm import EntityLM
from training.models.language_model import LanguageModel
from training.models.lstm_lm import LstmLM
from training.models.masked_lm import MaskedLM
from training.models.permutation_lm import PermutationLM
from training.models.sentence_model import SentenceModel
from training.models.task_model import TaskModel
from training.models.transformer import initialise
from training.models.translator import Translator
from training.models.word_tables import Glove, Word2Vec

_HEAD_STD = 0.02
_Builder = Callable[[Config, int], LanguageModel]
_MODELS: dict[type, _Builder] = {
    ContinualObjective: ContinualLM,
    EntityObjective: EntityLM,
    MaskedObjective: MaskedLM,
    NextTokenObjective: CausalLM,
    PermutationObjective: PermutationLM,
    FragmentObjective: EncoderDecoder,
}
_RECURRENT: dict[str, _Builder] = {"lstm": LstmLM, "bilm": BidirectionalLM, "translator": Translator}
_TABLES: dict[str, _Builder] = {"word2vec": Word2Vec, "glove": Glove, "doc2vec": Doc2Vec}


def build_model(config: Config, vocab_size: int) -> LanguageModel:
    """With the initial weights that `config.seed` decides."""
    torch.manual_seed(derive_key(config.seed, "weights"))
    if config.model.kind == "sentence":  # It has no states by token, and what needs those refuses it.
        return cast(LanguageModel, SentenceModel(config, vocab_size))
    if config.model.kind != "transformer":
        return (_RECURRENT | _TABLES)[config.model.kind](config, vocab_size)
    model = next(model for kind, model in _MODELS.items() if isinstance(config.objective, kind))(config, vocab_size)
    initialise(model, config.model)
    return model


def with_task_heads(config: Config, model: LanguageModel) -> Model:
    """`model` itself, unless the config has tasks."""
    if not config.tasks:
        return model
    torch.manual_seed(derive_key(config.seed, "heads"))
    whole = TaskModel(config, model)
    if config.model.kind == "transformer" and config.finetune.head == "plain":
        initialise(whole.heads, config.model.model_copy(update={"init_std": _HEAD_STD}))
        whole.reuse_pretrained_heads()
    return whole
