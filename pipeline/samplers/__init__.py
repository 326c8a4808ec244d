"""Samplers turn stored documents into examples. A new objective adds a module and a line here."""

from pipeline.config.schema import Config
from pipeline.samplers.base import Filler, Sampler
from pipeline.samplers.causal import CausalSampler, SummarySampler
from pipeline.samplers.cells import CellSampler
from pipeline.samplers.continual import ContinualSampler
from pipeline.samplers.entities import EntitySampler
from pipeline.samplers.fragment import FragmentSampler
from pipeline.samplers.knowledge import KnowledgeSampler
from pipeline.samplers.packing import DocumentSentencesSampler, FullSentencesSampler, PackedSampler
from pipeline.samplers.pairs import PairSampler
from pipeline.samplers.permutation import PermutationSampler
from pipeline.samplers.recurrent import BidirectionalSampler, RegularisedSampler, SentenceSampler
from pipeline.samplers.sentences import SentenceTasksSampler
from pipeline.samplers.task import TaskFiller
from pipeline.samplers.translation import TranslationSampler
from pipeline.samplers.unified import UnifiedSampler
from pipeline.samplers.windows import ParagraphSampler, WindowSampler
from pipeline.shards.dataset import Dataset
from pipeline.tokenizer.base import Tokenizer

_SAMPLERS: dict[str, type[Sampler]] = {
    "mlm_nsp": PairSampler,
    "mlm": PackedSampler,
    "mlm_full": FullSentencesSampler,
    "mlm_doc": DocumentSentencesSampler,
    "knowledge": KnowledgeSampler,
    "unified": UnifiedSampler,
    "causal": CausalSampler,
    "causal_stream": CausalSampler,
    "summary": SummarySampler,
    "permutation": PermutationSampler,
    "fragment": FragmentSampler,
    "continual": ContinualSampler,
    "entities": EntitySampler,
    "regularised_stream": RegularisedSampler,
    "sentence": SentenceSampler,
    "sentence_tasks": SentenceTasksSampler,
    "bidirectional": BidirectionalSampler,
    "translation": TranslationSampler,
    "cbow": WindowSampler,
    "skip_gram": WindowSampler,
    "paragraph": ParagraphSampler,
    "cooccurrence": CellSampler,
}


def build_filler(config: Config, tokenizer: Tokenizer, dataset: Dataset) -> Filler:
    return TaskFiller(config, tokenizer, dataset) if config.tasks else build_sampler(config, tokenizer, dataset)


def build_sampler(config: Config, tokenizer: Tokenizer, dataset: Dataset) -> Sampler:
    phase = config.in_phases[dataset.phase]
    if dataset.split == "valid":
        phase = phase.model_copy(update={"objective": phase.objective.across(config)})
    return _SAMPLERS[config.objective.kind](phase, tokenizer, dataset)
