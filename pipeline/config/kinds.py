"""The sections that come in several kinds."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pipeline.config.continual import ContinualObjective
from pipeline.config.entities import GRAPH_FILES, EntityObjective
from pipeline.config.model import TransformerConfig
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
from pipeline.config.recurrent import (
    BidirectionalObjective,
    BilmConfig,
    LstmConfig,
    RegularisedObjective,
    SentenceObjective,
    TranslationObjective,
    TranslatorConfig,
)
from pipeline.config.sentences import SentenceEncoderConfig, SentenceTasksObjective
from pipeline.config.tables import (
    CooccurrenceObjective,
    DocumentTablesConfig,
    ParagraphObjective,
    WindowObjective,
    WordTablesConfig,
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
    | EntityObjective
    | RegularisedObjective
    | SentenceObjective
    | SentenceTasksObjective
    | BidirectionalObjective
    | TranslationObjective
    | WindowObjective
    | ParagraphObjective
    | CooccurrenceObjective,
    Field(discriminator="kind"),
]


def _with_kind(model: Any) -> Any:
    return {"kind": "transformer"} | model if isinstance(model, dict) else model


AnyModel = Annotated[
    TransformerConfig
    | LstmConfig
    | BilmConfig
    | TranslatorConfig
    | SentenceEncoderConfig
    | WordTablesConfig
    | DocumentTablesConfig,
    Field(discriminator="kind"),
    BeforeValidator(_with_kind),
]
# The local files that preprocessing reads beside the corpus.
SIDE_FILE_KEYS = ("data.dictionary", *(f"objective.{name}" for name in ("units", "vectors", *GRAPH_FILES)))
