"""Training byte-level BPE, as in GPT-2 and RoBERTa."""

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from pipeline.config.data import TokenizerConfig
from pipeline.tokenizer.base import SPECIAL_NAMES, Specials, Tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.word_cuts import HAN_CHARACTER

# RoBERTa's order. Its positions count from the padding token's id.
_ROLES = ("cls", "pad", "sep", "unk", "mask", "eod")


def train_byte_bpe(passages: list[bytes], config: TokenizerConfig) -> Tokenizer:
    """Trains a byte-level BPE tokenizer. It has fewer pieces than were asked for if the passages give no more."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if config.lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(HAN_CHARACTER), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size or 0,
        special_tokens=[SPECIAL_NAMES[role][0] for role in _ROLES],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(map(bytes.decode, passages), trainer)
    specials = Specials(**{role: token for token, role in enumerate(_ROLES)})
    return HuggingFaceTokenizer(tokenizer.to_str().encode(), specials)
