"""The objectives of GPT, Llama and Transformer-XL."""

from collections.abc import Iterator
from typing import Literal

from pipeline.config.objectives import NextTokenObjective, StreamObjective
from pipeline.config.schema import Config


class CausalObjective(NextTokenObjective):
    """GPT's objective."""

    SPLITS_SEQUENCES = True
    READS_BOS = True

    kind: Literal["causal"]
    """`causal`: causal language modelling (next-token prediction) on windows of concatenated documents."""
    isolate_documents: bool = False
    """Document masking: keep attention inside each document, and restart the positions at each (`causal`)."""

    @property
    def needs_marks(self) -> bool:
        return False

    @property
    def packs_sequences(self) -> bool:
        return self.isolate_documents

    def phase_problems(self, phase: Config) -> Iterator[str]:
        if self.isolate_documents and (phase.transformer.block_size or phase.transformer.compression):
            yield "objective.isolate_documents cannot hold with model.block_size or model.compression. Remove one."


class CausalStreamObjective(StreamObjective, NextTokenObjective):
    """Transformer-XL's objective."""

    MODEL_OPTIONS = NextTokenObjective.MODEL_OPTIONS | {"memory"}
    READS_BOS = True

    kind: Literal["causal_stream"]
    """`causal_stream`: causal language modelling on consecutive segments, as in Transformer-XL."""

    @property
    def needs_marks(self) -> bool:
        return False
