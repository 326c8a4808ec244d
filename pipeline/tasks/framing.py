"""How a method puts special tokens around texts: in a task's examples, in prompts, and for embeddings."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pipeline.config.schema import Config
from pipeline.sampling.example import Example
from pipeline.sampling.layout import CLS_AFTER, CLS_BEFORE, NEW_SEQUENCE, OPENS_DOCUMENT, SEP_AFTER, Range
from pipeline.shards.marks import SEQUENCE
from pipeline.tokenizer.base import Specials


class Part(NamedTuple):
    """A stretch of one stored text."""

    document: int
    start: int
    length: int


@dataclass(slots=True)
class Draft:
    """An example in the making. It may hold several sequences, which do not see each other."""

    ranges: list[Range] = field(default_factory=list)
    positions: MutableSequence[int] = field(default_factory=list)  # of the tokens from which something is predicted
    answers: MutableSequence[float] = field(default_factory=list)  # one for each
    length: int = 0

    def add(self, part: Part, flags: int) -> int:
        """Appends a range, and returns the position at which its text begins."""
        begin = self.length + bool(flags & CLS_BEFORE) + bool(flags & OPENS_DOCUMENT)
        self.ranges.append((*part, flags))
        self.length = begin + part.length + bool(flags & SEP_AFTER) + bool(flags & CLS_AFTER)
        return begin

    def packed(self) -> "Draft":
        """Returns a copy that takes a fraction of the memory."""
        return Draft(self.ranges[:], array("I", self.positions), array("f", self.answers), self.length)


class Framing:
    """BERT's framing, `[CLS] A [SEP] B [SEP]`, in which [CLS] stands for the whole. RoBERTa doubles the first [SEP]."""

    OPENING: ClassVar[int] = CLS_BEFORE  # the layout flags of a sequence's first range
    CLOSING: ClassVar[int] = SEP_AFTER  # and of its last
    READS_LAST: ClassVar[bool] = False  # whether the last token stands for the whole, and not the first
    PADDING_SIDE: ClassVar[str] = "right"  # of the exported tokenizer
    DRAWS_TARGETS: ClassVar[bool] = False  # whether each epoch predicts other tokens of a translation

    def __init__(self, config: Config) -> None:
        self.config, self._seq_len = config, config.data.seq_len
        self._second_segment = int(config.has_token_types)
        self._doubles = config.doubles_separator

    def room(self, parts: int) -> int:
        """Returns the number of tokens that the texts of one sequence may have."""
        separators = parts + 1 if self._doubles and parts > 1 else parts
        return self._seq_len - 1 - separators

    def fit(self, parts: list[Part], room: int | None = None) -> list[Part]:
        """Returns the texts truncated to the room that there is, the longer one first."""
        room = self.room(len(parts)) if room is None else room
        most = max(room - min(part.length for part in parts), -(-room // 2)) if parts[1:] else room
        first = parts[0]._replace(length=min(parts[0].length, most))
        return [first, *(part._replace(length=min(part.length, room - first.length)) for part in parts[1:])]

    def add_sequence(self, draft: Draft, parts: list[Part]) -> tuple[int, int]:
        """Appends a sequence. Returns the position that stands for the whole, and where its last text begins."""
        start = draft.length
        begin = draft.add(parts[0], NEW_SEQUENCE | self.OPENING | (SEP_AFTER if parts[1:] else self.CLOSING))
        for second in parts[1:]:
            if self._doubles:
                draft.add(second._replace(length=0), SEP_AFTER)
            begin = draft.add(second, self.CLOSING | self._second_segment)
        return draft.length - 1 if self.READS_LAST else start, begin

    def add_translation(self, draft: Draft, source: Part, target: Part) -> None:
        """Appends both texts, and sets the positions from which the target's tokens and its end are predicted."""
        first = self.place_translation(draft, source, target)
        draft.positions = list(range(first, first + target.length + 1))
        draft.answers = [0] * len(draft.positions)  # The sampler reads them from the text.

    def place_translation(self, draft: Draft, source: Part, target: Part) -> int:
        """Appends both texts, and returns the position that predicts the target's first token.

        A method that `WRITES_TEXT` defines it.
        """
        raise NotImplementedError

    def fill_translation(self, example: Example, plan: dict[str, Any], mask_id: int) -> Example:
        """Returns a laid-out translation with its inputs and targets. A method that `WRITES_TEXT` defines it."""
        raise NotImplementedError

    def fill_sequences(self, example: Example, mask_id: int) -> Example:
        """Returns the laid-out example of any task but seq2seq as the model reads it."""
        return example

    def templates(self, names: dict[str, str]) -> tuple[list[str], list[str]]:
        """Returns the tokenizer's templates for one text and for two. `names` has the special tokens by role."""
        cls, sep, second = names["cls"], names["sep"], int(self.config.model.segments > 1)
        between = [sep, sep] if self._doubles else [sep]
        return [cls, "$A", sep], [cls, "$A", *between, f"$B:{second}", f"{sep}:{second}"]

    def around_text(self, specials: Specials, is_empty: bool) -> tuple[list[int], list[int]]:
        """Returns the tokens before and after a text that is embedded."""
        return [specials.cls], [specials.sep]

    def segments_of_text(self, length: int) -> np.ndarray:
        """Returns the segment ids of an embedded text that has `length` tokens, special ones included."""
        return np.zeros(length, np.int64)

    def cloze(self, ids: np.ndarray, type_ids: np.ndarray, is_mask: np.ndarray) -> Example:
        """Returns the example from which `fill-mask` predicts a framed prompt's masks."""
        return Example.of(ids, np.flatnonzero(is_mask))


class CausalFraming(Framing):
    """GPT's framing, `[CLS] A [SEP] B [MASK]`, whose three tokens are its start, delimiter and extract."""

    READS_LAST = True

    def place_translation(self, draft: Draft, source: Part, target: Part) -> int:
        draft.add(source, CLS_BEFORE | SEP_AFTER)
        first = draft.add(target, self._second_segment) - 1
        draft.add(target._replace(length=0), OPENS_DOCUMENT | self._second_segment)
        return first

    def fill_translation(self, example: Example, plan: dict[str, Any], mask_id: int) -> Example:
        return replace(example, target_ids=example.tokens[example.target_positions + 1])

    def fill_sequences(self, example: Example, mask_id: int) -> Example:
        tokens = example.tokens.copy()
        tokens[np.flatnonzero(example.marks & SEQUENCE) - 1] = mask_id
        return replace(example, tokens=tokens, input_ids=tokens)

    def templates(self, names: dict[str, str]) -> tuple[list[str], list[str]]:
        if not self.config.tasks:
            before = [names["bos"]] if self.config.objective.READS_BOS and "bos" in names else []
            after = [names.get("eod", names["sep"])] if self.config.embedding.end_token else []
            return [*before, "$A", *after], [*before, "$A", *after, *before, "$B:0", *after]
        single, pair = super().templates(names)
        if self.config.writes_translations:  # A prompt is the source, and then what there is of the target.
            return single, pair[:-1]
        extract, second = names["mask"], int(self.config.model.segments > 1)
        return [*single[:-1], extract], [*pair[:-1], f"{extract}:{second}"]

    @property
    def has_task_heads(self) -> bool:
        """Whether the model was fine-tuned on framed texts. Otherwise it reads a text as in pretraining."""
        return bool(self.config.tasks) and not self.config.writes_translations

    def around_text(self, specials: Specials, is_empty: bool) -> tuple[list[int], list[int]]:
        if self.has_task_heads:
            return [specials.cls], [specials.mask]
        if self.config.embedding.pooling and self.config.writes_translations:  # As its exported tokenizer does.
            return super().around_text(specials, is_empty)
        if self.config.embedding.end_token:
            return self.before_prompt(specials, is_empty=False), [specials.separator]
        return self.before_prompt(specials, is_empty), []

    def before_prompt(self, specials: Specials, is_empty: bool) -> list[int]:
        """Returns the tokens before a prompt that the model continues."""
        if self.config.objective.READS_BOS and specials.bos is not None:
            return [specials.bos]
        return [specials.separator] if is_empty else []


def framing_of(config: Config) -> Framing:
    """Returns the framing of a run's method."""
    if config.method.framing:
        return resolve_name(config.method.framing)(config)
    return CausalFraming(config) if config.objective.is_decoder else Framing(config)
