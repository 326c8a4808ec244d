"""The objective of ERNIE 2.0: its tasks, and how much of each a phase trains."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from pipeline.config.objectives import MaskedObjective
from pipeline.config.section import NonNegative, Section

if TYPE_CHECKING:
    from pipeline.config.schema import Config


class TaskMix(Section):
    # A task's place here is its id, in stored examples and among the task embeddings.
    masking: NonNegative = 1
    """Knowledge masking's share of the examples, relative to the other tasks'; 0 leaves a task out. This and the next
    two also score the other tasks' examples (`continual`)."""
    capitalisation: NonNegative = 1
    """The same for telling which words had a capital."""
    token_document: NonNegative = 1
    """The same for telling which tokens occur elsewhere in their document."""
    reordering: NonNegative = 1
    """The same for telling the order of up to three shuffled pieces."""
    distance: NonNegative = 1
    """The same for telling whether two texts are adjacent, from one document, or from two."""
    discourse: NonNegative = 1
    """The same for telling the relation that a removed connective stated."""
    relevance: bool = True
    """Search relevance, on the sources that have a `query_field`. Their size or `weight` decides its share."""

    @property
    def weights(self) -> list[float]:
        return [float(getattr(self, task)) for task in TASKS]


TASKS = tuple(TaskMix.model_fields)
WORD_TASKS = TASKS[:3]
# The tasks that are answered at [CLS].
CLASSES = {"reordering": 9, "distance": 3, "discourse": 4, "relevance": 3}


class ContinualObjective(MaskedObjective):
    kind: Literal["continual"]
    """`continual`: masked tokens and six further tasks, each with a task embedding."""
    tasks: TaskMix = TaskMix()

    @model_validator(mode="after")
    def _some_task(self) -> Self:
        if not any(self.tasks.weights):
            raise ValueError("All of objective.tasks are 0. Give at least one task a share.")
        return self

    @property
    def masks(self) -> bool:
        return self.tasks.masking > 0

    def across(self, config: "Config") -> Self:
        """Every task that some phase trains, in equal shares. So a task is still watched after it is dropped."""
        return self.model_copy(update={"tasks": TaskMix.model_validate(_trained(config))})

    def problems(self, config: "Config") -> Iterator[str]:
        trained, has_pairs = _trained(config), any(source.query_field for source in config.corpus)
        if not trained["masking"]:
            yield "No phase masks, so the model would never learn to predict tokens. Raise objective.tasks.masking."
        if self.span_boundary:
            yield "objective.span_boundary is no task of objective.kind=continual. Set it to false."
        if 0 < config.transformer.task_types < len(TASKS):
            yield f"There are {len(TASKS)} tasks. Set model.task_types to {len(TASKS)}, or to 0 for no task embeddings."
        if any(source.query_field for source in config.sources) and not trained["relevance"]:
            yield "`query_field` has no effect with objective.tasks.relevance=false. Remove one of them."
        for number, mix in enumerate(mixes_of(config), 1):
            if not (has_pairs or any(mix.weights[:-1])):
                yield f"Phase {number} has only search relevance, and no source has a `query_field`. Add one."


def mixes_of(config: "Config") -> list[TaskMix]:
    """One for each phase."""
    return [phase.objective.tasks for phase in config.in_phases if isinstance(phase.objective, ContinualObjective)]


def _trained(config: "Config") -> dict[str, int]:
    mixes = mixes_of(config)
    return {task: int(any(getattr(mix, task) for mix in mixes)) for task in TASKS}
