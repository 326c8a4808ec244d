"""The `objective` section: one class for each way of making examples."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from pipeline.config.section import Chance, Count, NonNegative, Rate, Section, Text

if TYPE_CHECKING:
    from pipeline.config.schema import Config

Masking = Literal["token", "word", "span", "ngram", "basic", "phrase", "entity"]
# The keys that only some maskings use.
MASKING_KEYS = {"span_stop": {"span"}, "span_words": {"span"}, "units": {"phrase", "entity"}}


class BaseObjective(Section):
    MODEL: ClassVar[str] = "transformer"  # the kind that it trains

    def for_validation(self) -> Self:
        return self

    def across(self, config: "Config") -> Self:
        """One phase's objective, with what its validation takes from the run's other phases."""
        return self

    def source_tasks(self, config: "Config") -> list[int]:
        """For each of `config.sources`, in a method that gives each step to one task: which it serves. Else empty."""
        return []

    def problems(self, config: "Config") -> Iterator[str]:
        """What else in a pretraining run's settings the method cannot honour."""
        return iter(())


class MaskedObjective(BaseObjective):
    mask_rate: Rate = 0.15
    """Share of tokens to predict."""
    valid_mask_rate: Rate | None = None
    """The same for validation, if it differs."""
    max_predictions: Count | None = None
    """Most targets in an example. Unset: the rate alone decides."""
    masking: Masking = "token"
    """How targets are chosen. A fixed count of them: `token`, whole words (`word`), geometric spans of words (`span`),
    or runs of one to three tokens (`ngram`). A coin for each unit: tokens (`basic`), words and phrases (`phrase`), or
    words and entities (`entity`)."""
    valid_masking: Masking | None = None
    """The same for validation, if it differs."""
    span_stop: Rate | None = None
    """With `span` masking, the chance that a span ends after each word; 0.2 if unset."""
    span_words: Count | None = None
    """With `span` masking, most words in a drawn span; 10 if unset."""
    units: Text | None = None
    """With `phrase` or `entity` masking, a file that lists entities and phrases, one to a line. With no list and no
    spans in the documents, they are mined from the corpus."""
    span_boundary: bool = False
    """Also predict each target from the two tokens around its span."""
    static_masks: bool = False
    """When training outlasts the stored passes, repeat their masks and draw no fresh ones."""

    @property
    def masks(self) -> bool:
        """A method of several tasks may have a phase without masking."""
        return True

    def for_validation(self) -> Self:
        """Without the settings that only training's masking uses."""
        masking = self.valid_masking or self.masking
        idle = [key for key, users in MASKING_KEYS.items() if masking not in users]
        chosen = {"mask_rate": self.valid_mask_rate or self.mask_rate, "masking": masking}
        return self.model_copy(update=dict.fromkeys(idle) | chosen)


class PairedObjective(MaskedObjective):
    short_seq_rate: Chance = 0.1
    """Share of documents cut to a random shorter length in each pass (`mlm_nsp`, `knowledge`, `unified`)."""


class PairObjective(PairedObjective):
    kind: Literal["mlm_nsp"]
    """`mlm_nsp`: masked tokens and next-sentence prediction on sentence pairs."""


class PackedObjective(MaskedObjective):
    kind: Literal["mlm"]
    """`mlm`: masked tokens on packed documents that do not see each other."""


class FullSentencesObjective(MaskedObjective):
    kind: Literal["mlm_full"]
    """`mlm_full`: masked tokens on whole sentences, packed across documents."""


class DocumentSentencesObjective(MaskedObjective):
    kind: Literal["mlm_doc"]
    """`mlm_doc`: masked tokens on whole sentences of one document."""


class KnowledgeObjective(PairedObjective):
    kind: Literal["knowledge"]
    """`knowledge`: masked tokens on pairs of which half are true, and on real or fake dialogues."""


def random_pair_label(objective: object) -> int:
    return 0 if isinstance(objective, KnowledgeObjective) else 1


class UnifiedObjective(PairedObjective):
    kind: Literal["unified"]
    """`unified`: masked tokens under four attention masks."""
    mode_weights: tuple[NonNegative, NonNegative, NonNegative, NonNegative] = (2, 1, 1, 2)
    """How often an example is bidirectional, left to right, right to left, or sequence to sequence (`unified`)."""

    @model_validator(mode="after")
    def _some_mode(self) -> Self:
        if not any(self.mode_weights):
            raise ValueError("objective.mode_weights are all 0. Give at least one mode a weight.")
        return self


class ShiftedObjective(BaseObjective):
    """A target is the token that follows its position."""


class NextTokenObjective(ShiftedObjective):
    """Every token is predicted from those before it."""


class CausalObjective(NextTokenObjective):
    kind: Literal["causal"]
    """`causal`: the next token, in windows of joined documents."""
    isolate_documents: bool = False
    """Keep attention inside a document, and restart the positions at each (`causal`)."""


class SummaryObjective(NextTokenObjective):
    kind: Literal["summary"]
    """`summary`: the next token, in a document's body followed by its first paragraph."""


class StreamObjective(BaseObjective):
    strand_length: Count = 32
    """Consecutive examples that a batch row reads before its memory or state resets (the streams)."""


class CausalStreamObjective(StreamObjective, NextTokenObjective):
    kind: Literal["causal_stream"]
    """`causal_stream`: the next token, in consecutive segments."""


class PermutationObjective(StreamObjective):
    kind: Literal["permutation"]
    """`permutation`: some of a segment's tokens, in a random order."""
    mask_rate: Rate = 1 / 6
    """Share of tokens to predict."""
    reuse_len: Count | None = None
    """Tokens by which a stream advances, and which enter the memory; half of `data.seq_len` if unset
    (`permutation`)."""
    reverse: bool = True
    """Read every other strand backwards (`permutation`)."""

    def reused(self, seq_len: int) -> int:
        return self.reuse_len or seq_len // 2


class FragmentObjective(BaseObjective):
    kind: Literal["fragment"]
    """`fragment`: a decoder restores the masked part of a sentence."""
    fragment_rate: Rate | None = 0.5
    """Share of a sentence to mask; 1 is all of it (`fragment`)."""
    fragment_tokens: Count | None = None
    """Tokens to mask, in place of `objective.fragment_rate` (`fragment`)."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.fragment_rate is None) == (self.fragment_tokens is None):
            raise ValueError("Set one of objective.fragment_rate and objective.fragment_tokens, and the other to null.")
        return self
