"""The `embedding` section: how a Transformer makes one vector of a text, as a sentence-transformers model does."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.config.section import Count, Section, Text
from pipeline.config.tasks import as_list
from pipeline.errors import InputError

Pooling = Literal["mean", "cls", "last", "max", "sqrt", "weighted_mean"]
PASSAGE_NAMES = ("passage", "document", "corpus")  # Models give the prompt of what is searched any of these names.


class EmbeddingConfig(Section):
    """The settings of a text embedding model, which is any Transformer with a `pooling`.

    A recipe may give them defaults. Those of `model.init_from` replace all of the recipe's, and the user's come last.
    """

    pooling: Annotated[list[Pooling], BeforeValidator(as_list)] = Field(default_factory=list)
    """How the last layer's states, those of the special tokens included, become a text's vector: their `mean` or `max`,
    the first (`cls`) or the `last`, their sum over the root of their number (`sqrt`), or their mean weighted by
    position (`weighted_mean`). A list concatenates several. A model that has a pooling is exported for
    sentence-transformers too. All the keys under `embedding` come with `model.init_from`."""
    normalize: bool = False
    """Scale each vector to unit length."""
    dimensions: Count | None = None
    """Keep only so many of a vector's first dimensions, after any normalising, as with Matryoshka embeddings."""
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    """The measure by which passages are ranked for a query."""
    max_length: Annotated[int, Field(ge=3)] | None = None
    """The number of tokens at which an embedded text is truncated, its prompt and special tokens included; the model's
    context length if unset."""
    lowercase: bool = False
    """Lower-case all text for the cased tokenizer of `model.init_from`, in training too."""
    end_token: bool = False
    """End each embedded text with the end-of-text token (causal models)."""
    prompts: Annotated[dict[str, str], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """The prefixes that are put before texts, by name, such as `{query: "query: ", passage: "passage: "}`."""
    default_prompt: Text | None = None
    """The name of the prompt for a text for which none is chosen."""
    include_prompt: bool = True
    """If false, the pooling leaves out the prompt's tokens and any special token before them."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, field in type(self).model_fields.items():
            if not self.pooling and getattr(self, key) != field.get_default(call_default_factory=True):
                raise ValueError(f"embedding.{key} has no effect without embedding.pooling. Add that, or remove it.")
        if self.default_prompt and self.default_prompt not in self.prompts:
            raise ValueError(f"embedding.default_prompt={self.default_prompt} is not in embedding.prompts. Add it.")
        return self

    def prefix(self, prompt: str | None = None) -> str:
        """Returns the text of the prompt with this name, or with None that of the default prompt.

        Every model answers to `query` and `passage`, with "" if it has no such prompt.
        """
        if (name := prompt or self.default_prompt) is None:
            return ""
        if name in self.prompts or name == "query":
            return self.prompts.get(name, "")
        if name in PASSAGE_NAMES:
            return next((self.prompts[other] for other in PASSAGE_NAMES if other in self.prompts), "")
        names = ", ".join(dict.fromkeys(["query", "passage", *self.prompts]))
        raise InputError(f"This model has no prompt named `{name}`. Choose from {names}.")

    def vector_width(self, hidden_size: int) -> int:
        """Returns the number of dimensions of a text's vector, for a model of this width."""
        whole = hidden_size * len(self.pooling)
        return min(whole, self.dimensions or whole)
