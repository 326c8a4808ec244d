"""Taking over an existing tokenizer, from a file, a folder or the hub."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError
from tokenizers import decoders, models, normalizers, pre_tokenizers

from pipeline import events
from pipeline.errors import InputError
from pipeline.model_files import ModelFiles, from_hub
from pipeline.tokenizer.base import SPECIAL_NAMES, Specials, Tokenizer
from pipeline.tokenizer.folder import MARKER_NAME, load_tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.model_proto import ModelProto, ModelType, PieceType
from pipeline.tokenizer.sentencepiece_model import SentencePieceTokenizer
from pipeline.tokenizer.settings import read_chat_template

_FILE_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.txt")
_ACCEPTED = "Give a SentencePiece model, vocab.txt, tokenizer.json, a folder with one, or a hub name."


def load_pretrained(name: str, lowercase: bool | None = None) -> Tokenizer:
    path = Path(name).expanduser()
    if (path / MARKER_NAME).is_file() and lowercase is None:
        return load_tokenizer(path)
    file, settings = _locate(name)
    tokenizer = _adopt(name, file, settings, lowercase)
    if not path.is_file():
        tokenizer.chat_template = read_chat_template(ModelFiles(name), settings)
    return tokenizer


def _adopt(name: str, file: Path, settings: dict[str, Any], lowercase: bool | None) -> Tokenizer:
    if file.suffix.lower() == ".txt":
        tokenizer = read_vocabulary(file, settings.get("do_lower_case") if lowercase is None else lowercase)
        return adopt_huggingface(tokenizer, settings)
    if lowercase is not None:
        raise InputError(f"tokenizer.lowercase has no effect on {name}, which fixes its own casing. Remove it.")
    if file.suffix.lower() == ".json":
        return adopt_huggingface(read_json(file, settings), settings)
    return adopt_sentencepiece(file, settings)


def _locate(name: str) -> tuple[Path, dict[str, Any]]:
    """The tokenizer's file, and the transformers settings that come with it."""
    path = Path(name).expanduser()
    if path.is_file():
        return path, {}
    looks_like_path = name.startswith((".", "/", "~")) or path.suffix in (".txt", ".json", ".model")
    if not path.is_dir() and (looks_like_path or name.count("/") > 1):
        raise InputError(f"tokenizer.pretrained: {name} does not exist. {_ACCEPTED}")
    fetch = (lambda file: path / file if (path / file).is_file() else None) if path.is_dir() else _hub_fetcher(name)
    found = next(filter(None, map(fetch, _FILE_NAMES)), None)
    if found is None:
        raise InputError(f"tokenizer.pretrained: {name} has none of {', '.join(_FILE_NAMES)}. {_ACCEPTED}")
    settings = fetch("tokenizer_config.json")
    try:
        return found, dict(json.loads(settings.read_bytes())) if settings else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{settings} is not a JSON object ({error}). Mend or remove it.") from None


def _hub_fetcher(repository: str) -> Callable[[str], Path | None]:
    def fetch(file: str) -> Path | None:
        try:
            return from_hub(repository, file)
        except InputError as error:
            raise InputError(f"tokenizer.pretrained: {error}") from None

    return fetch


def read_vocabulary(file: Path, lowercase: bool | None, is_quiet: bool = False) -> tokenizers.Tokenizer:
    try:
        lines = file.read_text(encoding="utf-8-sig").rstrip(" \t\n").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8, one piece to a line.") from None
    # Only ASCII padding goes: public vocabularies have pieces such as U+2028.
    pieces = [line.strip(" \t") for line in lines]
    if "[UNK]" not in pieces:
        raise InputError(f"{file} is not a WordPiece vocabulary: no line is [UNK]. {_ACCEPTED}")
    if "" in pieces:
        raise InputError(f"{file}, line {pieces.index('') + 1} is blank, and a piece's id is its line. Mend the file.")
    if lowercase is None:
        lowercase = not any(piece.isalpha() and piece.isascii() and not piece.islower() for piece in pieces)
        casing = "no capital letters, so text is lower-cased" if lowercase else "capital letters, so case is kept"
        if not is_quiet:
            events.notice(f"{file} has {casing}. Set tokenizer.lowercase to choose.")
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def read_json(file: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{file} is not a tokenizer.json ({error}). {_ACCEPTED}") from None
    # Where the two files disagree, transformers goes by the settings.
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer) and "do_lower_case" in settings:
        tokenizer.normalizer.lowercase = settings["do_lower_case"]
    return tokenizer


