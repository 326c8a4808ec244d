"""A model whose loss couples the examples of a batch. n = a batch's vectors, N = all that are compared, D = width."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from training.data.batch import Batch
from training.layers.cross_entropy import Score
from training.layers.state import RecurrentState
from training.models.base import Model


class CoupledModel(Model):
    """The base of a model that encodes its examples apart, and whose loss compares their vectors with one another.

    In training the vectors of the whole global batch are compared, and in validation those of the whole sample.
    """

    @abstractmethod
    def encode(self, batch: Batch) -> Tensor:
        """Returns the batch's vectors [n, D], in fp32. An example's must not depend on the other examples."""

    @abstractmethod
    def tags(self, batch: Batch) -> Tensor:
        """Returns the whole numbers that `compare` must know of each vector, [n, ...]. Both are on the host."""

    @abstractmethod
    def compare(self, vectors: Tensor, tags: Tensor, own: slice) -> dict[str, Score]:
        """Returns each loss term, summed over the predictions of the examples that gave `vectors[own]`.

        `vectors` [N, D] and `tags` [N, ...] are those of several batches, end to end. `own` may be empty. No weight of
        the model may be used here.
        """

    def forward(self, batch: Batch, carried: RecurrentState | None = None, encodes_only: bool = False) -> Any:
        """Returns the loss terms of a batch that is compared only with itself, or with `encodes_only` its vectors."""
        vectors = self.encode(batch)
        return vectors if encodes_only else self.compare(vectors, self.tags(batch.on_host), slice(0, len(vectors)))
