"""The tree of settings."""

import re
from functools import reduce
from operator import getitem
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, model_validator

from pipeline.config.curation import CurateConfig
from pipeline.config.kinds import AnyModel, Objective
from pipeline.config.launch import LaunchConfig
from pipeline.config.model import TransformerConfig
from pipeline.config.objectives import MaskedObjective
from pipeline.config.passthrough import read_passthrough
from pipeline.config.runner import PreprocessConfig
from pipeline.config.section import Auto, Count, NonNegative, Positive, Rate, Seconds, Section, Share, Text
from pipeline.config.sentences import SentenceTasksObjective
from pipeline.config.source import Source, Sources
from pipeline.config.tasks import FinetuneConfig, Task

_RECURRENT_CONTEXT = 512  # An LSTM has no limit of its own, but a batch needs one.


class TokenizerConfig(Section):
    pretrained: Text | None = None
    """A SentencePiece model, `vocab.txt`, `tokenizer.json`, a folder with one, or a hub name. Unset: train one."""
    vocab_size: Annotated[int, Field(ge=300)] | None = None
    """Pieces to train, counting 256 bytes and the special tokens. For `words`, the most to keep."""
    algorithm: Literal["bpe", "unigram", "byte_bpe", "words"] | None = None
    """What to train: a SentencePiece model, byte-level BPE as in GPT-2 and RoBERTa, or the whole corpus's most
    frequent words."""
    lowercase: bool | None = None
    """Lower-case the text. Applies to a trained tokenizer and to a bare `vocab.txt`, where it is otherwise inferred."""
    sample_size: Annotated[ByteSize, Field(ge=1)] | None = None
    """Most text to train on, drawn from the whole corpus."""
    min_count: Count | None = None
    """For `words`: a word that occurs less often stays unknown."""

    @model_validator(mode="after")
    def _trained_or_given(self) -> Self:
        if self.algorithm == "words" and self.sample_size:
            raise ValueError("tokenizer.sample_size has no effect on `words`, which counts all the text. Remove it.")
        if self.min_count and self.algorithm != "words":
            raise ValueError("tokenizer.min_count has no effect without tokenizer.algorithm=words. Remove it.")
        for key in ("vocab_size", "algorithm", *(["sample_size"] if self.algorithm != "words" else [])):
            if self.pretrained and getattr(self, key) is not None:
                raise ValueError(f"tokenizer.{key} has no effect with tokenizer.pretrained. Remove one of them.")
            if not self.pretrained and getattr(self, key) is None:
                raise ValueError(f"Set tokenizer.{key} to train a tokenizer, or give tokenizer.pretrained.")
        return self


class DataConfig(Section):
    dir: Text | None = None
    """Where shards go; `<output>/data` if unset. Runs that share it share its tokenizers and shards."""
    seq_len: Annotated[int, Field(ge=8, le=65536)] = 128
    """Most tokens in an example, special ones included."""
    passes: Count | Auto = "auto"
    """Copies of the corpus to store, each with its own cuts and masks: BERT's dupe factor. `auto` stores what the run
    will read, up to `data.max_passes`. Later passes reuse the cuts with fresh masks."""
    max_passes: Count = 10
    """The most that `data.passes=auto` stores."""
    shard_size: Annotated[ByteSize, Field(ge=1024, le=2**29)] = ByteSize(32_000_000)
    """Text per shard, such as `32MB`. Random partners come from the same shard."""
    segmenter: Literal["jieba", "characters"] = "jieba"
    """Where Chinese words start: as jieba finds them, or at every character."""
    dictionary: Text | None = None
    """A file of further Chinese words for the segmenter, one to a line."""
    valid_fraction: Share = 0.01
    """Share of documents held out, by a hash of their text; 0 for none. A validation corpus takes its place."""
    valid: Sources = Field(default_factory=list)
    """A validation corpus of its own, in place of `data.valid_fraction`. Written like `corpus`, with keys of its
    own such as `data.valid.field`. Its copies in `corpus` are dropped."""

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.valid and self.valid_fraction:
            raise ValueError("data.valid_fraction has no effect with data.valid. Remove one of them.")
        if self.dictionary and self.segmenter == "characters":
            raise ValueError("data.dictionary has no effect with data.segmenter=characters. Remove one of them.")
        return self


