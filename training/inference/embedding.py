"""Text embeddings. D = the chosen layers' widths, side by side."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import InputError
from pipeline.ragged import Ragged, offsets_of
from pipeline.sampling.example import Example
from pipeline.tasks.embedded_texts import TextFramer
from pipeline.tasks.framing import framing_of
from pipeline.tokenizer.spelling import spell_unknown, unknown_words
from training.data.batch import Batch
from training.inference.batching import outputs_by_example
from training.inference.load_model import Trained
from training.layers.pooling import text_embeddings
from training.models.text_encoder import TextEncoder

POOLS = ("mean", "max", "cls", "none")
_TEXTS_AT_ONCE = 256


class Embedded(NamedTuple):
    """One text's embedding, and its tokens."""

    vectors: np.ndarray  # [D], or with no pooling [tokens, D]
    tokens: np.ndarray  # [tokens], the text's own; none where the model gives the vector


class Embedder:
    """Turns texts into embeddings with a trained model.

    A model with an `embedding.pooling` follows that section, unless `layers` or `pool` is given. A `TextEncoder` gives
    its own vector. Any other model's `layers` are pooled: by default, the last one's mean.

    `prompt` names the prompt that is put before each text. Any model takes `query` and `passage`, whether or not it has
    a prompt for them. `prefix` is a text to put there in its place.
    """

    def __init__(
        self,
        trained: Trained,
        layers: Sequence[int] | None = None,
        pool: str | None = None,
        prompt: str | None = None,
        prefix: str | None = None,
    ) -> None:
        if trained.cannot_embed:
            raise trained.cannot_embed
        self.trained, settings = trained, trained.config.embedding
        self.layers = (-1,) if layers is None else layers  # 0 is the embeddings
        self.pool = "mean" if pool is None else pool
        self._framer = None
        if settings.pooling and layers is None and pool is None:
            self._framer = TextFramer(trained.config.as_trained(trained.phase), trained.tokenizer)
        if prefix is None:
            prefix = settings.prefix(prompt) if prompt or self._framer else ""
        self.prefix = prefix.encode(errors="replace").decode()
        self._encoder = trained.model if isinstance(trained.model, TextEncoder) and not settings.pooling else None
        if self._encoder is not None:
            if layers is not None or pool is not None:
                raise InputError(
                    f"This `{trained.config.recipe}` model gives a text its own vector, "
                    f"so `{'pool' if layers is None else 'layers'}` has no effect. Remove it."
                )
            return
        last = self.trained.config.model.layers
        if not self.layers or not all(-last - 1 <= layer <= last for layer in self.layers):
            raise InputError(
                f"The layers go from 0, the embeddings, to {last}; or from -1, the last. Choose among them."
            )
        if self.pool not in POOLS:
            raise InputError(f"`{self.pool}` is no way to pool. Choose from {', '.join(POOLS)}.")

    @property
    def width(self) -> int:
        """D, the number of dimensions of an embedding."""
        if self._encoder is not None:
            return self._encoder.vector_width
        if self._framer is not None:
            return self.trained.config.embedding.vector_width(self.trained.config.model.width)
        return sum(self.trained.config.model.layer_widths[layer] for layer in self.layers)

    @property
    def _reads_characters(self) -> bool:
        return self.trained.config.model.READS_CHARACTERS

    def knows(self, word: bytes) -> bool:
        """Returns whether the model can tell `word` from other words."""
        if self._encoder is not None:
            return self._encoder.knows(word, self.trained.tokenizer)
        if self._framer is not None and self.trained.config.embedding.lowercase:
            word = word.decode().lower().encode()
        ids = self.trained.tokenizer.encode([word]).ids.tolist()
        return bool(ids) and (self._reads_characters or self.trained.tokenizer.specials.unk not in ids)

    def embed(self, texts: list[bytes]) -> list[Embedded]:
        """Returns each text's embedding.

        An embedding model truncates a long text. Any other reads it in windows, and pools over all of them.
        """
        if not texts:
            return []
        if self._framer is not None:
            return self._by_own_pooling(self._framer, texts)
        texts = [self.prefix.encode() + text for text in texts]
        if self._encoder is not None:
            with torch.no_grad():
                vectors = self._encoder.text_vectors(texts, self.trained.tokenizer)
            return [Embedded(vector, np.empty(0, np.int32)) for vector in vectors.detach().float().cpu().numpy()]
        encoded = self.trained.tokenizer.encode(texts)
        ids = [Ragged(encoded.ids, encoded.offsets)[row] for row in range(len(texts))]
        spans = Ragged(encoded.spans, encoded.offsets)
        starts = [spans[row][:, 0] - first for row, first in enumerate(offsets_of(list(map(len, texts)))[:-1])]
        windows = list(map(self._windows, texts, ids, starts))
        examples = [window for own in windows for window in own]
        states = iter(outputs_by_example(examples, self.trained.device, self._states))
        return [
            Embedded(self._pooled(np.concatenate([next(states) for _ in own])), tokens)
            for own, tokens in zip(windows, ids, strict=True)
        ]

    def stream(self, texts: Iterable[bytes]) -> Iterator[list[Embedded]]:
        """Yields the texts' embeddings in order, a few hundred at a time, and holds no more texts than that."""
        left = iter(texts)
        while chunk := list(islice(left, _TEXTS_AT_ONCE)):
            yield self.embed(chunk)

    def _by_own_pooling(self, framer: TextFramer, texts: list[bytes]) -> list[Embedded]:
        trained, skipped = self.trained, framer.skipped(self.prefix)
        rows = outputs_by_example(
            framer.examples(texts, self.prefix),
            trained.device,
            lambda batch: text_embeddings(trained.model.states(batch), batch, trained.config.embedding, skipped),
        )
        return [Embedded(row[0], np.empty(0, np.int32)) for row in rows]

    def _windows(self, text: bytes, ids: np.ndarray, starts: np.ndarray) -> list[Example]:
        """`starts` are the tokens' places in `text`."""
        config, specials = self.trained.config, self.trained.tokenizer.specials
        framing = framing_of(config)
        before, after = framing.around_text(specials, is_empty=not len(ids))
        whole = -1 if framing.READS_LAST else 0
        reads_characters = self._reads_characters
        unknown = iter(unknown_words(text, ids, starts, self.trained.tokenizer) if reads_characters else ())
        room, examples = config.context - len(before + after), []
        for part in np.array_split(ids, max(1, -(-len(ids) // room))):
            framed = np.concatenate([before, part, after]).astype(np.int64)
            # An empty text has only its frame to pool.
            is_whole = self.pool == "cls" or (self.pool != "none" and not len(part))
            targets = np.arange(len(framed))[[whole]] if is_whole else len(before) + np.arange(len(part))
            segments = framing.segments_of_text(len(framed))
            words = list(islice(unknown, int((part == specials.unk).sum())))
            extras = {"spelling": spell_unknown(framed, words, self.trained.tokenizer)} if reads_characters else {}
            examples.append(replace(Example.of(framed, targets), segment_ids=segments, extras=extras))
        return examples

    def _states(self, batch: Batch) -> Tensor:
        layers = self.trained.model.layer_states(batch)
        return torch.cat([layers[layer][batch.target_indices] for layer in self.layers], 1)

    def _pooled(self, states: np.ndarray) -> np.ndarray:
        return states if self.pool == "none" else states.max(0) if self.pool == "max" else states.mean(0)


def check_prompt(trained: Trained, prompt: str | None, prefix: str | None) -> None:
    """Refuses a user's choice of a prompt that could have no effect."""
    if prompt is not None and prefix is not None:
        raise InputError("`prompt` and `prefix` each say what comes before a text. Remove one.")
    if prompt is not None and not any(trained.config.embedding.prompts.values()):
        raise InputError(
            "This model has no prompts, so `prompt` has no effect. Remove it, or give the text itself as `prefix`."
        )
