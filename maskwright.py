"""Maskwright: pretrain language models from raw text.

docs/reference/python.md describes the names for using it, and docs/guides/adding-a-method.md those for extending it.
"""

# ruff: noqa: F401  The imports below are for type checkers.

import importlib
from typing import TYPE_CHECKING, Any

from pipeline import __version__

if TYPE_CHECKING:
    from launch.api import Model, compare, finetune, load, plan, run
    from launch.shards import Shards
    from pipeline.audit.figures import Figure
    from pipeline.audit.masked import MaskedAudit
    from pipeline.audit.method import Audit, Label
    from pipeline.audit.pairs import PairAudit
    from pipeline.audit.sample import StoredPass
    from pipeline.config.model import OtherModelConfig
    from pipeline.config.objectives import LabelHead, MaskedObjective, NextTokenObjective, PairedObjective
    from pipeline.config.schema import Config, Objective
    from pipeline.errors import Failure, InputError
    from pipeline.hub.architecture import Architecture, TaskHead
    from pipeline.hub.config_keys import Choice, Derived, Number, Only, Whole
    from pipeline.methods.registry import Family, Method
    from pipeline.ragged import Ragged
    from pipeline.rng import below, open_stream, uniform
    from pipeline.sampling.base import Cuts, Sampler, for_many_rows
    from pipeline.sampling.example import Example
    from pipeline.sampling.layout import Rows
    from pipeline.sampling.masked import MaskedSampler
    from pipeline.sampling.next_token import CausalSampler
    from pipeline.sampling.pairs import PairSampler
    from pipeline.sampling.view import Piece, View
    from pipeline.shards.store import Store
    from pipeline.tasks.framing import CausalFraming, Framing
    from preprocess.job import Job, Stage
    from preprocess.methods.base import Preprocessing
    from training.data.batch import Batch
    from training.inference.generation.decoders import CausalDecoder, Decoder
    from training.layers.cross_entropy import Score
    from training.models.causal_lm import CausalLM
    from training.models.coupled_model import CoupledModel
    from training.models.language_model import LanguageModel
    from training.models.masked_lm import MaskedLM
    from training.models.transformer_lm import TransformerLM

# Each name is imported at its first use, as torch takes seconds to import and Beam's workers do not have it.
_NAMES_BY_MODULE = {
    "pipeline.errors": ["Failure", "InputError"],
    "launch.api": ["Model", "compare", "finetune", "load", "plan", "run"],
    "launch.shards": ["Shards"],
    "pipeline.methods.registry": ["Family", "Method"],
    "pipeline.config.schema": ["Config", "Objective"],
    "pipeline.config.model": ["OtherModelConfig"],
    "pipeline.config.objectives": ["LabelHead", "MaskedObjective", "NextTokenObjective", "PairedObjective"],
    "pipeline.hub.architecture": ["Architecture", "TaskHead"],
    "pipeline.hub.config_keys": ["Choice", "Derived", "Number", "Only", "Whole"],
    "pipeline.ragged": ["Ragged"],
    "pipeline.rng": ["below", "open_stream", "uniform"],
    "pipeline.shards.store": ["Store"],
    "pipeline.sampling.base": ["Cuts", "Sampler", "for_many_rows"],
    "pipeline.sampling.example": ["Example"],
    "pipeline.sampling.layout": ["Rows"],
    "pipeline.sampling.masked": ["MaskedSampler"],
    "pipeline.sampling.next_token": ["CausalSampler"],
    "pipeline.sampling.pairs": ["PairSampler"],
    "pipeline.sampling.view": ["Piece", "View"],
    "pipeline.tasks.framing": ["CausalFraming", "Framing"],
    "pipeline.audit.figures": ["Figure"],
    "pipeline.audit.method": ["Audit", "Label"],
    "pipeline.audit.masked": ["MaskedAudit"],
    "pipeline.audit.pairs": ["PairAudit"],
    "pipeline.audit.sample": ["StoredPass"],
    "preprocess.job": ["Job", "Stage"],
    "preprocess.methods.base": ["Preprocessing"],
    "training.data.batch": ["Batch"],
    "training.layers.cross_entropy": ["Score"],
    "training.inference.generation.decoders": ["CausalDecoder", "Decoder"],
    "training.models.causal_lm": ["CausalLM"],
    "training.models.coupled_model": ["CoupledModel"],
    "training.models.language_model": ["LanguageModel"],
    "training.models.masked_lm": ["MaskedLM"],
    "training.models.transformer_lm": ["TransformerLM"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = ["__version__", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'maskwright' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULES[name]), name)
