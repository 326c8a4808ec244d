"""A transformers checkpoint as one of our models. V = vocabulary, H = width."""

import re
from dataclasses import replace
from typing import NamedTuple

import torch

from pipeline.config.embedding import EmbeddingConfig
from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.hub.embedding_files import MODULES_FILE, CannotEmbed, read_embedding
from pipeline.hub.given_model import is_transformers_checkpoint, no_model_at
from pipeline.hub.model_files import ModelFiles
from pipeline.hub.original import Original
from pipeline.hub.transformers_config import architecture_in, as_ours, read_their_config
from pipeline.run import events
from pipeline.tasks.framing import framing_of
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.post_processor import frame_of
from pipeline.tokenizer.pretrained import load_pretrained
from training.checkpoints.hf_weights import open_weights
from training.checkpoints.lazy_tensors import LazyTensor, LazyTensors
from training.checkpoints.original import original_of
from training.export.weight_layout import TOKENS, WeightLayout
from training.models.build import build_model
from training.models.filling import without_values
from training.models.language_model import LanguageModel


class Imported(NamedTuple):
    """A transformers checkpoint in our terms."""

    config: Config
    model: LanguageModel  # without values
    tokenizer: Tokenizer
    weights: LazyTensors  # The parameters that are not among them start afresh.
    original: Original
    cannot_embed: CannotEmbed | None  # The config then has no `embedding` settings.


def open_transformers(name: str) -> Imported:
    """Opens and checks a transformers checkpoint, by folder or hub name."""
    if not is_transformers_checkpoint(name):
        raise no_model_at(name)
    files = ModelFiles(name)
    theirs = read_their_config(files)
    config = as_ours(theirs, files)
    architecture = architecture_in(theirs)
    layout = WeightLayout(architecture, architecture.WEIGHTS, config, theirs.written)
    stored = open_weights(files)
    tokenizer = load_pretrained(name, rows=_embeddings(stored, layout, name).shape[0])
    if cannot_embed := _obstacle_to_vectors(files, config, tokenizer):
        config = config.model_copy(update={"embedding": EmbeddingConfig()})
        layout = replace(layout, config=config)
    with without_values():
        model = build_model(config, tokenizer.vocab_size)
    weights = _restored(model, layout.by_current_names(stored), layout, name)
    settings = architecture.settings(config, tokenizer)
    original = original_of(files, stored, layout, weights, tokenizer, settings, is_adopted=True)
    return Imported(config, model.eval(), tokenizer, weights, original, cannot_embed)


def _obstacle_to_vectors(files: ModelFiles, config: Config, tokenizer: Tokenizer) -> CannotEmbed | None:
    try:
        if read_embedding(files, config):
            _check_frame(files, config, tokenizer)
    except CannotEmbed as obstacle:
        return obstacle
    return None


def _check_frame(files: ModelFiles, config: Config, tokenizer: Tokenizer) -> None:
    """A text's vector depends on the special tokens around it, so an embedding model must have those that we add."""
    theirs = frame_of(files.read(HuggingFaceTokenizer.FILE_NAME) or {})
    ours = framing_of(config).around_text(tokenizer.specials, is_empty=False)
    if any(theirs) and theirs != ours:  # With none stated, the tokenizer's class decides.
        stated, needed = (
            " ".join([*map(tokenizer.piece, before), "TEXT", *map(tokenizer.piece, after)])
            for before, after in (theirs, ours)
        )
        raise CannotEmbed(
            f"The tokenizer of {files.name} frames a text as `{stated}`, and Maskwright embeds one with such a "
            f"model as `{needed}`. To use it with other vectors, give a copy of the model without {MODULES_FILE}."
        )


def _embeddings(stored: LazyTensors, layout: WeightLayout, name: str) -> LazyTensor:
    """The table [V, H]. Where the output layer is tied to it, a file may have either or both."""
    (tokens,) = layout.names_for(TOKENS)
    copies = [as_stored for as_stored, current in layout.current_names(stored).items() if current == tokens]
    if not copies or len(stored[copies[0]].shape) != 2:
        raise InputError(f"{name} has no matrix {tokens}. Check that its weights are those of its config.json.")
    for copy in copies[1:]:
        if not torch.equal(stored[copy].read().float(), stored[copies[0]].read().float()):
            raise InputError(
                f"{name} has untied output weights: {copy} is not {tokens}. Its config.json ties them, so check "
                "that the two are of one model."
            )
    return stored[copies[0]]


def _restored(model: LanguageModel, weights: LazyTensors, layout: WeightLayout, name: str) -> LazyTensors:
    """Those of the model's parameters that their `weights` have, by our names."""
    parameters, used = {}, set()
    for ours, parameter in model.named_parameters():
        names = layout.names_for(ours)
        absent = [one for one in names if one not in weights]
        if absent and ours.startswith("encoder."):
            raise InputError(f"{name} lacks the weight {absent[0]}. Check that its files are whole and of one model.")
        if absent or not names:
            continue
        try:
            restored = layout.restore(ours, weights)
        except (RuntimeError, IndexError, ValueError):
            restored = None
        if restored is None or restored.shape != parameter.shape:
            found = weights[names[0]]
            raise InputError(
                f"{name} has {names[0]} as {str(found.dtype).removeprefix('torch.')} {list(found.shape)}, which does "
                "not fit its config.json. Check that the two are of one model."
            )
        parameters[ours] = restored
        used.update(names)
    idle = re.compile("|".join(layout.architecture.IDLE + layout.architecture.SPARE))
    if unused := sorted({one.rpartition(".")[0] or one for one in weights.keys() - used if not idle.search(one)}):
        listed = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
        events.notice(f"These weights of {name} are no part of its language model, and are left out: {listed}.")
    return parameters
