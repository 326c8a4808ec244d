"""What the loop asks of a model."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from training.data.batch import Batch


class Model(nn.Module, ABC):
    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """For each loss term, the predictions in `batch`. The loop divides by their sum over the global batch."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The same terms, each summed over its predictions."""
