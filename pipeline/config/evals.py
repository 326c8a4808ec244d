"""The `evals` section, whose keys are also those with which `evaluate` scores a model that is not fine-tuned."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pipeline.config.section import Auto, Count, Text
from pipeline.config.tasks import Names, Task, TaskFiles

_BY_LIKELIHOOD = ("choice", "classify", "rank", "cloze")
_BY_SIMILARITY = ("similarity", "word_similarity")
BY_VECTORS_ALONE = (*_BY_SIMILARITY, "retrieval")
RETRIEVAL_KEYS = ("query_prefix", "passage_prefix", "ignore_identical_ids")
# How the name of a file in a retrieval task's folder ends.
DATA_FILE = re.compile(r"(?i)\.(jsonl?|ndjson|[ct]sv|tab|txt|parquet|arrow|feather)(\.(gz|gzip|zstd?|bz2|xz))?$")
# How the files of a task that fine-tuning lacks are read, unless the user says otherwise.
_READ_AS: dict[str, dict[str, Any]] = {
    "cloze": {"task": "seq2seq"},
    "similarity": {"task": "regress", "pairs": True},
    "word_similarity": {"task": "regress", "pairs": True},
    "retrieval": {"task": "rank"},
}
# The keys that only some tasks have.
_TASKS_OF = {
    "train_file": _BY_LIKELIHOOD,
    "shots": _BY_LIKELIHOOD,
    "template": ("choice", "classify", "rank"),
    "labels": ("classify",),
    "label_words": ("classify",),
    "first_option": ("choice", "rank"),
    "decimal": ("rank", *_BY_SIMILARITY),
    "columns": (*_BY_LIKELIHOOD, *_BY_SIMILARITY),
    "format": (*_BY_LIKELIHOOD, *_BY_SIMILARITY),
    **dict.fromkeys(RETRIEVAL_KEYS, ("retrieval",)),
}


def folder_name(task: str, valid_file: str) -> str:
    """Returns the name of the folder that holds a task's files. A retrieval task's is that above its `qrels`."""
    *above, last = valid_file.rstrip("/").split("/")
    if task == "retrieval":
        if not DATA_FILE.search(last) and last != "qrels":
            return last
        if above[-1:] in (["qrels"], ["data"]) and last != "qrels":
            above.pop()
    return "".join(above[-1:])


class Eval(TaskFiles):
    """A task on which a model is scored without fine-tuning: by likelihood, or by its frozen vectors."""

    task: Literal["choice", "classify", "rank", "cloze", "similarity", "word_similarity", "retrieval"]
    """The kind of task. A causal model does `choice`, `classify`, `rank` and `cloze` (a passage's last word) by
    likelihood. Any model's frozen vectors do `similarity`, `word_similarity`, `retrieval`, and `classify` by a linear
    probe, which a `train_file` without `shots` asks for."""
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]*$")] | None = None
    """The task's name in the metrics. If unset, it is the name of `valid_file`'s folder."""
    train_file: Annotated[Names, Field(max_length=2)] = Field(default_factory=list)
    """The file from which the `shots` are drawn, or to which a linear probe is fitted."""
    valid_file: Annotated[Names, Field(max_length=2)] = Field(default_factory=list)
    """The file to score on. For `retrieval`, the judgements in a folder with BEIR's layout, such as
    `scifact/qrels/test.tsv`, or the folder itself if it has one split."""
    shots: Annotated[int, Field(ge=0)] = 0
    """Few-shot scoring: the number of answered records of `train_file` that come before each prompt."""
    template: Text | None = None
    """The prompt, made of `{text}` and for a pair `{text_pair}`. If unset, it is the texts alone."""
    label_words: dict[str, Text] = Field(default_factory=dict)
    """The word that stands for each class after the prompt, as in `{0: terrible, 1: great}`. If unset, its name."""
    layers: list[int] | None = None
    """The layers whose states make a frozen vector: 0 is the embeddings, and -1 the last, which is the default."""
    pool: Literal["mean", "max", "cls"] | None = None
    """How the tokens' states become a frozen vector. If unset, it is `mean`, or without `layers` an embedding model's
    own way."""
    query_prefix: str | None = None
    """`retrieval`: the text that is put before each query. If unset, it is the model's own prompt for queries."""
    passage_prefix: str | None = None
    """`retrieval`: the text that is put before each document. If unset, it is the model's own prompt for passages."""
    ignore_identical_ids: bool | Auto = "auto"
    """`retrieval`: whether a query never retrieves the document that has its own id, as in BEIR. `auto` is true, but
    refuses a task in which such a document is relevant."""
    every: Count | None = None
    """Steps between scorings; `train.eval_every` if unset. The last step of each phase is always scored."""

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if not self.valid_file:
            raise ValueError(f"task={self.task} needs valid_file=PATH. Add it.")
        if self.task == "retrieval" and self.valid_file[1:]:
            raise ValueError("task=retrieval takes one valid_file, such as scifact/qrels/test.tsv. Remove the other.")
        for key, kinds in _TASKS_OF.items():
            if self.task not in kinds and self._is_set(key):
                raise ValueError(f"`{key}` has no effect with task={self.task}. Remove it.")
        if self.shots and not self.train_file:
            raise ValueError("`shots` are drawn from train_file=PATH. Add it.")
        if self.train_file and not self.shots and self.task != "classify":
            raise ValueError("train_file serves few-shot prompts or a linear probe. Set task=classify, or add shots=N.")
        for key in ("layers", "pool") if self.is_by_likelihood else ("template", "label_words"):
            if self._is_set(key):
                way = "by likelihood" if self.is_by_likelihood else "by frozen vectors"
                raise ValueError(f"`{key}` has no effect on a task that is scored {way}. Remove it.")
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("`labels` lists one twice. Remove it.")
        if self.labels and self.label_words and self.label_words.keys() != set(self.labels):
            raise ValueError("label_words must have a word for each class of a task=classify, and no other.")
        return self

    def _is_set(self, key: str) -> bool:
        return getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True)

    @property
    def is_by_likelihood(self) -> bool:
        """Whether it is scored by its answers' likelihoods, and not by frozen vectors."""
        return self.task in _BY_LIKELIHOOD and bool(self.shots or not self.train_file)

    @property
    def title(self) -> str:
        """The task's name in the metrics."""
        return self.name or re.sub(r"[^\w-]", "", folder_name(self.task, self.valid_file[0])) or self.task

    def as_task(self) -> Task:
        """Returns the fine-tuning task whose files are read in the same way."""
        settings = self.model_dump(include=set(TaskFiles.model_fields)) | _READ_AS.get(self.task, {})
        if self.task == "word_similarity":
            settings["columns"] |= {"text": self.columns.text or "1", "text_pair": self.columns.text_pair or "2"}
        return Task.model_validate(settings | {"labels": self.labels or list(self.label_words)})
