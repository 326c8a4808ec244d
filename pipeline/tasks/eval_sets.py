"""The records of the tasks on which a model is scored without fine-tuning, and a run's own copy of them."""

from dataclasses import dataclass

from pipeline.config.evals import Eval
from pipeline.config.tasks import Task
from pipeline.io.storage import Marker
from pipeline.tasks.prompts import Prompt, Prompter
from pipeline.tasks.records import Record
from pipeline.tasks.retrieval_corpus import RetrievalCorpus


@dataclass(frozen=True)
class EvalSet:
    """A task to score, with the records of its files.

    A `cloze` record has the passage's beginning as its text, and the last word as its one option. A `retrieval` record
    is a query, with the ids of its judged documents as its options and their relevances as its label.
    """

    settings: Eval
    task: Task  # as its files were read, with the classes that they have
    train: list[Record]  # without those that are in `valid`
    valid: list[Record]
    corpus: RetrievalCorpus | None = None  # what a `retrieval` task searches

    def prompts(self) -> list[Prompt]:
        """Returns the prompt of each record of `valid`, for scoring by likelihood."""
        settings = self.settings
        words = {label: settings.label_words.get(label, label) for label in self.task.labels}
        return Prompter(settings.task, settings.template, words).few_shot(self.valid, self.train, settings.shots)


class StoredEvals(Marker):
    """A run's `evals.json`, from which the training processes read the tasks. They may not see the user's files."""

    sets: list[EvalSet]
