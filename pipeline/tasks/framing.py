"""How each family of models wants a task's texts joined, as ranges over the store.

masked, MASS   [CLS] A [SEP] B [SEP]      read at [CLS]; RoBERTa has two separators between A and B
causal         [CLS] A [SEP] B [MASK]     GPT's start, delimiter and extract tokens; read at the last
XLNet          A [SEP] B [SEP] [CLS]      read at [CLS]
"""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.config.objectives import FragmentObjective, NextTokenObjective, PermutationObjective, UnifiedObjective
from pipeline.config.schema import Config
from pipeline.samplers.layout import CLS_AFTER, CLS_BEFORE, NEW_SEQUENCE, OPENS_DOCUMENT, SEP_AFTER, Range
from pipeline.samplers.unified import SOURCE_SEGMENT, TARGET_SEGMENT
from pipeline.tokenizer.framing import doubles_separator


class Part(NamedTuple):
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
        """Returns where its text begins."""
        begin = self.length + bool(flags & CLS_BEFORE) + bool(flags & OPENS_DOCUMENT)
        self.ranges.append((*part, flags))
        self.length = begin + part.length + bool(flags & SEP_AFTER) + bool(flags & CLS_AFTER)
        return begin

    def packed(self) -> "Draft":
        """The same in a fraction of the memory."""
        return Draft(self.ranges[:], array("I", self.positions), array("f", self.answers), self.length)


class Framing:
    def __init__(self, config: Config) -> None:
        self._objective, self._seq_len = config.objective, config.data.seq_len
        self._is_permuted = isinstance(config.objective, PermutationObjective)
        self._reads_last = self._is_permuted or isinstance(config.objective, NextTokenObjective)
        self._second_segment = int(config.model.segments > 1 or config.model.relative_segments)
        self._doubles = doubles_separator(config)

    def room(self, parts: int) -> int:
        """For the text of one sequence."""
        return self._seq_len - 1 - parts - (self._doubles and parts > 1)

    def fit(self, parts: list[Part], room: int | None = None) -> list[Part]:
        """The longer gives way first."""
        room = self.room(len(parts)) if room is None else room
        most = max(room - min(part.length for part in parts), -(-room // 2)) if parts[1:] else room
        first = parts[0]._replace(length=min(parts[0].length, most))
        return [first, *(part._replace(length=min(part.length, room - first.length)) for part in parts[1:])]

    def add_sequence(self, draft: Draft, parts: list[Part]) -> tuple[int, int]:
        """Returns the position that stands for the whole, and where the last part's text begins."""
        start, closing = draft.length, SEP_AFTER | CLS_AFTER * self._is_permuted
        opening = NEW_SEQUENCE | CLS_BEFORE * (not self._is_permuted)
        begin = draft.add(parts[0], opening | (SEP_AFTER if parts[1:] else closing))
        for second in parts[1:]:
            if self._doubles:
                draft.add(second._replace(length=0), SEP_AFTER)
            begin = draft.add(second, closing | self._second_segment)
        return draft.length - 1 if self._reads_last else start, begin

    def add_translation(self, draft: Draft, source: Part, target: Part) -> None:
        """Sets the positions from which the target's tokens, and then its end, are predicted."""
        opening = CLS_BEFORE | SEP_AFTER
        if isinstance(self._objective, FragmentObjective):
            draft.add(source, opening)
            first = draft.add(target, opening | NEW_SEQUENCE)
        elif isinstance(self._objective, UnifiedObjective):
            draft.add(source, opening | SOURCE_SEGMENT)
            first = draft.add(target, SEP_AFTER | TARGET_SEGMENT)
        else:
            draft.add(source, opening)
            first = draft.add(target, self._second_segment) - 1
            draft.add(target._replace(length=0), OPENS_DOCUMENT | self._second_segment)
        draft.positions = list(range(first, first + target.length + 1))
        draft.answers = [0] * len(draft.positions)  # The sampler reads them from the text.