def _name_specials(vocabulary: Collection[str], settings: dict[str, Any], may_grow: bool = True) -> dict[str, str]:
    """The spelling for each role. One that is not in `vocabulary` has to be added to it, or else gets a stand-in."""
    names: dict[str, str] = {}
    for role, usual in SPECIAL_NAMES.items():
        candidates = [_declared(settings, role), *usual]
        if role == "eod":
            # The declared end of a sequence comes last, since in a chat model it ends a turn.
            candidates = [name for name in (*usual, _declared(settings, "eos")) if name != names["sep"]]
        fallback = None if role in ("unk", "eod") else usual[0]
        if found := next((name for name in candidates if name in vocabulary), fallback):
            names[role] = found
    lacking = {role: name for role, name in names.items() if name not in vocabulary}
    if lacking and not may_grow:
        stand_in = next((names[role] for role in ("eod", "sep", "unk") if role in names.keys() - lacking.keys()), None)
        if stand_in is None:
            raise InputError("The tokenizer has no end-of-text or unknown token. Name its eos_token in its config.")
        return names | dict.fromkeys(lacking, stand_in)
    if lacking:
        added = ", ".join(lacking.values())
        events.notice(f"The tokenizer lacks {added}. They get new ids at the end of its vocabulary.")
    return names


def _declared(settings: dict[str, Any], role: str) -> Any:
    token = settings.get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def adopt_huggingface(tokenizer: tokenizers.Tokenizer, settings: dict[str, Any], may_grow: bool = True) -> Tokenizer:
    # Saved with a tokenizer, these would silently cut, pad or randomise every document.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    vocabulary = set(tokenizer.get_vocab())
    if added := {token.content for token in tokenizer.get_added_tokens_decoder().values()}:
        # RoBERTa's vocabulary keeps GPT-2's <|endoftext|>, but as a piece that it never uses.
        vocabulary -= set(SPECIAL_NAMES["eod"]) - added - {_declared(settings, "eos")}
    names = _name_specials(vocabulary, settings, may_grow)
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    tokenizer.add_special_tokens([name for name in names.values() if name not in special])
    ids = tokenizer.get_vocab()
    specials = Specials(**{role: ids[name] for role, name in names.items()})
    spec = json.loads(tokenizer.to_str()) | {"post_processor": None}
    return HuggingFaceTokenizer(json.dumps(spec, ensure_ascii=False).encode(), specials)


def adopt_sentencepiece(file: Path, settings: dict[str, Any]) -> Tokenizer:
    try:
        model = ModelProto.FromString(file.read_bytes())
    except DecodeError:
        model = ModelProto()
    if not model.pieces or model.trainer_spec.model_type not in (ModelType.BPE, ModelType.UNIGRAM):
        raise InputError(f"{file} is not a SentencePiece BPE or unigram model. {_ACCEPTED}")
    ids = {piece.piece: token for token, piece in enumerate(model.pieces)}
    names = _name_specials(ids, settings | {"unk_token": model.pieces[model.trainer_spec.unk_id].piece})
    for role, name in names.items():
        if name not in ids:
            ids[name] = len(model.pieces)
            model.pieces.add(piece=name)
        if role != "unk":
            model.pieces[ids[name]].type = PieceType.CONTROL  # The one type that text never matches.
    return SentencePieceTokenizer(
        model.SerializeToString(), Specials(**{role: ids[name] for role, name in names.items()})
    )
