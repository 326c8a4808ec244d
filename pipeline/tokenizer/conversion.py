"""A SentencePiece model as a `tokenizer.json` that gives the same ids."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from pipeline.tokenizer.model_proto import ModelType, PieceType

SPACE = "▁"


def character_rules(lowercase: bool) -> tuple[str, list[normalizers.Normalizer]]:
    """The normalisation of the tokenizers that we train, and its name in their model files.

    It maps one character at a time, which both libraries do alike. Their versions of NFKC differ.
    """
    spaces = normalizers.Replace(Regex(f"[\\s{SPACE}]"), " ")
    return ("maskwright_lowercase", [spaces, normalizers.Lowercase()]) if lowercase else ("maskwright", [spaces])


def pieces_stay_within_words(model: Any) -> bool:
    inner_space = any(SPACE in piece.piece[1:] for piece in model.pieces)
    return not (inner_space or model.trainer_spec.treat_whitespace_as_suffix)


def convert_sentencepiece(model: Any) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(_bpe(model) if model.trainer_spec.model_type == ModelType.BPE else _unigram(model))
    spec = model.normalizer_spec
    steps = dict(map(character_rules, (False, True))).get(spec.name)
    if steps is None:
        steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        # Leading spaces stay, as text after [MASK] needs its own; Metaspace then adds no second one.
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r" \z"), "")]
    elif spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "first" if spec.add_dummy_prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=pieces_stay_within_words(model))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_tokens(
        [AddedToken(p.piece, normalized=False) for p in model.pieces if p.type == PieceType.USER_DEFINED]
    )
    return tokenizer


def _bpe(model: Any) -> models.BPE:
    # SentencePiece stores no merges: it joins whichever neighbours make the piece with the best score.
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == PieceType.NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in scores and text[cut:] in scores
    ]
    return models.BPE(
        {piece.piece: token for token, piece in enumerate(model.pieces)},
        merges,
        unk_token=model.pieces[model.trainer_spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=model.trainer_spec.byte_fallback,
    )


def _unigram(model: Any) -> models.Unigram:
    # `tokenizers` would match the text "<0x41>" as that byte's piece, unless any other reading scores better.
    reserved = (PieceType.BYTE, PieceType.CONTROL, PieceType.UNKNOWN, PieceType.UNUSED)
    vocabulary = [(piece.piece, -1000.0 if piece.type in reserved else piece.score) for piece in model.pieces]
    return models.Unigram(vocabulary, model.trainer_spec.unk_id, model.trainer_spec.byte_fallback)
