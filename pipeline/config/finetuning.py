"""How a fine-tuning's settings come about, and which of them cannot hold."""

from collections.abc import Callable, Iterator
from typing import Any

from pipeline import recipes
from pipeline.config.objectives import FragmentObjective, NextTokenObjective, UnifiedObjective
from pipeline.config.schema import Config
from pipeline.config.tasks import FinetuneConfig, Task, as_list
from pipeline.config.tree import Settings, flatten, nest
from pipeline.errors import InputError

_LONGEST, _LONGEST_WINDOW = 512, 384
_RATE_FOR_FEATURES = 1e-3
_ONLY_FOR_PRETRAINING = ("corpus", "curate.", "objective.", "data.", "preprocess.", "phases")


def with_task_prefixes(settings: Settings) -> Settings:
    """`task=classify` is short for `tasks.task=classify`."""
    if settings.get("task") in recipes.finetuning_names():
        settings = {"recipe" if key == "task" else key: value for key, value in settings.items()}
    return {f"tasks.{key}" if key.partition(".")[0] in Task.model_fields else key: one for key, one in settings.items()}


def gather_tasks(settings: Settings, absolute: Callable[[str, Any], Any]) -> Settings:
    """Hands a key such as `tasks.encoding` to every task."""
    shared = {key.removeprefix("tasks."): value for key, value in settings.items() if key.startswith("tasks.")}
    listed = as_list(settings.get("tasks")) or ([{}] if shared else [])
    if not all(isinstance(task, dict) for task in listed):
        raise InputError("tasks must be a list, such as [{task: classify, train_file: train.tsv}].")
    tasks = [flatten(task) | shared for task in listed]
    for task in tasks:
        if not task.get("task"):
            raise InputError("Say what to learn: task=classify, regress, rank, choice, tag, span or seq2seq.")
        task |= {key: [absolute(key, path) for path in as_list(task.get(key))] for key in ("train_file", "valid_file")}
    return {key: value for key, value in settings.items() if not key.startswith("tasks.")} | {
        "tasks": [*map(nest, tasks)]
    }


def finetuning_defaults(pretraining: Settings, preset: str, context: int, chosen: Settings) -> Settings:
    """`pretraining` has the model's own settings, and `chosen` the user's."""
    for key in chosen:
        if key.startswith(_ONLY_FOR_PRETRAINING) and key not in ("data.seq_len", "data.dir"):
            raise InputError(f"{key} has no effect on fine-tuning. Remove it.")
    kept = {key: value for key, value in pretraining.items() if key.startswith(("model.", "tokenizer.", "objective."))}
    has_windows = any(task["task"] == "span" for task in chosen["tasks"])
    settings = kept | {"data.seq_len": min(context, _LONGEST_WINDOW if has_windows else _LONGEST)}
    settings |= {"objective.units": None} if kept.get("objective.units") else {}
    settings |= recipes.load(preset).settings
    is_frozen = str(chosen.get("finetune.features")).lower() in ("true", "yes", "on", "1")
    return settings | ({"train.lr": _RATE_FOR_FEATURES} if is_frozen else {})


def finetuning_problems(config: Config) -> Iterator[str]:
    settings, objective = config.finetune, config.objective
    if not config.tasks:
        if settings != FinetuneConfig():
            yield "The keys under `finetune` have no effect without a task. Add task=… and train_file=…"
        return
    is_causal, writes = isinstance(objective, NextTokenObjective), config.writes_translations
    if not all(task.train_file for task in config.tasks):
        yield "Each task needs train_file=PATH."
    if len(set(config.task_names)) < len(config.tasks) or "lm" in config.task_names:
        yield "Each task needs a `name` of its own, other than `lm`."
    if writes and not (is_causal or isinstance(objective, UnifiedObjective | FragmentObjective)):
        yield f"A `{config.recipe}` model does not write text. For task=seq2seq take `mass`, `unilm` or a causal model."
    if settings.lm_weight and not is_causal:
        yield f"finetune.lm_weight needs a causal model, which `{config.recipe}` is not. Remove it."
    if settings.lm_weight and all(task.task == "seq2seq" for task in config.tasks):
        yield "finetune.lm_weight has no effect on task=seq2seq, whose loss is the model's own. Remove it."
    if settings.features and (writes or settings.lm_weight):
        yield "finetune.features freezes the model, which task=seq2seq and finetune.lm_weight train. Remove one."
    if settings.features and (config.train.layer_decay < 1 or config.train.unfreeze_over):
        yield "train.layer_decay and train.unfreeze_over have no effect with finetune.features. Remove them."
    if any(task.overlap and task.overlap >= config.data.seq_len // 2 - 4 for task in config.tasks):
        yield f"`overlap` must be well below half of data.seq_len={config.data.seq_len}. Lower it."
