"""word2vec and GloVe, and what doc2vec shares with them. V = vocabulary, D = width, P = predictions, R = texts."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema import Config
from pipeline.run.folder import RunFolder
from pipeline.shards.manifest import Manifest
from pipeline.tokenizer.base import Tokenizer
from training.data.batch import Batch
from training.layers.cross_entropy import Score
from training.layers.dropout import dropout
from training.layers.state import Cache, RecurrentState
from training.methods.word_vectors.sparse_lookup import bag_means, bag_sums, rows_of, sampling_loss
from training.models.language_model import LanguageModel
from training.models.text_encoder import TextEncoder

_FULL_WEIGHT_FROM, _WEIGHT_POWER = 100, 0.75


def small_table(*shape: int, width: int) -> Tensor:
    """Returns initial embeddings as word2vec draws them: uniform within ±0.5 / `width`."""
    return torch.empty(shape).uniform_(-0.5 / width, 0.5 / width)


class EmbeddingModel(LanguageModel, TextEncoder):
    """The base of the static embedding models, in which a word's vector does not depend on its context."""

    word_counts: Tensor  # [V] in the training text. A token with none is unknown.

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        self.config, self.width, self.vocabulary_bias = config, config.model.width, None
        self.register_buffer("word_counts", torch.zeros(vocab_size, dtype=torch.int64))

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """Returns the loss, summed over the batch's predictions."""

    def attach_data(self, manifest: Manifest, run: RunFolder) -> str | None:
        """Takes the corpus's word counts. A model that goes on with other text still knows its old words."""
        counts = torch.tensor(manifest.shards[0].open(run.shards).counts.values)
        own = self.word_counts[: len(counts)]  # `plan` gives a model the data of a sample, which has fewer words.
        own.copy_(own.maximum(counts.to(own.device)))
        return None

    def forward(self, batch: Batch, carried: RecurrentState | None = None) -> dict[str, Score]:
        loss = self.loss(batch)
        return {self.TERM: Score(loss, loss.new_full((1,), torch.nan))}

    def dropped(self, states: Tensor) -> Tensor:
        """Returns `states` after dropout."""
        return dropout(states, self.config.model.dropout, self.training)

    def states(self, batch: Batch, wanted: Tensor | None = None, layers: list[Tensor] | None = None) -> Tensor:
        return self.vectors_of(batch.input_ids if wanted is None else batch.input_ids[wanted])

    def vectors_of(self, ids: Tensor) -> Tensor:
        """Returns the embeddings of the words `ids`."""
        return self.embeddings[ids]

    def named_vectors(self, tokenizer: Tokenizer) -> dict[str, tuple[list[str], np.ndarray]]:
        """Returns the names and vectors that an export holds as text, by file name."""
        known = self.word_counts.nonzero()[:, 0]
        words = list(map(tokenizer.piece, known.tolist()))
        return {"vectors.txt": (words, self.vectors_of(known).numpy(force=True))}

    @property
    def vector_width(self) -> int:
        return self.width

    def knows(self, word: bytes, tokenizer: Tokenizer) -> bool:
        return super().knows(word, tokenizer) and bool(self.word_counts[tokenizer.encode([word]).ids.tolist()].all())

    @torch.no_grad()
    def text_vectors(self, texts: list[bytes], tokenizer: Tokenizer) -> Tensor:
        """Returns the mean of each text's known words' embeddings, or zeros."""
        encoded, device = tokenizer.encode(texts), self.word_counts.device
        ids = torch.tensor(encoded.ids, dtype=torch.int64, device=device)
        sizes, is_known = torch.tensor(np.diff(encoded.offsets), device=device), (self.word_counts[ids] > 0).float()
        words, rows = ids.unique(return_inverse=True)
        num_known = bag_sums(is_known.new_ones(len(words), 1), rows, sizes, is_known)
        return bag_sums(self.vectors_of(words), rows, sizes, is_known) / num_known.clamp(min=1)


class SampledModel(EmbeddingModel):
    """An embedding model that is trained by negative sampling."""

    TERM = "sampling_loss"

    def counts(self, batch: Batch) -> dict[str, int]:
        return {self.TERM: int((batch.extras["word_target"] >= 0).sum())}

    def score(self, states: Tensor, outputs: Tensor, batch: Batch) -> Tensor:
        """Returns the summed negative sampling loss of `states` [P, D] against the output embeddings `outputs`."""
        return sampling_loss(self.dropped(states), outputs, batch.extras["word_target"], batch.extras["negatives"])


class Word2Vec(SampledModel):
    """The word2vec model. CBOW and skip-gram differ only in their examples."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self.words = nn.Parameter(small_table(vocab_size, self.width, width=self.width))
        self.outputs = nn.Parameter(torch.zeros(vocab_size, self.width))

    @property
    def embeddings(self) -> Tensor:
        return self.words

    def target_states(self, batch: Batch, carried: RecurrentState | None = None, cache: Cache | None = None) -> Tensor:
        """Returns the mean of each prediction's input embeddings, [P, D]."""
        return bag_means(self.words, batch.extras["input_words"], batch.extras["input_counts"])

    def loss(self, batch: Batch) -> Tensor:
        return self.score(self.target_states(batch), self.outputs, batch)


class Glove(EmbeddingModel):
    """GloVe, which fits embeddings to log co-occurrence counts by weighted least squares.

    A target is a cell's context word. The other word of the cell is its neighbour in the batch.
    """

    TERM = "cooccurrence_loss"

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self.words, self.contexts, self.word_biases, self.context_biases = (
            nn.Parameter(small_table(vocab_size, *shape, width=self.width)) for shape in [[self.width]] * 2 + [[]] * 2
        )

    @property
    def embeddings(self) -> Tensor:
        return self.words + self.contexts

    def vectors_of(self, ids: Tensor) -> Tensor:
        return self.words[ids] + self.contexts[ids]

    def target_states(self, batch: Batch, carried: RecurrentState | None = None, cache: Cache | None = None) -> Tensor:
        return rows_of(self.words, batch.input_ids[batch.target_indices ^ 1])

    def loss(self, batch: Batch) -> Tensor:
        assert batch.target_values is not None
        words, contexts, counts = batch.input_ids[batch.target_indices ^ 1], batch.target_ids, batch.target_values
        products = torch.linalg.vecdot(self.dropped(self.target_states(batch)), rows_of(self.contexts, contexts))
        biases = rows_of(self.word_biases[:, None], words) + rows_of(self.context_biases[:, None], contexts)
        weights = (counts / _FULL_WEIGHT_FROM).clamp(max=1) ** _WEIGHT_POWER
        return (weights * (products.float() + biases[:, 0] - counts.log()).square()).sum() / 2
