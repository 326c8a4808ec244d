"""A contrastive example as `inspect` shows it."""

from dataclasses import replace

import numpy as np

from pipeline.sampling.example import Example
from pipeline.sampling.view import Piece, View
from pipeline.shards.marks import SEQUENCE


class ContrastiveView(View):
    """Shows the query's own passage in the colour of a second text."""

    @property
    def legend(self) -> list[Piece]:
        return [Piece("the first text is the query, the next its passage, and any others its hard negatives")]

    def pieces(self, example: Example) -> list[Piece]:
        return super().pieces(replace(example, segment_ids=np.cumsum(example.marks & SEQUENCE != 0) == 2))
