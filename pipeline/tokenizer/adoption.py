"""Making someone else's tokenizer ours: each of its tokens keeps its id, and ours come after them all."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import orjson
import tokenizers
from tokenizers import AddedToken, models

from pipeline.errors import InputError
from pipeline.run import events
from pipeline.tokenizer.base import SPECIAL_NAMES, Specials, Tokenizer
from pipeline.tokenizer.classes import apply_settings
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.model_proto import PieceType
from pipeline.tokenizer.sentencepiece_model import SentencePieceTokenizer
from pipeline.tokenizer.settings import AddedEntry, Settings, added_entry
from pipeline.tokenizer.vocabulary_files import ACCEPTED, Spec

MOST_IDS = 2**21


@dataclass(frozen=True)
class Adoption:
    """The conversion of one pretrained tokenizer into a `Tokenizer`."""

    title: str
    settings: Settings
    rows: int | None  # of its model's embedding table, where that is known
    may_grow: bool  # Whether a role without a token gets a new one, or borrows another's.

    def of_spec(self, spec: Spec) -> Tokenizer:
        """Returns the tokenizer for the content of a tokenizer.json."""
        theirs = self._with_added_tokens(spec)
        apply_settings(theirs, self.settings)
        # Saved with a tokenizer, these would silently cut, pad or randomise every document.
        theirs.no_truncation()
        theirs.no_padding()
        if isinstance(theirs.model, models.BPE):
            theirs.model.dropout = None
        size = _count_ids(theirs, spec)
        declared: dict[str, AddedEntry] = {}
        for entry in self.settings.special_tokens:
            is_new = theirs.token_to_id(entry["content"]) is None
            if entry["content"] not in declared and (not is_new or self._has_room(size)):
                declared[entry["content"]], size = entry, size + is_new
        _make_special(theirs, declared.values())
        # Where some tokens are set apart, a piece such as Qwen's <s> or RoBERTa's <|endoftext|> is mere text.
        added = {token.content for token in theirs.get_added_tokens_decoder().values()}
        ours = {usual[0] for usual in SPECIAL_NAMES.values() if theirs.token_to_id(usual[0]) is not None}
        unknown = spec["model"].get("unk_token")
        if spec["model"].get("unk_id") is not None:
            unknown = theirs.id_to_token(spec["model"]["unk_id"])
        names = self._name_roles(added | ours if added else theirs.get_vocab(), unknown, *self._frame(theirs, spec))
        theirs.add_special_tokens(self._spare_rows(size))
        _make_special(theirs, (added_entry(name, True) for name in names.values()))
        ids = {token.content: number for number, token in theirs.get_added_tokens_decoder().items()}
        specials = Specials(**{role: ids[name] for role, name in names.items()})
        # Shards are named for the hash of these very bytes, so the json module must write them.
        spec = orjson.loads(theirs.to_str()) | {"post_processor": None}
        return HuggingFaceTokenizer(json.dumps(spec, ensure_ascii=False).encode(), specials)

    def of_sentencepiece(self, model: Any) -> Tokenizer:
        """Returns the tokenizer for a model that no class of transformers changes, which SentencePiece runs."""
        ids = {piece.piece: token for token, piece in enumerate(model.pieces)}

        def make_control(name: str) -> None:
            if name not in ids:
                ids[name] = len(model.pieces)
                model.pieces.add(piece=name)
            if ids[name] != model.trainer_spec.unk_id:
                model.pieces[ids[name]].type = PieceType.CONTROL  # The one type that text never matches.

        for token, entry in sorted(self.settings.added.items()):
            name = entry["content"]
            if ids.get(name, len(ids)) != token:
                raise self._contradiction(name, token, ids.get(name, len(ids)))
            if entry["special"]:
                make_control(name)
            elif name not in ids or model.pieces[token].type != PieceType.USER_DEFINED:
                raise InputError(
                    f"{self.title} has the added token {name!r}, and nothing says how text around it is cut. Add a "
                    "tokenizer.json to its folder, or name its tokenizer_class."
                )
        for entry in self.settings.special_tokens:
            if entry["content"] in ids or self._has_room(len(ids)):
                make_control(entry["content"])
        unknown = model.pieces[model.trainer_spec.unk_id].piece
        names = self._name_roles(ids, unknown, self._stated_bos(), is_closed=False)
        for name in (*self._spare_rows(len(ids)), *names.values()):
            make_control(name)
        specials = Specials(**{role: ids[name] for role, name in names.items()})
        return SentencePieceTokenizer(model.SerializeToString(), specials)

    def _with_added_tokens(self, spec: Spec) -> tokenizers.Tokenizer:
        try:
            listed = {int(entry["id"]): added_entry(entry) for entry in spec.get("added_tokens") or []}
            has_decoder = "added_tokens_decoder" in self.settings.values
            added = listed | self.settings.added if has_decoder else self.settings.added | listed
            if isinstance(spec["model"]["vocab"], dict):
                self._fill_gaps(spec["model"]["vocab"], added)
            entries = [added[token] | {"id": token} for token in sorted(added)]
            theirs = tokenizers.Tokenizer.from_str(orjson.dumps(spec | {"added_tokens": entries}).decode())
        except InputError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{self.title} is not a tokenizer ({error}). {ACCEPTED}") from None
        # The library numbers added tokens afresh, whatever ids they had.
        for token, entry in added.items():
            if (found := theirs.token_to_id(entry["content"])) != token:
                raise self._contradiction(entry["content"], token, found)
        return theirs

    def _fill_gaps(self, vocabulary: dict[str, int], added: dict[int, AddedEntry]) -> None:
        """The library gives a new token the number of pieces as its id, which after a gap is another's."""
        taken = set(vocabulary.values())
        if len(taken) < len(vocabulary):
            raise InputError(f"{self.title} gives two pieces the same id. Fix it, or fetch it again.")
        if max(taken) >= MOST_IDS:
            raise InputError(f"{self.title} has the id {max(taken):,}, and the limit is {MOST_IDS:,} ids. Fix it.")
        for token in set(range(max(taken))) - taken:
            vocabulary.setdefault(added[token]["content"] if token in added else _unused(token), token)

    def _contradiction(self, name: str, token: int, found: int | None) -> InputError:
        return InputError(
            f"{self.title} has the added token {name!r} as id {token}, but its vocabulary gives it {found}. A model "
            "may have been trained with either. Fix the added tokens, or save the tokenizer again."
        )

    def _has_room(self, size: int) -> bool:
        """Whether a token that is declared, but is in no file, could have an embedding."""
        return self.rows is None or size < self.rows

    def _spare_rows(self, size: int) -> list[str]:
        """Embedding tables are often rounded up, and everything else takes the tokenizer's size for the model's."""
        return list(map(_unused, range(size, self.rows or 0)))

    def _frame(self, theirs: tokenizers.Tokenizer, spec: Spec) -> tuple[str | None, bool]:
        """The token that is put before each text, and whether any is put after it."""
        if "post_processor" not in spec:  # As in transformers, the settings count only without a tokenizer.json.
            return self._stated_bos(), False
        text = tokenizers.Encoding()
        text.pad(1, pad_id=MOST_IDS)
        ids = theirs.post_process(text).ids
        return theirs.id_to_token(ids[0]) if ids.index(MOST_IDS) == 1 else None, ids[-1] != MOST_IDS

    def _stated_bos(self) -> str | None:
        return self.settings.spelling("bos") if self.settings.values.get("add_bos_token") else None

    def _name_roles(
        self, candidates: Collection[str], unknown: str | None, first: str | None, is_closed: bool
    ) -> dict[str, str]:
        """The spelling for each role. One that is not among `candidates` has to be added.

        The tokenizer puts `first` before each text, and if `is_closed` something after it.
        """
        names: dict[str, str] = {"unk": unknown} if unknown else {}
        for role, usual in SPECIAL_NAMES.items():
            wanted = [self.settings.spelling(role), *usual]
            if role == "cls":
                wanted.append(first)
            if role == "eod":
                # The declared end of a sequence comes last, since in a chat model it ends a turn.
                wanted = [name for name in (*usual, self.settings.spelling("eos")) if name != names.get("sep")]
            if found := next((name for name in wanted if name in candidates), None):
                names.setdefault(role, found)
        # An encoder's [CLS] and [SEP] are no such frame: each method places them in its own way.
        opening = {"bos": first} if first and first in candidates and not (is_closed and "mask" in names) else {}
        needed = ("sep", "cls", "mask", "pad")
        if self.may_grow:
            for role in reversed(needed):
                if list(names.values()).count(names.get(role, "")) != 1:
                    names[role] = SPECIAL_NAMES[role][0]
            names = {role: names[role] for role in SPECIAL_NAMES if role in names}
            if lacking := [names[role] for role in names if role in needed and names[role] not in candidates]:
                events.notice(f"The tokenizer lacks {', '.join(lacking)}. They get new ids after all of its own.")
            return names | opening
        stand_in = next((names[role] for role in ("eod", "sep", "unk") if role in names), None)
        if stand_in is None:
            raise InputError("The tokenizer has no end-of-text or unknown token. Name its eos_token in its config.")
        return dict.fromkeys(needed, stand_in) | names | opening


def _count_ids(theirs: tokenizers.Tokenizer, spec: Spec) -> int:
    """The highest id plus one. The library would copy its whole vocabulary to tell."""
    pieces = spec["model"]["vocab"]
    last = max(pieces.values()) if isinstance(pieces, dict) else len(pieces) - 1
    return max([last, *theirs.get_added_tokens_decoder()]) + 1


def _unused(token: int) -> str:
    return f"<|unused {token}|>"


def _make_special(theirs: tokenizers.Tokenizer, entries: Iterable[AddedEntry]) -> None:
    """A token that is already added keeps its own way with the spaces around it."""
    known = {token.content: token for token in theirs.get_added_tokens_decoder().values()}
    theirs.add_special_tokens([known.get(entry["content"]) or AddedToken(**entry) for entry in entries])
