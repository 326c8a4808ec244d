"""doc2vec. N = documents, D = width, W = the variants' widths side by side, P = predictions, R = texts."""

import json
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema import Config
from pipeline.errors import InputError
from pipeline.hardware import count_memory
from pipeline.methods.word_vectors.settings import DocumentEmbeddingsConfig, ParagraphObjective
from pipeline.methods.word_vectors.windows import Windows
from pipeline.rng import derive_key
from pipeline.run.folder import RunFolder
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.shards.word_counts import WordCounts
from pipeline.tokenizer.base import Tokenizer
from training.data.batch import Batch
from training.layers.state import Cache, RecurrentState
from training.methods.word_vectors.sparse_lookup import bag_sums, contrast, rows_of
from training.methods.word_vectors.word_embeddings import SampledModel, small_table

# A weight, its gradient, two moments, and the copy of each of the three that a checkpoint is written from.
_BYTES_PER_WEIGHT = 4 * 7
_FITTING_STEPS, _FITTING_RATE = 30, 0.5
_WORDS_AT_ONCE = 20_000


class Doc2Vec(SampledModel):
    """Paragraph vectors: an embedding for each training document, by PV-DM, PV-DBOW or both.

    The corpus decides N, so the documents' tensors are empty until they get the data or saved weights.
    """

    text_hashes: Tensor  # [N], ascending. Equal texts share the first one's vector.
    document_ids: Tensor  # the bytes of a JSON list

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        assert isinstance(config.model, DocumentEmbeddingsConfig)
        self.variants, self.words_read = config.model.variants, config.model.words_read
        self.documents = nn.Parameter(torch.empty(0, self.vector_width))
        self.register_buffer("text_hashes", torch.empty(0, dtype=torch.int64))
        self.register_buffer("document_ids", torch.empty(0, dtype=torch.uint8))
        if "dm" in self.variants:
            self.words = nn.Parameter(small_table(vocab_size, self.width, width=self.width))
            self.dm_outputs = nn.Parameter(torch.zeros(vocab_size, (1 + self.words_read) * self.width))
        if "dbow" in self.variants:
            self.dbow_outputs = nn.Parameter(torch.zeros(vocab_size, self.width))

    @property
    def vector_width(self) -> int:
        return len(self.variants) * self.width

    @property
    def embeddings(self) -> Tensor:
        return self.words if "dm" in self.variants else self.dbow_outputs

    def attach_data(self, manifest: Manifest, run: RunFolder) -> str | None:
        super().attach_data(manifest, run)
        if not len(self.text_hashes):
            others = sum(map(torch.numel, self.parameters()))
            refuse_oversized_table(self.config, manifest.totals(TRAIN)["documents"], others)
        hashes, ids = [], list[str]()
        for shard in manifest.shards:
            store = shard.open(run.shards)
            rows = store.split(shard.held_out_below)["train"]
            hashes.append(store.text_hash[rows].view(np.int64))
            if not len(self.text_hashes):
                ids += map(store.document_id, rows.tolist())
        found = torch.from_numpy(np.concatenate(hashes))
        if len(self.text_hashes):
            new = int((~torch.isin(found, self.text_hashes.cpu())).sum())
            return f"This model has no vectors for {new:,} of the documents, so zeros stand in." if new else None
        self.text_hashes, order = found.sort(stable=True)
        self.document_ids = torch.tensor(np.frombuffer(json.dumps([ids[row] for row in order.tolist()]).encode(), "u1"))
        torch.manual_seed(derive_key(self.config.seed, "documents"))
        self.documents.data = small_table(len(found), self.vector_width, width=self.width)
        return None

    def target_states(self, batch: Batch, carried: RecurrentState | None = None, cache: Cache | None = None) -> Tensor:
        """Returns each prediction's document embedding, [P, W]. A document that is held out has zeros."""
        hashes = batch.extras["text_hash"]
        rows = torch.searchsorted(self.text_hashes, hashes).clamp(max=len(self.text_hashes) - 1)
        return bag_sums(self.documents, rows, torch.ones_like(rows), (self.text_hashes[rows] == hashes).float())

    def _heads(self, documents: Tensor, input_words: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each variant's states, which begin with its part of `documents` [P, W], and its output table."""
        for variant, own in zip(self.variants, documents.split(self.width, 1), strict=True):
            if variant == "dm":
                before = rows_of(self.words, input_words).view(len(own), self.words_read * self.width)
                yield torch.cat([own, before], 1), self.dm_outputs
            else:
                yield own, self.dbow_outputs

    def loss(self, batch: Batch) -> Tensor:
        heads = self._heads(self.target_states(batch), batch.extras["input_words"])
        return torch.stack([self.score(states, outputs, batch) for states, outputs in heads]).sum()

    def named_vectors(self, tokenizer: Tokenizer) -> dict[str, tuple[list[str], np.ndarray]]:
        vectors = self.documents[torch.searchsorted(self.text_hashes, self.text_hashes)].numpy(force=True)
        documents = {"documents.txt": (json.loads(self.document_ids.numpy(force=True).tobytes()), vectors)}
        return documents | (super().named_vectors(tokenizer) if "dm" in self.variants else {})

    @torch.no_grad()
    def text_vectors(self, texts: list[bytes], tokenizer: Tokenizer) -> Tensor:
        """Infers the embeddings of new texts.

        Each is fitted from zeros, with all else frozen and with draws that its own words decide.
        """
        counts, vectors = WordCounts(self.word_counts.numpy(force=True)), [self.documents[:0]]
        group, size = list[_Text](), 0
        for number, text in enumerate(texts, 1):
            group.append(_Text(text, self.config, tokenizer, counts))
            if (size := size + len(text) // 5) >= _WORDS_AT_ONCE or number == len(texts):
                vectors.append(self._fit(group))
                group, size = [], 0
        return torch.cat(vectors)

    def _fit(self, texts: list["_Text"]) -> Tensor:
        """Adagrad with one sum for each text and variant, so that no step depends on the size of the outputs."""
        vectors = self.documents.new_zeros(len(texts), len(self.variants), self.width)
        squares = torch.full_like(vectors[..., :1], 1e-12)
        length = self.documents.unflatten(1, (-1, self.width)).norm(dim=2).mean(0)[:, None]
        for step in range(_FITTING_STEPS):
            gradient = self._gradient(vectors, [text.draw(step) for text in texts])
            squares += gradient.square().sum(2, keepdim=True)
            vectors -= _FITTING_RATE * (1 - step / _FITTING_STEPS) * length * gradient / squares.sqrt()
        return vectors.flatten(1)

    def _gradient(self, vectors: Tensor, drawn: list[dict[str, np.ndarray]]) -> Tensor:
        """Of each text's summed loss, for its `vectors` [R, variants, D]. A long text is taken in parts."""
        owners = np.arange(len(drawn)).repeat([len(one["word_target"]) for one in drawn])
        columns = [np.concatenate([one[name] for one in drawn]) for name in ("input_words", "word_target", "negatives")]
        columns[0], gradient = columns[0].reshape(len(owners), self.words_read), torch.zeros_like(vectors)
        parts = (torch.tensor(one, device=vectors.device).long().split(_WORDS_AT_ONCE) for one in (owners, *columns))
        for own, inputs, targets, negatives in zip(*parts, strict=True):
            heads = self._heads(vectors.flatten(1)[own], inputs.flatten())
            pulls = [contrast(*head, targets, negatives)[1][:, : self.width] for head in heads]
            gradient.index_add_(0, own, torch.stack(pulls, 1))
        return gradient


class _Text:
    """A new document, read as training reads one."""

    def __init__(self, text: bytes, config: Config, tokenizer: Tokenizer, counts: WordCounts) -> None:
        assert isinstance(config.objective, ParagraphObjective)
        encoded = tokenizer.encode(text.splitlines())
        self._words, self._lines = encoded.ids, np.arange(len(encoded.offsets) - 1).repeat(np.diff(encoded.offsets))
        self._chances = counts.keep_chances(self._words, config.objective.subsample)
        self._windows, self._counts = Windows.of(config, tokenizer), counts
        self._key = derive_key(config.seed, "fit", self._words.tobytes().hex())

    def draw(self, step: int) -> dict[str, np.ndarray]:
        return self._windows.draw(self._words, self._lines, self._chances, self._counts, self._key, step)


def refuse_oversized_table(config: Config, documents: int, other_weights: int) -> None:
    """Refuses a table of document embeddings that would not fit in memory.

    Each process builds the whole table, and makes its whole gradient, at any ZeRO stage.
    """
    assert isinstance(config.model, DocumentEmbeddingsConfig)
    width, processes = len(config.model.variants) * config.model.width, config.launch.processes
    if torch.cuda.is_available():
        room = torch.cuda.get_device_properties(0).total_memory
    else:
        room = count_memory() // (1 if processes == "auto" else processes)
    room = max(0, room - other_weights * _BYTES_PER_WEIGHT)
    if (needed := documents * width * _BYTES_PER_WEIGHT) > room:
        one_variant = ", set model.variant=dbow or dm" if config.model.variant == "both" else ""
        raise InputError(
            f"Training the vectors of {documents:,} documents, {width:,} wide, takes {needed / 1e9:,.1f} GB in each "
            f"process, which has {room / 1e9:,.1f} GB beside the words' tables. Lower model.width{one_variant}, or "
            f"train on at most {room // (width * _BYTES_PER_WEIGHT):,} documents and give the others to "
            "`maskwright embed`."
        )
