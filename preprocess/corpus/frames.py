"""Finding the documents in a row of token ids, between the special tokens that each method adds by itself."""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.decoding import Decoder

_WHITESPACE = b" \t\r\n"  # Tokenizers differ in what they keep of it beside a special token.
_MOST_BLANK_IDS = 4


class _ChatForm(NamedTuple):
    """What a tokenizer's chat template writes."""

    cue: bytes  # Before an answer, such as `[/INST]`, without whitespace.
    frames: frozenset[int]  # Those within a chat, such as a `</s>` after each turn.


def decode_documents(ids: np.ndarray, decoder: Decoder) -> list[tuple[np.ndarray, bytes, np.ndarray]]:
    """Returns the ids, the text and the tokens' starts of each document in a row. A chat is one document."""
    documents = [(part, *decoder.decode(part)) for part in _between_frames(ids, decoder)]
    chat = _chat_form(decoder.tokenizer)
    if chat and any(chat.cue in text.translate(None, _WHITESPACE) for _, text, _ in documents):
        return [(part, *decoder.decode(part)) for part in _between_frames(ids, decoder, chat.frames)]
    return documents


def _frames(tokenizer: Tokenizer) -> set[int]:
    """The tokens that open, end or pad a document."""
    ids = tokenizer.specials
    return {token for token in (ids.cls, ids.sep, ids.bos, ids.eod, ids.pad) if token is not None}


@lru_cache(2)
def _chat_form(tokenizer: Tokenizer) -> _ChatForm | None:
    """None unless the template puts frames within a chat, and also something by which a chat can be recognised."""
    if not (template := tokenizer.chat_template):
        return None
    with suppress(ValueError):  # The template refuses so plain a chat, or leaves out some of it.
        roles = ("user", "assistant") * 2
        chat = template.render([{"role": role, "content": f"Turn{number}"} for number, role in enumerate(roles)])
        _, before_answer, *later = re.split(r"Turn\d", chat)
        spellings = {token: tokenizer.piece(token) for token in _frames(tokenizer)}
        frames = frozenset(token for token, piece in spellings.items() if piece in "".join([before_answer, *later]))
        between = re.split("|".join(map(re.escape, spellings.values())), before_answer)
        cue = max((text.encode().translate(None, _WHITESPACE) for text in between), key=len)
        if frames and cue:
            return _ChatForm(cue, frames)
    return None


def _between_frames(ids: np.ndarray, decoder: Decoder, kept: frozenset[int] = frozenset()) -> list[np.ndarray]:
    """The runs of ids between the frames. One that is `kept` continues a run, unless it only repeats the one before."""
    is_frame = np.zeros(len(ids), bool)
    for token in _frames(decoder.tokenizer):
        is_frame |= ids == token
    if kept:
        for before, place in pairwise([0, *np.flatnonzero(is_frame).tolist()]):
            if place and ids[place] in kept and not is_frame[place - 1]:
                is_near = ids[before] == ids[place] and place - before <= _MOST_BLANK_IDS
                is_frame[place] = is_near and not decoder.decode(ids[before + 1 : place])[0].strip()
    edges = np.flatnonzero(np.diff(is_frame, prepend=True, append=True)).tolist()
    return [ids[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
