"""The tokenizer as `AutoTokenizer` loads it: the files of a model's export, made without a model."""

import json

from tokenizers import AddedToken, processors

from launch.data_export.rows import has_token_types
from pipeline.config.objectives import MaskedObjective, NextTokenObjective, PermutationObjective
from pipeline.config.schema import Config
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.huggingface_json import HuggingFaceTokenizer


def tokenizer_files(config: Config, tokenizer: Tokenizer) -> dict[str, str]:
    """Texts by file name."""
    names = {role: tokenizer.piece(token) for role, token in vars(tokenizer.specials).items() if token is not None}
    framing = _framing(config, tokenizer, names)
    separator = names.pop("eod", names["sep"])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.context,
        "model_input_names": ["input_ids", *["token_type_ids"] * has_token_types(config), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "padding_side": "left" if isinstance(config.objective, PermutationObjective) else "right",
        **{f"{role}_token": name for role, name in names.items()},
        **dict.fromkeys([] if isinstance(config.objective, MaskedObjective) else ["bos_token", "eos_token"], separator),
    }
    return {
        HuggingFaceTokenizer.FILE_NAME: framing,
        "tokenizer_config.json": json.dumps(settings, indent=2, sort_keys=True) + "\n",
    }


def _framing(config: Config, tokenizer: Tokenizer, names: dict[str, str]) -> str:
    """A `tokenizer.json` that knows the special tokens, and puts them around a text as the method does."""
    theirs = tokenizer.to_huggingface()
    theirs.add_special_tokens(
        [AddedToken(name, lstrip=role == "mask", normalized=False, special=True) for role, name in names.items()]
    )
    cls, sep, second = names["cls"], names["sep"], int(config.model.segments > 1)
    single, pair = [cls, "$A", sep], [cls, "$A", sep, f"$B:{second}", f"{sep}:{second}"]
    if isinstance(config.objective, PermutationObjective):
        single, pair = ["$A", sep, f"{cls}:2"], ["$A", sep, "$B:1", f"{sep}:1", f"{cls}:2"]
    elif isinstance(config.objective, NextTokenObjective):
        single, pair = ["$A"], ["$A", "$B:0"]
    ids = [(cls, tokenizer.specials.cls), (sep, tokenizer.specials.sep)]
    theirs.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    return theirs.to_str()
