"""A tokenizer's chat template, rendered as transformers renders it."""

from dataclasses import dataclass
from typing import Any

TEMPLATE_FILE = "chat_template.jinja"

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, and the special tokens that it can name, as pairs such as ("eos_token", "</s>")."""

    source: str
    tokens: tuple[tuple[str, str], ...] = ()

    def render(self, messages: list[dict[str, Any]]) -> str:
        """Returns the chat as one text.

        Raises ValueError, with the template's own words, if the template refuses it.
        """
        from pipeline.tokenizer.chat_sandbox import compile_template  # Only a corpus of chats needs Jinja.

        if not messages:
            raise ValueError("The chat has no messages.")
        variables = {"tools": None, "documents": None, "add_generation_prompt": False, **dict(self.tokens)}
        try:
            return compile_template(self.source).render(variables, messages=list(map(_with_usual_keys, messages)))
        except Exception as error:  # A template is a program, and fails as any other does.
            raise ValueError(str(error) or type(error).__name__) from None


def _with_usual_keys(message: dict[str, Any]) -> dict[str, Any]:
    """Templates expect no key whose value is null, and look for reasoning under either of two names."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
