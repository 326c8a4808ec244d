"""The tokenizer for prompts and exports: it knows the special tokens, and frames a text as the method does."""

import json

import tokenizers
from tokenizers import AddedToken, processors

from pipeline.config.objectives import MaskedObjective, NextTokenObjective, PermutationObjective
from pipeline.config.schema import Config
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.chat import TEMPLATE_FILE
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer


def has_token_types(config: Config) -> bool:
    return config.model.segments > 1 or config.model.relative_segments


def doubles_separator(config: Config) -> bool:
    """RoBERTa's way, as it has no second segment to tell two texts apart by."""
    return config.model.segments == 1 and isinstance(config.objective, MaskedObjective)


def special_names(tokenizer: Tokenizer) -> dict[str, str]:
    return {role: tokenizer.piece(token) for role, token in vars(tokenizer.specials).items() if token is not None}


def tokenizer_files(config: Config, tokenizer: Tokenizer) -> dict[str, str]:
    """What `AutoTokenizer` loads, by file name."""
    names = special_names(tokenizer)
    separator = names.pop("eod", names["sep"])
    settings = {
        # The generic class, which takes tokenizer.json as it is. BERT's own would rebuild it as WordPiece.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.context,
        "model_input_names": ["input_ids", *(["token_type_ids"] if has_token_types(config) else []), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # transformers classifies from XLNet's last token.
        "padding_side": "left" if isinstance(config.objective, PermutationObjective) else "right",
        **{f"{role}_token": name for role, name in names.items()},
    }
    files = {HuggingFaceTokenizer.FILE_NAME: framing_tokenizer(config, tokenizer).to_str()}
    if template := tokenizer.chat_template:
        files[TEMPLATE_FILE] = template.source
        settings |= dict(template.tokens)
    elif not isinstance(config.objective, MaskedObjective):
        settings |= {"bos_token": separator, "eos_token": separator}
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2, sort_keys=True) + "\n"}


def framing_tokenizer(config: Config, tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    theirs, names = tokenizer.with_control_tokens().to_huggingface(), special_names(tokenizer)
    if "mask" not in tokenizer.specials.stand_ins:
        theirs.add_special_tokens([AddedToken(names["mask"], lstrip=True, normalized=False, special=True)])
    cls, sep, second = names["cls"], names["sep"], int(config.model.segments > 1)
    single, pair = (
        [cls, "$A", sep],
        [cls, "$A", *[sep] * (1 + doubles_separator(config)), f"$B:{second}", f"{sep}:{second}"],
    )
    if isinstance(config.objective, PermutationObjective):
        single, pair = ["$A", sep, f"{cls}:2"], ["$A", sep, "$B:1", f"{sep}:1", f"{cls}:2"]
    elif isinstance(config.objective, NextTokenObjective) and config.writes_translations:
        pair.pop()  # A prompt is the source, and then what there is of the target.
    elif isinstance(config.objective, NextTokenObjective) and config.tasks:
        single, pair = [cls, "$A", names["mask"]], [cls, "$A", sep, f"$B:{second}", f"{names['mask']}:{second}"]
    elif isinstance(config.objective, NextTokenObjective):
        single, pair = ["$A"], ["$A", "$B:0"]
    ids = [(names[role], getattr(tokenizer.specials, role)) for role in ("cls", "sep", "mask")]
    theirs.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    return theirs
