"""What a transformers folder says about its tokenizer, beside the vocabulary."""

from typing import Any

from pipeline.errors import InputError
from pipeline.model_files import ModelFiles
from pipeline.tokenizer.chat import TEMPLATE_FILE, ChatTemplate


def declared_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The spellings of `eos_token` and the like."""
    spellings = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in spellings.items() if key.endswith("_token") and isinstance(value, str)}


def read_chat_template(files: ModelFiles, settings: dict[str, Any]) -> ChatTemplate | None:
    """A file of its own comes before the settings. Of several named templates, the default is taken."""
    source = settings.get("chat_template")
    try:
        if file := files.fetch(TEMPLATE_FILE):
            source = file.read_text(encoding="utf-8")
        elif isinstance(source, list):
            source = {one["name"]: one["template"] for one in source}.get("default")
        elif isinstance(source, dict):
            source = source.get("default")
    except (UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"The chat template of {files.name} cannot be read ({error!r}). Save it again.") from None
    return ChatTemplate(str(source), tuple(sorted(declared_tokens(settings).items()))) if source else None
