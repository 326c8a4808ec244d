"""An example with its tokens filled in, as a model gets it."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pipeline.shards.marks import MASKED, SEQUENCE

NO_LABEL = 255  # The row has no such label, and adds nothing to its loss.
NO_TARGET = -1  # The same for a token, in an extra whose name ends in `_target`.


@dataclass(frozen=True)
class Example:
    """One example's inputs, targets and labels, before it is put into a batch."""

    tokens: np.ndarray  # [length] before corruption
    input_ids: np.ndarray  # [length]
    marks: np.ndarray  # [length]
    segment_ids: np.ndarray  # [length]
    target_positions: np.ndarray  # [targets], ascending
    target_ids: np.ndarray  # [targets]
    documents: list[str] = field(default_factory=list)  # an id for each range
    labels: dict[str, int] = field(default_factory=dict)  # such as `pair_label`
    levels: np.ndarray | None = None  # [length]: a token sees those whose level is at most its own
    boundaries: np.ndarray | None = None  # [n, 3]: a target's position, and those just before and after its span
    decoder_ids: np.ndarray | None = None  # [targets]: what a decoder reads in order to predict each
    is_reversed: bool = False
    target_values: np.ndarray | None = None  # [targets] float32: a task's answers
    task: int = 0  # an index into `Config.tasks`
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # a method's own whole numbers, by token or by link
    # If this is many examples end to end: their boundaries in each extra, [examples + 1].
    extra_offsets: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, ids: np.ndarray, targets: np.ndarray, mask_id: int | None = None) -> Self:
        """Returns one sequence that is not from the store, such as a prompt."""
        marks = np.where(ids == mask_id, MASKED, 0)
        marks[0] |= SEQUENCE
        return cls(ids, ids, marks, np.zeros_like(ids), targets, ids[targets])

    def without_targets(self) -> Self:
        """Returns a copy that adds nothing to the loss, to pad a batch with."""
        return replace(
            self,
            target_positions=self.target_positions[:0],
            target_ids=self.target_ids[:0],
            target_values=None if self.target_values is None else self.target_values[:0],
            labels=dict.fromkeys(self.labels, NO_LABEL),
            extras={
                name: np.full(values.shape, NO_TARGET) if name.endswith("_target") else values
                for name, values in self.extras.items()
            },
            boundaries=None if self.boundaries is None else self.boundaries[:0],
            decoder_ids=None if self.decoder_ids is None else self.decoder_ids[:0],
        )

    @property
    def spans(self) -> np.ndarray:
        """The start and end of each run of neighbouring targets, [spans, 2]."""
        is_target = np.zeros(len(self.tokens) + 2, np.int8)
        is_target[self.target_positions + 1] = 1
        return np.flatnonzero(np.diff(is_target)).reshape(-1, 2)
