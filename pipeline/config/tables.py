"""The models that are only tables of vectors, and their objectives."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from pipeline.config.model import OtherModelConfig
from pipeline.config.objectives import BaseObjective
from pipeline.config.section import Count, Share

if TYPE_CHECKING:
    from pipeline.config.schema import Config


class TablesConfig(OtherModelConfig):
    layers: Literal[0] = 0
    """Tables of vectors have none."""


class WordTablesConfig(TablesConfig):
    kind: Literal["word2vec", "glove"]
    """Tables of vectors are `word2vec`, `glove`"""


class DocumentTablesConfig(TablesConfig):
    kind: Literal["doc2vec"]
    """or `doc2vec`."""
    variant: Literal["both", "dm", "dbow"] = "both"
    """A document's vector predicts each word with the words before it (`dm`) or alone (`dbow`). `both` gives it one
    vector of each kind, side by side (`doc2vec`)."""
    preceding: Count | None = None
    """How many words before the target `dm` reads; 7 if unset (`doc2vec`)."""

    @property
    def variants(self) -> list[str]:
        return ["dm", "dbow"] if self.variant == "both" else [self.variant]

    @property
    def words_read(self) -> int:
        return 0 if self.variant == "dbow" else self.preceding or 7

    @model_validator(mode="after")
    def _words_are_read(self) -> Self:
        if self.preceding and self.variant == "dbow":
            raise ValueError(f"model.preceding has no effect with model.variant=dbow. {self.how_to_unset('preceding')}")
        return self


class CountedObjective(BaseObjective):
    """It needs counts of the whole corpus."""


class SampledObjective(CountedObjective):
    subsample: Share = 1e-3
    """A word with the share f of the corpus is kept with chance √(t/f) + t/f, where t is this; 0 keeps all (`cbow`,
    `skip_gram`, `paragraph`)."""
    negatives: Count = 5
    """Words that each target is told from, drawn by their counts to the power 0.75 (the same three)."""


class WindowObjective(SampledObjective):
    MODEL = "word2vec"
    kind: Literal["cbow", "skip_gram"]
    """`cbow`: a word, from the mean of its neighbours. `skip_gram`: each neighbour, from the word."""
    window: Count = 5
    """Most words to each side that are a word's neighbours (`cbow`, `skip_gram`, `cooccurrence`)."""


class ParagraphObjective(SampledObjective):
    MODEL = "doc2vec"
    kind: Literal["paragraph"]
    """`paragraph`: a word, from its document's own vector."""


class CooccurrenceObjective(CountedObjective):
    MODEL = "glove"
    kind: Literal["cooccurrence"]
    """`cooccurrence`: the logarithm of how often two words are neighbours."""
    window: Count = 10
    """Most words to each side that are a word's neighbours (`cbow`, `skip_gram`, `cooccurrence`)."""

    def problems(self, config: "Config") -> Iterator[str]:
        if config.data.valid:
            yield f"`{config.recipe}` validates on held-out cells, not on text. Use data.valid_fraction for data.valid."
        if config.source_weights:
            yield f"`{config.recipe}` sums its counts over all sources, so they cannot have weights. Remove them."
        if any("objective.window" in phase for phase in config.phases):
            yield f"`{config.recipe}` counts the corpus once, so a phase cannot set objective.window. Remove it."
