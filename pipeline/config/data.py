"""The `tokenizer` and `data` sections."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import ByteSize, Field, model_validator

from pipeline.config.section import Auto, Count, Section, Share, Text
from pipeline.config.source import Sources


class TokenizerConfig(Section):
    """The settings that train a tokenizer, or name a pretrained one."""

    pretrained: Text | None = None
    """A pretrained tokenizer: a SentencePiece model, `vocab.txt`, `tokenizer.json`, a folder with one, or a hub name.
    A hub name may end in `@revision`. If unset, one is trained."""
    vocab_size: Annotated[int, Field(ge=300)] | None = None
    """Vocabulary size to train, counting 256 bytes and the special tokens. For `words`, the most words to keep."""
    algorithm: Literal["bpe", "unigram", "byte_bpe", "words"] | None = None
    """The tokenizer to train: a SentencePiece model (`bpe`, `unigram`), byte-level BPE as in GPT-2 and RoBERTa
    (`byte_bpe`), or the corpus's most frequent words (`words`)."""
    lowercase: bool | None = None
    """Lower-case the text. Applies to a trained tokenizer and to a bare `vocab.txt`, where it is otherwise inferred."""
    sample_size: Annotated[ByteSize, Field(ge=1)] | None = None
    """Maximum size of the text that the tokenizer trains on, sampled from the whole corpus. For
    `tokenizer.learn_tokens` it is 8 MB if unset."""
    min_count: Count | None = None
    """With `tokenizer.algorithm=words`, a word that occurs less often than this stays unknown."""
    add_tokens: list[Text] | Text | None = None
    """Tokens to add to the vocabulary of `model.init_from`: a list such as `[myocarditis, COVID-19]`, or a file with
    one to a line. The embeddings of each start as the mean of its old pieces'."""
    add_special_tokens: list[Text] | Text | None = None
    """Special tokens to add to the vocabulary of `model.init_from`: a list such as `[<|tool|>]`, or a file with one to
    a line. Text gives them only in a source with `control_tokens=true`."""
    learn_tokens: Count | None = None
    """Number of tokens to learn from the training text, and add to the vocabulary of `model.init_from`. The embeddings
    of each start as the mean of its old pieces'."""

    GROWING: ClassVar[tuple[str, ...]] = ("add_tokens", "add_special_tokens", "learn_tokens")
    """The settings that extend the vocabulary of `model.init_from`."""

    @model_validator(mode="after")
    def _trained_or_given(self) -> Self:
        if self.algorithm == "words" and self.sample_size:
            raise ValueError("tokenizer.sample_size has no effect on `words`, which counts all the text. Remove it.")
        if self.min_count and self.algorithm != "words":
            raise ValueError("tokenizer.min_count has no effect without tokenizer.algorithm=words. Remove it.")
        for_training = ["vocab_size", "algorithm"]
        if self.algorithm != "words" and not self.learn_tokens:
            for_training.append("sample_size")
        for key in for_training:
            if self.pretrained and getattr(self, key) is not None:
                raise ValueError(f"tokenizer.{key} has no effect with tokenizer.pretrained. Remove one of them.")
            if not self.pretrained and getattr(self, key) is None:
                raise ValueError(f"Set tokenizer.{key} to train a tokenizer, or give tokenizer.pretrained.")
        return self


class DataConfig(Section):
    """The settings that turn the corpus into shards of training and validation examples."""

    dir: Text | None = None
    """The folder for the shards; `<output>/data` if unset. Runs that share it share its tokenizers and shards."""
    seq_len: Annotated[int, Field(ge=8, le=65536)] = 128
    """Sequence length: the maximum number of tokens in an example, special tokens included."""
    passes: Count | Auto = "auto"
    """Passes over the corpus to store, each with its own sequences and masks: BERT's dupe factor. `auto` stores what
    the run will read, up to `data.max_passes`. Later epochs reuse the sequences, with dynamic masking."""
    max_passes: Count = 10
    """Maximum number of passes that `data.passes=auto` stores."""
    shard_size: Annotated[ByteSize, Field(ge=1024, le=2**29)] = ByteSize(32_000_000)
    """Size of the text in a shard, such as `32MB`. The second text of a random pair comes from the same shard."""
    fast_tokenizer: bool = True
    """Tokenise by a faster way that gives the same ids, and check that on a sample. With `false`, only the tokenizer's
    own library is used."""
    segmenter: Literal["jieba", "characters"] = "jieba"
    """Chinese word segmentation: by jieba, or a word for every character."""
    dictionary: Text | None = None
    """A file of further Chinese words for `data.segmenter`, one to a line."""
    valid_fraction: Share = 0.01
    """Share of documents held out for validation, by a hash of their text; 0 for none. `data.valid` takes its place."""
    valid: Sources = Field(default_factory=list)
    """A validation corpus of its own, in place of `data.valid_fraction`. Written like `corpus`, with keys of its
    own such as `data.valid.field`. Its copies in `corpus` are dropped."""

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.valid and self.valid_fraction:
            raise ValueError("data.valid_fraction has no effect with data.valid. Remove one of them.")
        if self.dictionary and self.segmenter == "characters":
            raise ValueError("data.dictionary has no effect with data.segmenter=characters. Remove one of them.")
        return self
