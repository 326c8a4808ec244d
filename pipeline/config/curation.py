"""The `curate` section. Everything in it is off until it is set."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeline.config.filters import Filters
from pipeline.config.source import Source, Sources


class CurateConfig(Filters):
    """The settings that clean, filter, decontaminate and deduplicate the corpus."""

    exclude: Sources = Field(default_factory=list)
    """Decontamination: evaluation sets, written like `corpus`. A training document that shares a word n-gram with one
    is dropped."""
    exclude_words: Annotated[int, Field(ge=3)] | None = None
    """Length in words of the n-grams that `curate.exclude` matches; 13 if unset."""
    dedup: Literal["off", "exact", "near"] = "off"
    """Deduplication: keep only the first of documents that are equal (`exact`), or equal or nearly so (`near`)."""
    near_threshold: Annotated[float, Field(ge=0.7, le=1)] | None = None
    """With `curate.dedup=near`, the Jaccard similarity of word 5-grams from which two documents are near-duplicates;
    0.8 if unset."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.exclude_words and not self.exclude:
            raise ValueError("curate.exclude_words has no effect without curate.exclude. Remove it.")
        if any(one.name or one.max_bad_share != Source(path=one.path).max_bad_share for one in self.exclude):
            raise ValueError("curate.exclude takes no name or max_bad_share: it must be read whole. Remove it.")
        if any(one.curate for one in self.exclude):
            raise ValueError("An evaluation set in curate.exclude takes no `curate` of its own. Remove it.")
        if self.near_threshold and self.dedup != "near":
            raise ValueError("curate.near_threshold has no effect without curate.dedup=near. Remove it.")
        return self

    def with_filters(self, filters: Filters | None) -> Self:
        """Returns the settings for a source. Its own filters, if it has any, replace all of the run's."""
        return self.model_copy(update=dict(filters)) if filters else self

    def check_sources(self, train: list[Source], valid: list[Source]) -> None:
        """Raises ValueError where the sources' own filters leave the run's idle."""
        if train and all(source.curate for source in (*train, *valid)):
            for key in self.model_dump(include=set(Filters.model_fields), exclude_defaults=True):
                raise ValueError(f"curate.{key} has no effect, as every source has its own `curate`. Move it there.")

    def repairs_like(self, sources: list[Source]) -> bool:
        """Whether other text is to be repaired: as these sources are if they agree, and else by the run's setting."""
        repairs = {(source.curate or self).repair_unicode for source in sources}
        return repairs.pop() if len(repairs) == 1 else self.repair_unicode
