"""The sections that come in several kinds."""

from typing import Annotated

from pydantic import Field

from pipeline.config.continual import ContinualObjective
from pipeline.config.entities import EntityObjective
from pipeline.config.objectives import (
    CausalObjective,
    CausalStreamObjective,
    DocumentSentencesObjective,
    FragmentObjective,
    FullSentencesObjective,
    KnowledgeObjective,
    PackedObjective,
    PairObjective,
    PermutationObjective,
    SummaryObjective,
    UnifiedObjective,
)

Objective = Annotated[
    PairObjective
    | PackedObjective
    | FullSentencesObjective
    | DocumentSentencesObjective
    | KnowledgeObjective
    | UnifiedObjective
    | CausalObjective
    | CausalStreamObjective
    | SummaryObjective
    | PermutationObjective
    | FragmentObjective
    | ContinualObjective
    | EntityObjective,
    Field(discriminator="kind"),
]
