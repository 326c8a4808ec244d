"""The objectives of BERT, RoBERTa, SpanBERT and ModernBERT."""

from typing import Literal

from pipeline.config.objectives import MaskedObjective, PairedObjective


class PairObjective(PairedObjective):
    """BERT's objective: masked language modelling with next-sentence prediction."""

    SPLITS_SEQUENCES = True

    kind: Literal["mlm_nsp"]
    """`mlm_nsp`: masked language modelling and next-sentence prediction on sentence pairs."""


class PackedObjective(MaskedObjective):
    """ModernBERT's objective: masked language modelling on packed documents."""

    SPLITS_SEQUENCES = True

    kind: Literal["mlm"]
    """`mlm`: masked language modelling on packed documents that do not attend to each other."""

    @property
    def needs_marks(self) -> bool:
        return not self.maskings <= {"token", "ngram", "basic"}

    @property
    def packs_sequences(self) -> bool:
        return True


class FullSentencesObjective(MaskedObjective):
    """RoBERTa's objective: masked language modelling on sentences that are packed across documents."""

    SPLITS_SEQUENCES = True

    kind: Literal["mlm_full"]
    """`mlm_full`: masked language modelling on whole sentences, packed across documents."""


class DocumentSentencesObjective(MaskedObjective):
    """SpanBERT's objective: masked language modelling on the sentences of one document."""

    SPLITS_SEQUENCES = True

    kind: Literal["mlm_doc"]
    """`mlm_doc`: masked language modelling on whole sentences of one document."""