class OptimizerConfig(Section):
    kind: Literal["adamw", "muon", "adamax", "adagrad", "asgd"] = "adamw"
    """Adam with decoupled weight decay; Muon for the matrices in a Transformer's blocks, and that Adam for the rest;
    or Adamax, Adagrad or averaged SGD, whose decay is part of the gradient."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """Decay rates of Adam's two averages."""
    eps: Positive = 1e-6
    """Adam's epsilon."""
    weight_decay: NonNegative = 0.01
    """Times the rate; not on norms and biases."""
    bias_correction: bool = True
    """BERT's Adam goes without."""
    muon_factor: Positive | None = None
    """Muon's rate over Adam's, with its updates scaled to the size of Adam's; 1 if unset."""
    initial_sum: Positive | None = None
    """Where Adagrad's sums of squares start; 0.0025 if unset, which is ELMo's 1 for a gradient 20 times ours."""
    average_after: Share | None = None
    """Share of the run after which averaged SGD begins its mean of the weights, which is the model; 0.5 if unset."""

    @model_validator(mode="after")
    def _all_are_used(self) -> Self:
        adam = ("adamw", "muon", "adamax")
        users = {"betas": adam, "bias_correction": adam, "eps": (*adam, "adagrad"), "muon_factor": ("muon",)}
        for key, kinds in (users | {"initial_sum": ("adagrad",), "average_after": ("asgd",)}).items():
            if self.kind not in kinds and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"train.optimizer.{key} has no effect on {self.kind}. Remove it.")
        return self


