"""Tokenizers that SentencePiece runs."""

from collections.abc import Sequence

import numpy as np
import sentencepiece
import tokenizers

from pipeline.tokenizer.base import Encoded, Specials, Tokenizer
from pipeline.tokenizer.chat import ChatTemplate
from pipeline.tokenizer.conversion import convert_sentencepiece, pieces_stay_within_words
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.model_proto import ModelProto, ModelType, PieceType
from pipeline.tokenizer.word_cuts import WordCuts, joined_by_normalising, joined_by_pieces

# Unigram scores on this grid add up without rounding, so the best segmentation of a word cannot depend on its context.
SCORE_GRID = 1 / 64


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer that SentencePiece runs from its model file."""

    FILE_NAME = "tokenizer.model"

    def __init__(self, serialized: bytes, specials: Specials, chat_template: ChatTemplate | None = None) -> None:
        self.serialized, self.specials, self.chat_template = serialized, specials, chat_template
        self._model = ModelProto.FromString(serialized)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        self.vocab_size = len(self._model.pieces)
        self.control_ids = [token for token, piece in enumerate(self._model.pieces) if piece.type == PieceType.CONTROL]

    def word_cuts(self) -> WordCuts | None:
        model, normalizer = self._model, self._model.normalizer_spec
        context_free = model.trainer_spec.model_type == ModelType.BPE or all(
            piece.score % SCORE_GRID == 0 for piece in model.pieces
        )
        if not context_free or model.trainer_spec.treat_whitespace_as_suffix:
            return None
        if normalizer.add_dummy_prefix and normalizer.remove_extra_whitespaces and pieces_stay_within_words(model):
            spaced = self._processor.normalize("a b")
            separators = bytes(byte for byte in b" \t\n\r" if self._processor.normalize(f"a{chr(byte)}b") == spaced)
            return WordCuts(separators, covers_dropped=True)
        joiners = joined_by_pieces(piece.piece for piece in model.pieces)
        return WordCuts(b" ", joined_by_normalising(self._processor.normalize, joiners))

    def _encode_ids(self, texts: list[bytes]) -> list[np.ndarray]:
        return self._processor.encode(texts, return_type="numpy", num_threads=1)

    def _encode(self, texts: list[bytes]) -> Encoded:
        rows = [self._processor.encode(text, return_type="offset_mapping") for text in texts]
        return Encoded.gather(list(map(len, texts)), [row["ids"] for row in rows], (row["offsets"] for row in rows))

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(list(ids))

    def piece(self, token: int) -> str:
        return self._processor.id_to_piece(token)

    def to_huggingface(self) -> tokenizers.Tokenizer:
        return convert_sentencepiece(self._model)

    def with_control_tokens(self) -> Tokenizer:
        """Returns the tokenizer of an export, as SentencePiece finds special tokens in no text."""
        theirs = self.to_huggingface()
        theirs.add_special_tokens(
            [
                tokenizers.AddedToken(self.piece(token), lstrip=token == self.specials.mask, normalized=False)
                for token in sorted({*self.control_ids, *self.specials.ids})
            ]
        )
        return HuggingFaceTokenizer(theirs.to_str().encode(), self.specials, self.chat_template, control_tokens=True)
