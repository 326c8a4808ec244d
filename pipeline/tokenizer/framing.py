"""The tokenizer for prompts and exports: it knows the special tokens, and frames a text as the method does."""

import json
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from pipeline.config.schema import Config
from pipeline.tasks.framing import framing_of
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.chat import TEMPLATE_FILE
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer


def special_names(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the spelling of each special token, by role."""
    return {role: tokenizer.piece(token) for role, token in vars(tokenizer.specials).items() if token is not None}


def input_settings(config: Config) -> dict[str, Any]:
    """Returns the keys of tokenizer_config.json that say how a batch reaches the model."""
    inputs = ["input_ids", "attention_mask"]
    if config.has_token_types:
        inputs.insert(1, "token_type_ids")
    return {"model_input_names": inputs, "padding_side": framing_of(config).PADDING_SIDE}


def plain_settings(config: Config) -> dict[str, Any]:
    """Returns the tokenizer_config.json of a tokenizer.json that we wrote, without its special tokens."""
    return input_settings(config) | {
        # The generic class, which takes tokenizer.json as it is. BERT's own would rebuild it as WordPiece.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.context,
        "clean_up_tokenization_spaces": False,
    }


def tokenizer_files(config: Config, tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the content of the files that `AutoTokenizer` loads, by file name."""
    names = special_names(tokenizer)
    separator = names.pop("eod", names["sep"])
    settings = plain_settings(config) | {f"{role}_token": name for role, name in names.items()}
    files = {HuggingFaceTokenizer.FILE_NAME: framing_tokenizer(config, tokenizer).to_str()}
    if template := tokenizer.chat_template:
        files[TEMPLATE_FILE] = template.source
        settings |= dict(template.tokens)
    elif not config.objective.is_encoder:
        settings |= {"bos_token": names.get("bos", separator), "eos_token": separator}
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2, sort_keys=True) + "\n"}


def framing_tokenizer(config: Config, tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """Returns a tokenizer of the `tokenizers` library that adds the special tokens of the run's method."""
    theirs, names = tokenizer.with_control_tokens().to_huggingface(), special_names(tokenizer)
    if "mask" not in tokenizer.specials.stand_ins:
        theirs.add_special_tokens([AddedToken(names["mask"], lstrip=True, normalized=False, special=True)])
    single, pair = framing_of(config).templates(names)
    roles = ["cls", "sep", "mask", "bos", *(["eod"] if config.embedding.end_token else [])]
    ids = [(names[role], getattr(tokenizer.specials, role)) for role in roles if role in names]
    theirs.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    return theirs
