"""transformers' classes for a fine-tuned model. Where none fits, the body is exported, and the heads beside it."""

from dataclasses import replace
from typing import Any

from pipeline.config.schema import Config
from pipeline.tokenizer.base import Tokenizer
from training.export.architecture import Architecture
from training.export.architectures import architecture_of
from training.models.task_model import has_answer_network

_SUFFIXES = {"choice": "ForMultipleChoice", "tag": "ForTokenClassification", "span": "ForQuestionAnswering"}
_PROBLEMS = {"classify": "single_label_classification", "regress": "regression"}


def _like_bert(root: str) -> dict[str, dict[str, str]]:
    pooled = {"dense": f"{root}.pooler.dense", "out": "classifier"}
    return {"text": pooled, "choice": pooled, "tag": {"out": "classifier"}, "span": {"out": "qa_outputs"}}


_MODERN = {"dense": "head.dense", "norm": "head.norm", "out": "classifier"}
_GPT = {"text": {"out": "score"}, "choice": {"out": "multiple_choice_head.summary"}}
_SUMMARY = {"dense": "sequence_summary.summary", "out": "logits_proj"}

# For each architecture: how its classes' names begin, and for each kind of head what they call our modules.
_CLASSES: dict[str, tuple[str, dict[str, dict[str, str]]]] = {
    "BERT": ("Bert", _like_bert("bert")),
    "ERNIE": ("Ernie", _like_bert("ernie")),
    "RoBERTa": (
        "Roberta",
        _like_bert("roberta") | {"text": {"dense": "classifier.dense", "out": "classifier.out_proj"}},
    ),
    "ModernBERT": ("ModernBert", dict.fromkeys(["text", "choice", "tag", "span"], _MODERN)),
    "GPT": ("OpenAIGPT", _GPT),
    "GPT-2": ("GPT2", _like_bert("") | _GPT),
    "Llama": ("Llama", {"text": {"out": "score"}, "tag": {"out": "score"}, "span": {"out": "qa_outputs"}}),
    "XLNet": ("XLNet", _like_bert("") | {"text": _SUMMARY, "choice": _SUMMARY}),
}
_ODD_NAMES = {
    "OpenAIGPTForMultipleChoice": "OpenAIGPTDoubleHeadsModel",
    "GPT2ForMultipleChoice": "GPT2DoubleHeadsModel",
    "XLNetForQuestionAnswering": "XLNetForQuestionAnsweringSimple",
}


def class_of(config: Config) -> Architecture:
    """Its names are for `flat_state`."""
    body = architecture_of(config)
    if (
        len(config.tasks) != 1
        or config.writes_translations
        or config.finetune.features
        or has_answer_network(config, 0)
    ):
        return body
    (task,), (prefix, heads) = config.tasks, _CLASSES[body.name]
    if not (head := heads.get(task.task if task.task in _SUFFIXES else "text")):
        return body
    name = prefix + _SUFFIXES.get(task.task, "ForSequenceClassification")
    labels = task.labels or (["start", "end"] if task.task == "span" else ["score"])

    def settings(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
        return body.settings(config, tokenizer) | {
            "architectures": [_ODD_NAMES.get(name, name)],
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "label2id": {label: number for number, label in enumerate(labels)},
            **({"problem_type": _PROBLEMS[task.task]} if task.task in _PROBLEMS else {}),
        }

    names = {ours: theirs for ours, theirs in body.names.items() if ours.startswith(("encoder.", "first_query"))}
    if name == "LlamaForQuestionAnswering":  # It alone has another name for its body.
        names = {ours: [one.replace("model.", "transformer.", 1) for one in theirs] for ours, theirs in names.items()}
    names |= {f"heads.0.{ours}": [theirs] for ours, theirs in head.items()}
    return replace(body, name=_ODD_NAMES.get(name, name), names=names, settings=settings)
