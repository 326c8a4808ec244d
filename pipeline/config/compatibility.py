"""Settings that are sound alone, but that the chosen method cannot honour."""

from collections.abc import Iterator

from pipeline.config.finetuning import finetuning_problems
from pipeline.config.objectives import (
    MASKING_KEYS,
    CausalObjective,
    FragmentObjective,
    MaskedObjective,
    NextTokenObjective,
    PermutationObjective,
    StreamObjective,
)
from pipeline.config.schema import Config
from pipeline.errors import InputError

COIN_MASKINGS = {"basic", "phrase", "entity"}
SEGMENTS_NEEDED = {"mlm_nsp": 2, "entities": 2, "knowledge": 4, "unified": 6, "summary": 2, "permutation": 3}
SEGMENTS_NEEDED |= {"continual": 3}


def check_compatibility(config: Config) -> None:
    if config.model.kind != config.objective.MODEL:
        raise InputError(
            f"objective.kind={config.objective.kind} needs model.kind={config.objective.MODEL}. "
            "Start from a recipe that has both."
        )
    for problem in (*finetuning_problems(config), *_stopping_problems(config), *_block_problems(config)):
        raise InputError(problem)
    if config.tasks:  # The objective then only says what kind of model it is.
        for problem in _position_problems(config):
            raise InputError(problem)
        return
    for problem in (*config.objective.problems(config), *_idle_masking_settings(config)):
        raise InputError(problem)
    if config.objective.kind != "continual" and any(source.query_field for source in config.sources):
        raise InputError("`query_field` has no effect, as only `ernie2` learns from search pairs. Remove it.")
    if config.objective.kind != "sentence_tasks":
        for source in config.sources:
            if source.format in ("inference", "trees"):
                raise InputError(f"format={source.format} is for the sentence encoders, such as `gensen`. Remove it.")
    for phase in config.in_phases:
        for problem in (*_model_problems(phase), *_position_problems(phase), *_length_problems(phase)):
            raise InputError(problem)
    if config.tokenizer.vocab_size:
        check_vocabulary(config, config.tokenizer.vocab_size)


def check_vocabulary(config: Config, vocab_size: int) -> None:
    if config.model.kind == "transformer" and max(config.model.adaptive_cutoffs, default=0) >= vocab_size:
        raise InputError(f"model.adaptive_cutoffs must stay below the vocabulary's size, {vocab_size}. Lower them.")


def _idle_masking_settings(config: Config) -> Iterator[str]:
    for phase in config.in_phases:
        objective = phase.objective
        if not isinstance(objective, MaskedObjective):
            return
        for key, users in MASKING_KEYS.items():
            if getattr(objective, key) and not users & config.maskings:
                needed = " or ".join(sorted(users))
                yield f"objective.{key} has no effect without objective.masking={needed}. Remove it."
        if objective.max_predictions and COIN_MASKINGS & phase.maskings:
            yield "objective.max_predictions cannot hold where each unit has a coin of its own. Remove it."


def _model_problems(config: Config) -> Iterator[str]:
    model, objective = config.model, config.objective
    if model.kind != "transformer":
        return
    kind = f"objective.kind={objective.kind}"
    is_causal, is_fragment = isinstance(objective, NextTokenObjective), isinstance(objective, FragmentObjective)
    is_permutation = isinstance(objective, PermutationObjective)
    for key, applies, needs in (
        ("memory", isinstance(objective, StreamObjective), "a stream, as in `transformer-xl` and `xlnet`"),
        ("decoder_layers", is_fragment, "a decoder, as in `mass`"),
        ("fusion_layers", objective.kind == "entities", "linked entities, as in `ernie-thu`"),
        ("adaptive_cutoffs", is_causal, "a causal method"),
        ("block_size", is_causal, "a causal method"),
        ("compression", is_causal, "a causal method"),
        ("local_window", not (is_permutation or is_fragment), "a method with one stream and no decoder"),
        ("task_types", isinstance(objective, MaskedObjective), "a masked method"),
        ("relative_segments", objective.kind in SEGMENTS_NEEDED.keys() - {"summary"}, "pairs of segments"),
    ):
        if getattr(model, key) and not applies:
            yield f"model.{key} needs {needs}, so it cannot serve {kind}. {model.how_to_unset(key)}"
    if is_permutation and (model.positions != "relative" or model.segments):
        yield f"{kind} needs model.positions=relative and model.segments=0: its two streams share relative scores."
    if 0 < model.segments < (needed := SEGMENTS_NEEDED.get(objective.kind, 1)):
        yield f"Examples of {kind} have {needed} segments. Set model.segments to {needed}, or to 0 for none."
    if is_fragment and model.positions not in ("learned", "sinusoidal"):
        yield f"{kind} tells the decoder where its fragment is, so model.positions must be learned or sinusoidal."
    if (
        isinstance(objective, CausalObjective)
        and objective.isolate_documents
        and (model.block_size or model.compression)
    ):
        yield "objective.isolate_documents cannot hold with model.block_size or model.compression. Remove one."
    if isinstance(objective, MaskedObjective) and objective.span_boundary and objective.kind == "unified":
        yield f"objective.span_boundary would show {kind} the tokens that its attention masks hide. Set it to false."


def _block_problems(config: Config) -> Iterator[str]:
    if config.train.compile is True and not config.has_blocks:
        yield "train.compile has no effect, as this model has no Transformer's blocks. Remove it."
    if config.trains_blocks:
        return
    if config.train.optimizer.kind == "muon":
        yield "Muon trains a Transformer's blocks, and this run trains none. Set train.optimizer.kind=adamw."
    if config.train.activation_checkpointing:
        yield "train.activation_checkpointing has no effect, as this run trains no Transformer's blocks. Remove it."


def _stopping_problems(config: Config) -> Iterator[str]:
    is_validated = config.data.valid or config.data.valid_fraction or any(task.valid_file for task in config.tasks)
    if config.train.early_stopping and not is_validated:
        yield "train.early_stopping needs something to validate on. Add valid_file=, or for pretraining data.valid=."
    if config.train.early_stopping and config.phases:
        yield "train.early_stopping cannot compare across phases. Remove it, or set phases=[]."


def _position_problems(config: Config) -> Iterator[str]:
    seq_len, positions = config.data.seq_len, config.model.max_positions
    if (positions or seq_len) < seq_len:
        remedy = "Lower data.seq_len" if config.model.init_from else "Raise it"
        yield f"model.max_positions={positions} is below data.seq_len={seq_len}. {remedy}."


def _length_problems(config: Config) -> Iterator[str]:
    seq_len, objective = config.data.seq_len, config.objective
    if isinstance(objective, PermutationObjective) and seq_len - objective.reused(seq_len) < 5:
        yield (
            f"data.seq_len={seq_len} leaves no room for two segments after the {objective.reused(seq_len)} reused "
            "tokens. Make it at least 5 more than objective.reuse_len."
        )
    if isinstance(objective, PermutationObjective) and round(objective.mask_rate * seq_len) == 0:
        yield f"objective.mask_rate={objective.mask_rate} gives no target in {seq_len} tokens. Raise it."
    if isinstance(objective, StreamObjective) and objective.strand_length == 1 and config.model.memory:
        yield "model.memory has no effect, as it resets with each strand. Raise objective.strand_length above 1."
    if isinstance(objective, FragmentObjective) and (objective.fragment_tokens or 0) >= seq_len:
        yield f"objective.fragment_tokens must be below data.seq_len ({seq_len}). For all, set fragment_rate=1."
