"""A transformers checkpoint's tokenizer, with exactly as many ids as its model has embeddings."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from pipeline import events
from pipeline.errors import InputError
from pipeline.model_files import ModelFiles
from pipeline.tokenizer import pretrained
from pipeline.tokenizer.base import SPECIAL_NAMES, Tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.settings import read_chat_template

# The classes whose files alone say how they cut text. Others need code of their own, such as MeCab.
_PLAIN_CLASSES = {"Bert", "DistilBert", "Electra", "Ernie", "Roberta", "GPT2", "OpenAIGPT", "XLNet"}


def load_checkpoint_tokenizer(files: ModelFiles, model_type: str, rows: int) -> Tokenizer:
    """`rows` is the length of the model's embedding table."""
    settings = (files.read("special_tokens_map.json") or {}) | (files.read("tokenizer_config.json") or {})
    if file := files.fetch("tokenizer.json"):
        theirs = pretrained.read_json(file, settings)
    else:
        theirs = _from_older_files(files, model_type, settings)
        _add_tokens(theirs, files, settings)
    _apply_settings(theirs, settings)
    tokenizer = pretrained.adopt_huggingface(theirs, settings, may_grow=False)
    tokenizer.chat_template = read_chat_template(files, settings)
    if tokenizer.vocab_size < rows:
        # Tables are often rounded up. Everything else takes the tokenizer's size for the model's.
        tokenizer = _with_tokens(tokenizer, [f"<|unused {token}|>" for token in range(tokenizer.vocab_size, rows)])
    if tokenizer.vocab_size != rows:
        raise InputError(
            f"The tokenizer of {files.name} has {tokenizer.vocab_size:,} ids, and the model has embeddings for "
            f"{rows:,}. Put the model's own tokenizer in its folder."
        )
    return tokenizer


def with_real_specials(tokenizer: Tokenizer) -> Tokenizer:
    """Each stand-in gives way to a token of its own, at the end of the vocabulary."""
    names = {role: SPECIAL_NAMES[role][0] for role in tokenizer.specials.stand_ins}
    if not names:
        return tokenizer
    grown = _with_tokens(tokenizer, list(names.values()))
    ids = grown.to_huggingface().get_vocab()
    specials = replace(tokenizer.specials, **{role: ids[name] for role, name in names.items()})
    return HuggingFaceTokenizer(grown.serialized, specials, tokenizer.chat_template)


def _with_tokens(tokenizer: Tokenizer, names: list[str]) -> Tokenizer:
    theirs = tokenizer.to_huggingface()
    theirs.add_special_tokens(names)
    return HuggingFaceTokenizer(theirs.to_str().encode(), tokenizer.specials, tokenizer.chat_template)


def _from_older_files(files: ModelFiles, model_type: str, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    kind = str(settings.get("tokenizer_class") or "Bert")
    if kind.removesuffix("Fast").removesuffix("Tokenizer") not in _PLAIN_CLASSES:
        raise InputError(
            f"{files.name} has tokenizer_class={kind} and no tokenizer.json, so Maskwright cannot run its tokenizer. "
            "Add a tokenizer.json to its folder."
        )
    if file := files.fetch("vocab.txt"):
        theirs = pretrained.read_vocabulary(file, settings.get("do_lower_case"), is_quiet=True)
        if "do_lower_case" not in settings and not theirs.normalizer.lowercase:
            events.notice(f"{files.title('vocab.txt')} has capital letters, so case is kept.")
        return theirs
    if (file := files.fetch("vocab.json")) and (merges := files.fetch("merges.txt")):
        return _read_merges(file, merges, model_type)
    if model_type == "xlnet" and (file := files.fetch("spiece.model")):
        return _read_xlnets(file, settings)
    raise InputError(
        f"{files.name} has no tokenizer: neither tokenizer.json, vocab.txt, vocab.json with merges.txt, nor XLNet's "
        "spiece.model. Save the model's tokenizer into its folder."
    )


def _read_merges(vocabulary: Path, merges: Path, model_type: str) -> tokenizers.Tokenizer:
    by_words = model_type == "openai-gpt"
    options: dict[str, Any] = {"unk_token": "<unk>", "end_of_word_suffix": "</w>"} if by_words else {}
    try:
        theirs = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(merges), **options))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{vocabulary} and {merges.name} are no BPE model ({error}). Fetch them again.") from None
    if by_words:
        theirs.normalizer = normalizers.BertNormalizer(lowercase=True)
        theirs.pre_tokenizer, theirs.decoder = pre_tokenizers.BertPreTokenizer(), decoders.BPEDecoder("</w>")
    else:
        theirs.pre_tokenizer, theirs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if model_type == "roberta" and theirs.token_to_id("<s>") is not None:
        theirs.add_special_tokens(["<s>"])  # Once there is one, GPT-2's end of text counts as the idle piece it is.
    return theirs


def _read_xlnets(file: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """XLNet's code cleans a text before SentencePiece sees it."""
    theirs = pretrained.adopt_sentencepiece(file, settings).to_huggingface()
    steps: list[normalizers.Normalizer] = [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
    steps += [] if settings.get("keep_accents") else [normalizers.NFKD(), normalizers.StripAccents()]
    steps += [normalizers.Lowercase()] if settings.get("do_lower_case") else []
    theirs.normalizer = normalizers.Sequence([*steps, *filter(None, [theirs.normalizer])])
    return theirs


def _add_tokens(theirs: tokenizers.Tokenizer, files: ModelFiles, settings: dict[str, Any]) -> None:
    try:
        added = {int(token): {"content": text} for text, token in (files.read("added_tokens.json") or {}).items()}
        added |= {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
        tokens = {token: AddedToken(**added[token]) for token in sorted(added)}
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The added tokens of {files.name} cannot be read ({error}). Save it again.") from None
    for token, entry in tokens.items():
        theirs.add_tokens([entry])
        if theirs.token_to_id(entry.content) != token:
            raise InputError(f"{files.name} adds {entry.content} as id {token}, which its vocabulary contradicts.")


def _apply_settings(theirs: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Where the files disagree, transformers goes by the settings."""
    if isinstance(theirs.normalizer, normalizers.BertNormalizer):
        for key, ours in (("strip_accents", "strip_accents"), ("tokenize_chinese_chars", "handle_chinese_chars")):
            if isinstance(settings.get(key), bool):
                setattr(theirs.normalizer, ours, settings[key])
    if isinstance(theirs.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        theirs.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])


def with_leading_space(tokenizer: Tokenizer) -> Tokenizer:
    """Taggers are given one word at a time, which byte-level BPE would take for the rest of a longer word."""
    bare, spaced = (tokenizer.encode([text]).ids.tolist() for text in (b"a", b" a"))
    if bare == spaced or tokenizer.decode(bare) != "a" or not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    spec = json.loads(tokenizer.serialized)
    steps = [*filter(None, [spec["normalizer"]]), {"type": "Prepend", "prepend": " "}]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return HuggingFaceTokenizer(
        json.dumps(spec, ensure_ascii=False).encode(), tokenizer.specials, tokenizer.chat_template
    )
