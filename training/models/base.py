"""What the loop asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from torch import nn

from training.data.batch import Batch
from training.layers.cross_entropy import Score
from training.layers.state import Carried


class Model(nn.Module, ABC):
    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """For each loss term, the predictions in `batch`. The loop divides by their sum over the global batch."""

    @abstractmethod
    def forward(self, batch: Batch, carried: Carried | None = None) -> dict[str, Score]:
        """The same terms, each summed over its predictions. A model of streams reads and renews `carried`."""

    def fit_to_corpus(self, count_tokens: Callable[[], np.ndarray]) -> None:
        """Called once, before the first step."""
