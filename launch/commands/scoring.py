"""`evaluate` on a task: by a model's own heads, by likelihood, or by its frozen vectors."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import ValidationError

from launch.commands.arguments import layer_numbers, split_settings
from launch.commands.questions import READING, label_words, score_tasks, task_settings
from launch.display import say
from launch.stages.eval_inputs import read_corpus, read_eval
from pipeline.config.evals import BY_VECTORS_ALONE, RETRIEVAL_KEYS, Eval
from pipeline.config.scoring import eval_problems
from pipeline.config.tree import nest
from pipeline.errors import InputError
from training.evaluation.scorers import Progress, scorer_of
from training.inference.load_model import Trained

_OWN = ("task", "shots", "template", "label_words", "layers", "pool", *RETRIEVAL_KEYS)
_SECONDS_BETWEEN_LINES = 15


def score_model(trained: Trained, arguments: Sequence[str]) -> dict[str, float]:
    """Returns a model's scores on the task that `arguments` describe, or on those that it was fine-tuned on."""
    is_plain_decoder = trained.config.objective.IS_CAUSAL and not trained.config.tasks
    asking = ("train_file=", "shots=", "task=cloze", *(f"task={task}" for task in BY_VECTORS_ALONE))
    if is_plain_decoder or any(one.startswith(asking) for one in arguments):
        return score_eval(trained, arguments)
    return score_tasks(trained, arguments)


def parse_eval(arguments: Sequence[str]) -> Eval:
    """Returns the task that typed arguments describe, such as ["task=choice", "valid_file=dev.tsv"]."""
    arguments = [f"valid_file={one[6:]}" if one.startswith("input=") else one for one in arguments]
    keys = ("name", "train_file", "valid_file", "labels", *READING)
    options, settings = split_settings(arguments, "evaluate", "valid_file", _OWN, keys)
    if "task" not in options:
        raise InputError(
            "No task is given. Set task=classify, choice, rank or cloze to score by likelihood, task=classify with "
            "train_file for a linear probe, or task=similarity, word_similarity or retrieval."
        )
    if options.get("pool") == "none":
        raise InputError("pool=none gives a text no one vector. Choose mean, max or cls.")
    given: dict[str, Any] = nest(task_settings(settings)) | options
    given |= {"layers": layer_numbers(options.get("layers")), "label_words": label_words(options)}
    try:
        return Eval.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise InputError(str(first["ctx"]["error"])) from None
        raise InputError(f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg']}.") from None


def score_eval(trained: Trained, arguments: Sequence[str]) -> dict[str, float]:
    """Returns a model's scores on a task that it was not taught, by likelihood or by its frozen vectors."""
    settings = parse_eval(arguments)
    for problem in eval_problems(settings, trained.config):
        raise InputError(problem)
    scorer = scorer_of(trained, read_eval(settings), partial(read_corpus, settings))
    if settings.train_file and not settings.shots:
        say("Fitting a linear classifier to the frozen vectors.")
    scores = scorer.combine([scorer.run_share(trained, range(scorer.num_parts), _progress_lines())])
    if unknown := scores.get("unknown_pairs"):
        say(f"{unknown:,} of {unknown + scores['records']:,} pairs have an unknown word, and are left out.")
    if truncated := scores.get("truncated"):
        say(f"{truncated:,} prompts lost their beginning, to fit in the model's {trained.context:,} tokens.")
    return scores


def _progress_lines() -> Progress:
    said_at = time.monotonic()

    def report(done: float) -> None:
        nonlocal said_at
        if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            say(f"Scored {done:.1%} so far.")

    return report