class TrainConfig(Section):
    steps: Count | None = None
    """Optimizer steps. Raising it extends a run."""
    epochs: Positive | None = None
    """Passes over the training data, in place of `train.steps`."""
    batch_size: Count
    """Sequences per step, over all processes."""
    micro_batch_size: Count | Auto = "auto"
    """Sequences per forward pass in one process. `auto` takes the largest divisor of a process's share that fits in a
    GPU's memory, or on a CPU that holds at most 2,048 tokens: four times that for an LSTM, and 64 times for tables of
    vectors. It halves that for as long as memory runs out, and the checkpoints record the result."""
    lr: Positive
    """The peak learning rate."""
    warmup: NonNegative = 0.01
    """Linear warm-up: a share of the run if below 1, otherwise steps."""
    schedule: Literal["linear", "cosine", "wsd", "inverse_sqrt", "constant", "slanted"] = "linear"
    """What follows the warm-up. `wsd` holds the peak, then falls over the last fifth by 1 − √progress.
    `inverse_sqrt` falls as √(warm-up / step). `slanted` is ULMFiT's triangle, from and to 1/32 of the peak."""
    schedule_per_phase: bool = False
    """Each phase has a whole schedule of its own, warm-up included."""
    layer_decay: Rate = 1
    """Each layer's rate is this times that of the one above it; ULMFiT has 0.385."""
    unfreeze_over: Share = 0
    """Gradual unfreezing: the heads train first, and the layers join from the top down over this share of the run."""
    clip: NonNegative = 1.0
    """Largest gradient norm; 0 for no clipping."""
    optimizer: OptimizerConfig = OptimizerConfig()
    zero: Annotated[int, Field(ge=0, le=3)] | Auto = "auto"
    """DeepSpeed ZeRO stage, 0 to 3. `auto` is 1, or 0 for a lone process, or the least that `train.offload` needs."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer's state, or that and the weights, in the host's memory. They need ZeRO 1 and ZeRO 3."""
    activation_checkpointing: bool = False
    """Keep only each Transformer block's input, and work out the rest again during the backward pass."""
    compile: bool | Auto = "auto"
    """Fuse the work between a Transformer's calls of attention with `torch.compile`. `auto` does on a GPU, and on a CPU
    for a long run in bf16 without dropout. Without a C++ compiler the run goes on uncompiled."""
    deepspeed: Annotated[dict[str, Any], BeforeValidator(read_passthrough)] = Field(default_factory=dict)
    """Further settings for DeepSpeed, such as `{zero_optimization: {reduce_bucket_size: 2e8}}`."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """Of the matmuls, and with bf16 also of a Transformer's activations and of ZeRO's collectives. Master weights and
    gradient accumulation stay fp32. `auto` picks what the hardware runs fast."""
    log_every: Count = 10
    """Steps between rows of `metrics.jsonl`."""
    eval_every: Count | Literal["epoch"] = 1000
    """Steps between validations, or `epoch`. The last step is always validated."""
    early_stopping: Count | None = None
    """End after this many validations in a row that are no better, and take the best step as the model. Better is a
    higher accuracy where every task has one, and otherwise a lower loss."""
    eval_examples: Count = 2048
    """Most examples in a validation."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints. The last step is always saved."""
    checkpoint_minutes: NonNegative = 30
    """Also save once this long has passed since the last save; 0 for never."""
    keep_checkpoints: Annotated[int, Field(ge=0)] = 3
    """How many of the newest checkpoints to keep; 0 for all."""
    keep_every: Count | None = None
    """Also save and keep every step that is a multiple of this."""
    keep_best: bool = True
    """Also keep the checkpoint with the lowest `valid_loss`."""
    time_limit: Seconds | None = None
    """Save and exit 75 before the command has run this long, such as `4h`, `1h30m`, `12:00:00`, or seconds."""
    outlier_factor: NonNegative = 10
    """Skip a step whose gradient norm is over this many times the recent ones'; 0 for never."""
    divergence_margin: Positive = 1.0
    """A step is in trouble if its loss is this far above the lowest running mean, or is not finite."""
    divergence_patience: Annotated[int, Field(ge=2)] = 25
    """Steps in trouble, in a row, that make a divergence."""
    max_rollbacks: Annotated[int, Field(ge=0)] = 3
    """Most rollbacks to one checkpoint. At the next divergence the run stops."""

    @property
    def least_zero(self) -> int:
        return {"none": 0, "optimizer": 1, "all": 3}[self.offload]

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.zero != "auto" and self.zero < self.least_zero:
            raise ValueError(f"train.offload={self.offload} needs train.zero={self.least_zero}. Raise or remove that.")
        for key in self.deepspeed:
            if ".offload_" in key and self.least_zero < (3 if ".offload_param" in key else 1):
                raise ValueError(f"train.deepspeed.{key} has no effect with train.offload={self.offload}. Remove it.")
        return self

    @model_validator(mode="after")
    def _outliers_stand_out(self) -> Self:
        if 0 < self.outlier_factor <= 1:
            raise ValueError(f"train.outlier_factor={self.outlier_factor:g} would skip usual steps. Raise it above 1.")
        return self

    @model_validator(mode="after")
    def _best_is_kept(self) -> Self:
        if self.early_stopping and not self.keep_best:
            raise ValueError("train.early_stopping goes back to the best step. Remove train.keep_best=false.")
        return self

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Set exactly one of train.steps and train.epochs.")
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ValueError(f"train.warmup={self.warmup} is neither a share below 1 nor a whole number of steps.")
        if self.schedule == "inverse_sqrt" and not self.warmup:
            raise ValueError("train.schedule=inverse_sqrt falls from the end of the warm-up. Set train.warmup above 0.")
        if self.steps and self.warmup > self.steps:
            raise ValueError(f"train.warmup={self.warmup:.0f} outlasts train.steps={self.steps}. Shorten it.")
        return self


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows `WANDB_MODE`; without it, online when logged in and reachable, else offline."""
    project: Text = "maskwright"
    """The Weights & Biases project."""
    entity: Text | None = None
    """Its team or user, if not your default one."""
    name: Text | None = None
    """The run's name there, if not its folder's."""
    group: Text | None = None
    """A group of runs to show it in. A comparison's runs have the name of its folder."""


def _name_after(path: str) -> str:
    """The last part of it that is no pattern, without suffixes."""
    plain = [part for part in path.split("/") if part and not set(part) & set("*?[")]
    return plain[-1].lstrip(".").partition(".")[0] if plain else "corpus"


