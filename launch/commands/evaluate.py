"""`maskwright evaluate`: finding or making the held-out examples, and scoring a model on them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from launch.commands.scoring import score_model
from launch.display import say
from launch.stages.order import run_stages
from pipeline.config.curation import CurateConfig
from pipeline.config.data import TokenizerConfig
from pipeline.config.filters import Filters
from pipeline.config.kinds import objective_keys
from pipeline.config.launch import LaunchConfig
from pipeline.config.load import load_config, open_run
from pipeline.config.render import as_yaml
from pipeline.config.runner import PreprocessConfig
from pipeline.config.schema import Config
from pipeline.config.source import Source
from pipeline.config.tasks import FinetuneConfig
from pipeline.errors import InputError
from pipeline.run.folder import RunFolder, is_run_folder
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest
from pipeline.tokenizer.base import Tokenizer
from pipeline.tokenizer.folder import save_tokenizer
from preprocess.corpus.file_names import TEST, VALIDATION
from preprocess.corpus.groups import Corpus
from training.evaluation.held_out_loss import evaluate
from training.inference.load_model import Trained, load_trained
from training.models.transformer_lm import TransformerLM


def evaluate_model(
    location: str, settings: Sequence[str], step: int | None, memory: int | None, rows: int | None
) -> dict[str, Any]:
    """Returns a model's scores on a task, or its loss on a given corpus or on its run's validation examples."""
    keys = [setting.partition("=")[0] for setting in settings]
    # It takes these besides the keys of a corpus, as an export does not record where the files are.
    file_keys = ["data.dictionary", *objective_keys(lambda objective: objective.FILES)]
    trained = load_trained(location, step).on_best_device()
    if not any(key.partition(".")[0] == "corpus" for key in keys) and (trained.config.tasks or {*keys} - {*file_keys}):
        if memory is not None or rows:
            raise InputError("--memory and --rows have no effect on a task. Remove them.")
        return score_model(trained, settings)
    for key in keys:
        if key.partition(".")[0] != "corpus" and key not in file_keys:
            raise InputError(f"`evaluate` takes corpus=PATH, the keys under it, {', '.join(file_keys)}; not `{key}`.")
    if settings and not trained.config.objective.HOLDS_OUT_TEXT:
        raise InputError(
            f"A `{trained.config.recipe}` model fits the counts of its own corpus, so it has no loss on another. "
            "Leave out `corpus` for its held-out cells, or score it by task=word_similarity valid_file=PATH."
        )
    trained.require_vocabulary_head()
    has_bits = trained.config.objective.IS_CAUSAL and not trained.tokenizer.has_whole_words
    if has_bits and not _is_lossless(trained.tokenizer):
        say("The tokenizer folds case or whitespace, which then cost no bits: bits_per_byte is too low by those.")
    if memory is not None:
        if not trained.config.model.memory:
            raise InputError(f"--memory has no effect, as this `{trained.config.recipe}` model has none. Remove it.")
        cast(TransformerLM, trained.model).memory_size = memory
    if settings:
        with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:
            run = _prepare(trained, settings, Path(folder))
            say("Evaluating.")
            report = evaluate(trained.model, Manifest.of(run), run, TRAIN, rows)
        if "pair_head.2.weight" in trained.missing:  # That head is untrained.
            report["loss"] -= report.pop("nsp_loss", 0)
        return report
    if not is_run_folder(location):
        raise InputError(f"{location} is a model alone, which holds no text. Add corpus=PATH, or give the run folder.")
    _, run = open_run(location)
    manifest, dataset = Manifest.of(run), Dataset("valid", trained.phase)
    if not manifest.totals(dataset)["examples"]:
        raise InputError(f"{location} has no validation examples. Add corpus=PATH with held-out text.")
    say(f"Evaluating on {min(filter(None, (rows, manifest.totals(dataset)['examples']))):,} held-out examples.")
    return evaluate(trained.model, manifest, run, dataset, rows)


def _is_lossless(tokenizer: Tokenizer) -> bool:
    encode = tokenizer.to_huggingface().encode
    return len({tuple(encode(text).ids) for text in ("a b", "A b", "a  b", "a\nb")}) == 4


def _prepare(trained: Trained, settings: Sequence[str], folder: Path) -> RunFolder:
    """A run whose training examples are the given text, made as the model's validation examples are."""
    save_tokenizer(trained.tokenizer, folder / "tokenizer")
    used = trained.config.in_phases[trained.phase]
    ours: dict[str, Any] = {
        "output": str(folder / "run"),
        "fork_from": None,
        "corpus": [],
        "curate": CurateConfig(),  # All of the text is scored.
        "phases": [],
        "tasks": [],
        "evals": [],
        "finetune": FinetuneConfig(),
        "preprocess": PreprocessConfig(),
        "launch": LaunchConfig(backend="local"),
        "tokenizer": TokenizerConfig(pretrained=str(folder / "tokenizer")),
        "objective": used.objective.across(trained.config).for_validation(),
    }
    config: Config = used.model_copy(update=ours).updated("data", dir=None, valid=[], valid_fraction=0, passes=1)
    config = config.updated("model", init_from=None).updated("train", early_stopping=None)
    (folder / "model.yaml").write_text(as_yaml(config))
    config = load_config(str(folder / "model.yaml"), settings)
    config = config.model_copy(update={"corpus": [_repaired_as_in(used, source) for source in config.corpus]})
    for split, (first, *_) in Corpus.of(config).left_out.items():
        if split in (VALIDATION, TEST):  # Its training split would be scored.
            raise InputError(f"{first.source.path} has splits. Name the one to score, as in corpus={first.location}.")
    run_stages(config, ["preprocess"])
    return RunFolder.of(config)


def _repaired_as_in(trained: Config, source: Source) -> Source:
    """A source without a `curate` of its own is repaired as it was in the run, or else as the run's corpus was."""
    alike = [one for one in trained.sources if one.path == source.path] or trained.corpus
    filters = source.curate or Filters(repair_unicode=trained.curate.repairs_like(alike))
    return source.model_copy(update={"curate": filters})
