"""The tokenizer files in the export of an imported model: the original's, with only what the run has changed."""

from typing import Any, NamedTuple

import tokenizers

from pipeline.config.schema import Config
from pipeline.hub.original import TOKENIZER_FILES, TOKENIZER_SETTINGS_FILE, Original, as_json, rewritten
from pipeline.tasks.framing import framing_of
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.framing import framing_tokenizer, input_settings, plain_settings, special_names
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer
from pipeline.tokenizer.post_processor import framer_of, placeholder

_FILE = HuggingFaceTokenizer.FILE_NAME


class CarriedTokenizer(NamedTuple):
    """An export's tokenizer files by name, and whether its vocabulary files are the original's."""

    files: dict[str, bytes]
    is_original: bool


def carried_tokenizer(original: Original, config: Config, tokenizer: Tokenizer, model_type: str) -> CarriedTokenizer:
    """Returns the original's tokenizer files, unless transformers would then read a text otherwise than the run did."""
    names = special_names(tokenizer)
    # transformers chooses a tokenizer's class by the model's, and some classes have a frame of their own.
    is_framed_alike = model_type == original.architecture.MODEL_TYPE and (
        framing_of(config).templates(names) == framing_of(original.config).templates(names)
    )
    is_untrained = config == original.config
    ours, theirs = framing_tokenizer(config, tokenizer), framer_of(original.read(_FILE))
    if config.tasks and not is_untrained:
        is_framed_alike = is_framed_alike and _frames(theirs, config) == _frames(ours, config)
    if is_framed_alike and tokenizer.fingerprint == original.tokenizer:
        files = {name: content for name, content in original.files.items() if name in TOKENIZER_FILES}
        settings = original.read(TOKENIZER_SETTINGS_FILE)
        if not is_untrained:
            settings = _revised(settings, original, config, names)
        if settings:
            settings.pop("auto_map", None)  # It names code, which is not carried.
            files[TOKENIZER_SETTINGS_FILE] = rewritten(original, TOKENIZER_SETTINGS_FILE, settings)
        return CarriedTokenizer(files, is_original=True)
    if is_framed_alike and theirs.num_special_tokens_to_add(False):
        ours.post_processor = theirs.post_processor
    plain = plain_settings(config)
    settings = _revised(plain | original.tokenizer_settings, original, config, names)
    settings |= {f"{role}_token": names[role] for role in _new_roles(original, tokenizer)}
    if not is_framed_alike:
        settings |= input_settings(config)
    if "vocab_size" in settings:
        settings["vocab_size"] = tokenizer.vocab_size
    settings["tokenizer_class"] = plain["tokenizer_class"]
    settings.pop("auto_map", None)
    return CarriedTokenizer({_FILE: ours.to_str().encode(), TOKENIZER_SETTINGS_FILE: as_json(settings)}, False)


def _revised(settings: dict[str, Any], original: Original, config: Config, names: dict[str, str]) -> dict[str, Any]:
    """A tokenizer_config.json with the run's context length, and with what the batches of a task or of texts need."""
    settings, before, longest = dict(settings), original.config.context, settings.get("model_max_length")
    if config.context != before and isinstance(longest, int) and longest <= max(before, config.context):
        settings["model_max_length"] = config.context
    if config.tasks:
        settings |= input_settings(config)
    if (config.tasks or config.embedding.pooling) and not original.tokenizer_settings.get("pad_token"):
        settings["pad_token"] = names["pad"]
    return settings


def _new_roles(original: Original, tokenizer: Tokenizer) -> list[str]:
    """The roles that have gained a token of their own."""
    return [role for role in original.specials.stand_ins if role not in tokenizer.specials.stand_ins]


def _frames(tokenizer: tokenizers.Tokenizer, config: Config) -> list[list[int]]:
    """What the model reads of one text and of a pair, if each text is a token that no vocabulary has."""
    text = placeholder()
    framed = [tokenizer.post_process(text), tokenizer.post_process(text, text)]
    return [one.ids + (one.type_ids if config.has_token_types else []) for one in framed]