class Config(Section):
    recipe: Text
    """The recipe whose settings the others override."""
    corpus: Sources = Field(default_factory=list)
    """A file, folder or glob, or a list of them. Each may be a mapping with the keys under `corpus.`."""
    output: Text | None = None
    """The run folder."""
    fork_from: Text | None = None
    """Another run's checkpoint folder, from which this run goes on. `maskwright fork` sets it."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides cuts, masks, order, initial weights and dropout."""
    tasks: list[Task] = Field(default_factory=list, max_length=32)
    """What to fine-tune on, each a mapping with the keys under `tasks.`. One task's keys may be written without that
    prefix, as in `task=classify columns.label=2`."""
    finetune: FinetuneConfig = FinetuneConfig()
    curate: CurateConfig = CurateConfig()
    tokenizer: TokenizerConfig
    data: DataConfig = DataConfig()
    objective: Objective
    model: AnyModel
    train: TrainConfig
    phases: Annotated[list[dict[str, Any]], BeforeValidator(lambda value: value or [])] = Field(default_factory=list)
    """Parts of the run, each with a `share` of the steps and the settings that differ in it, such as
    `[{share: 0.9}, {share: 0.1, data.seq_len: 512}]`. A key that you set yourself holds in all of a recipe's phases."""
    preprocess: PreprocessConfig = PreprocessConfig()
    launch: LaunchConfig = LaunchConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _sound_mix(self) -> Self:
        weights = [source.weight for source in self.corpus if source.weight is not None]
        if weights and not (len(weights) == len(self.corpus) > 1 and any(weights)):
            raise ValueError("A mix needs several sources, each with a weight, and one above 0. Check corpus.")
        if any(source.weight is not None for source in (*self.data.valid, *self.curate.exclude)):
            raise ValueError("A weight has an effect only in corpus. Remove it from data.valid and curate.exclude.")
        names = [source.name for source in self.sources if source.name]
        if len(set(names)) < len(names):
            raise ValueError("Two sources have the same name. Give each its own.")
        return self

    @property
    def sources(self) -> list[Source]:
        return [*self.corpus, *self.data.valid]

    @property
    def writes_translations(self) -> bool:
        return any(task.task == "seq2seq" for task in self.tasks)

    @property
    def has_blocks(self) -> bool:
        """Whether the model has a Transformer's blocks."""
        return getattr(self.model, "encoder", self.model.kind) == "transformer"

    @property
    def trains_blocks(self) -> bool:
        return self.has_blocks and not self.finetune.features

    @property
    def rows_together(self) -> int:
        """Rows that interact, and that no micro-batch may divide."""
        if isinstance(self.objective, SentenceTasksObjective):
            return self.objective.candidates or 1
        return self.finetune.rows_together

    @property
    def task_names(self) -> list[str]:
        folders = (
            re.sub(r"[^\w-]", "", "".join(task.train_file[:1]).rpartition("/")[0].rpartition("/")[2])
            for task in self.tasks
        )
        return [
            task.name or (folder if self.tasks[1:] and folder else "task")
            for task, folder in zip(self.tasks, folders, strict=True)
        ]

    @property
    def source_names(self) -> list[str]:
        if self.tasks:
            return self.task_names
        names = [source.name or _name_after(source.path) for source in self.sources]
        return [f"{name}-{index}" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]

    @property
    def source_weights(self) -> list[float]:
        """Empty unless the sources are mixed by weight."""
        return [source.weight for source in self.corpus if source.weight is not None]

    @property
    def phase_shares(self) -> list[float]:
        return [float(phase["share"]) for phase in self.phases] or [1.0]

    @property
    def in_phases(self) -> list[Self]:
        """The settings in force in each phase."""
        if not self.phases:
            return [self]
        configs = [self._with(phase) for phase in self.phases]
        if self.model.positions != "learned" or self.model.max_positions:
            return configs
        longest = max(config.data.seq_len for config in configs)
        return [config.updated("model", max_positions=longest) for config in configs]

    def _with(self, phase: dict[str, Any]) -> Self:
        tree = self.model_dump(exclude={"phases"})
        for key in phase.keys() - {"share"}:
            *sections, name = key.split(".")
            reduce(getitem, sections, tree)[name] = phase[key]
        return self.model_validate(tree)

    @property
    def context(self) -> int:
        """Most tokens that the model reads at once, its memory aside."""
        least = 0 if self.model.kind == "transformer" else _RECURRENT_CONTEXT
        return self.model.max_positions or max(least, *(config.data.seq_len for config in self.in_phases))

    @property
    def transformer(self) -> TransformerConfig:
        """`model`, for code that only a Transformer reaches."""
        assert isinstance(self.model, TransformerConfig)
        return self.model

    @property
    def maskings(self) -> set[str]:
        """Those of every phase, in training and in validation."""
        objectives = [config.objective for config in self.in_phases if isinstance(config.objective, MaskedObjective)]
        return {used.masking for objective in objectives for used in (objective, objective.for_validation())}

    def updated(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
