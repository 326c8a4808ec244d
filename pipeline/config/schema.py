"""Every setting. A field's docstring is its entry in the config reference and in `maskwright recipes`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
    )


class Source(Section):
    path: Text
    """A file, a folder (read recursively) or a glob."""
    format: Literal["auto", "jsonl", "text"] = "auto"
    """`auto` goes by each file's name and first bytes. Gzip is always detected."""
    field: Text | None = None
    """The JSONL field that holds the text, if it is not `text`."""
    layout: Literal["auto", "line", "block", "file"] = "auto"
    """A plain-text document is a line, a block between blank lines, or the whole file."""


def as_sources(value: Any) -> list[Any]:
    """One source or several, each a path or a mapping."""
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict | Source) else {"path": item} for item in items]


Sources = Annotated[list[Source], BeforeValidator(as_sources)]


class TokenizerConfig(Section):
    pretrained: Text | None = None
    """A SentencePiece model, `vocab.txt`, `tokenizer.json`, a folder with one, or a hub name. Unset: train one."""
    vocab_size: Annotated[int, Field(ge=300)] | None = None
    """Pieces to train, counting 256 bytes and 5 special tokens."""
    algorithm: Literal["bpe", "unigram"] | None = None
    """The SentencePiece model to train."""
    lowercase: bool | None = None
    """Lower-case the text. Applies to a trained tokenizer and to a bare `vocab.txt`, where it is otherwise inferred."""
    sample_size: Annotated[ByteSize, Field(ge=1)] | None = None
    """Most text to train on, drawn from the whole corpus."""

    @model_validator(mode="after")
    def _trained_or_given(self) -> Self:
        for key in ("vocab_size", "algorithm", "sample_size"):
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
    valid_fraction: Share = 0.01
    """Share of documents held out, by a hash of their text; 0 for none."""
    valid: Sources = Field(default_factory=list)
    """A validation corpus of its own, in place of `data.valid_fraction`. Written like `corpus`, with keys of its
    own such as `data.valid.field`."""

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.valid and self.valid_fraction:
            raise ValueError("data.valid_fraction has no effect with data.valid. Remove one of them.")
        return self


class MaskedObjective(Section):
    mask_rate: Rate = 0.15
    """Share of tokens to predict."""
    valid_mask_rate: Rate | None = None
    """The same for validation, if it differs."""
    max_predictions: Count | None = None
    """Most targets in an example. Unset: the rate alone decides."""


class PairObjective(MaskedObjective):
    kind: Literal["mlm_nsp"]
    """`mlm_nsp`: masked tokens and next-sentence prediction on sentence pairs."""
    short_seq_rate: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Share of documents cut to a random shorter length in each pass (`mlm_nsp` only)."""


class PackedObjective(MaskedObjective):
    kind: Literal["mlm"]
    """`mlm`: masked tokens on packed documents that do not see each other."""


Objective = Annotated[PairObjective | PackedObjective, Field(discriminator="kind")]


class TransformerConfig(Section):
    kind: Literal["transformer"] = "transformer"
    """The model family."""
    size: Text = "base"
    """`tiny`, `mini`, `small`, `base` or `large`. Brings a shape, vocabulary, batch, rate and schedule to suit."""
    layers: Count
    """Transformer blocks."""
    width: Count
    """Size of a token's state."""
    heads: Count
    """Attention heads."""
    ffn_width: Count | None = None
    """Inner size of the feed-forward layers; 4 × `model.width` if unset."""
    activation: Literal["gelu", "gelu_tanh", "relu"] = "gelu"
    """The non-linearity of the feed-forward layers and the head."""
    gated: bool = False
    """Gated feed-forward layers."""
    norm: Literal["post", "pre"] = "post"
    """Layer norm after each residual sum, or before each branch."""
    norm_eps: Positive = 1e-5
    """Layer norm's epsilon."""
    bias: bool = True
    """Biases in linear layers and norms."""
    positions: Literal["learned", "rotary"] = "learned"
    """How a token's position enters."""
    rotary_base: Positive | None = None
    """Base of the rotary frequencies; 10,000 if unset."""
    segments: Annotated[int, Field(ge=0)] = 0
    """Segment embeddings; 0 for none."""
    local_window: Annotated[int, Field(ge=2, multiple_of=2)] | None = None
    """In local layers a token sees half this many tokens to each side. Unset: every layer is global."""
    global_every: Annotated[int, Field(ge=2)] | None = None
    """With `model.local_window`, layers 0, n, 2n… stay global; 3 if unset."""
    local_rotary_base: Positive | None = None
    """Base of the rotary frequencies in local layers; 10,000 if unset."""
    dropout: Share = 0.0
    """Dropout on the embeddings and on each residual branch."""
    attention_dropout: Share = 0.0
    """Dropout on attention weights. Above 0 it rules out the fused kernels."""
    init_std: Positive = 0.02
    """Spread of the initial weights. Pre-norm branch outputs start smaller by √(2 × layers)."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rotary = self.positions == "rotary"
        if self.width % (self.heads * (2 if rotary else 1)):
            twice = "twice " if rotary else ""
            raise ValueError(f"model.width ({self.width}) must be a multiple of {twice}model.heads ({self.heads}).")
        for key, applies, needs in (
            ("rotary_base", rotary, "model.positions=rotary"),
            ("global_every", self.local_window, "model.local_window"),
            ("local_rotary_base", rotary and self.local_window, "rotary positions and model.local_window"),
        ):
            if getattr(self, key) is not None and not applies:
                raise ValueError(f"model.{key} has no effect without {needs}. Set model.{key}=null.")
        return self

    @property
    def inner_width(self) -> int:
        return self.ffn_width or 4 * self.width

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def global_period(self) -> int:
        return (self.global_every or 3) if self.local_window else 1

    def is_local(self, layer: int) -> bool:
        return layer % self.global_period != 0

    def rotary_base_of(self, local: bool) -> float:
        return (self.local_rotary_base if local else self.rotary_base) or 10_000.0


class OptimizerConfig(Section):
    kind: Literal["adamw"] = "adamw"
    """Adam with decoupled weight decay."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """Decay rates of Adam's two averages."""
    eps: Positive = 1e-6
    """Adam's epsilon."""
    weight_decay: NonNegative = 0.01
    """Times the rate; not on norms and biases."""
    bias_correction: bool = True
    """BERT's Adam goes without."""


class TrainConfig(Section):
    steps: Count | None = None
    """Optimizer steps. Raising it extends a run."""
    epochs: Positive | None = None
    """Passes over the training data, in place of `train.steps`."""
    batch_size: Count
    """Sequences per step, over all processes."""
    micro_batch_size: Count | Auto = "auto"
    """Sequences per forward pass in one process. `auto` takes the largest divisor of a process's share that holds at
    most 2,048 tokens on a CPU or 16,384 on a GPU."""
    lr: Positive
    """The peak learning rate."""
    warmup: NonNegative = 0.01
    """Linear warm-up: a share of the run if below 1, otherwise steps."""
    schedule: Literal["linear", "cosine", "wsd", "constant"] = "linear"
    """What follows the warm-up. `wsd` holds the peak, then falls over the last fifth by 1 − √progress."""
    clip: NonNegative = 1.0
    """Largest gradient norm; 0 for no clipping."""
    optimizer: OptimizerConfig = OptimizerConfig()
    zero: Annotated[int, Field(ge=0, le=3)] = 1
    """DeepSpeed ZeRO stage, 0 to 3."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """Of the matrix products; weights and gradients stay fp32. `auto` picks what the hardware runs fast."""
    log_every: Count = 10
    """Steps between rows of `metrics.jsonl`."""
    eval_every: Count = 1000
    """Steps between validations. The last step is always validated."""
    eval_examples: Count = 2048
    """Most examples in a validation."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Annotated[int, Field(ge=0)] = 3
    """How many of the newest checkpoints to keep; 0 for all."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Set exactly one of train.steps and train.epochs.")
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ValueError(f"train.warmup={self.warmup} is neither a share below 1 nor a whole number of steps.")
        if self.steps and self.warmup > self.steps:
            raise ValueError(f"train.warmup={self.warmup:.0f} outlasts train.steps={self.steps}. Shorten it.")
        return self


class PreprocessConfig(Section):
    runner: Literal["local"] = "local"
    """Where Beam runs."""
    workers: Count | Auto = "auto"
    """Worker processes; `auto` is one per core."""


class LaunchConfig(Section):
    backend: Literal["local"] = "local"
    """Where training runs."""
    processes: Count | Auto = "auto"
    """Training processes; `auto` is one per GPU, or one on a CPU."""


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows `WANDB_MODE`; without it, online when logged in and reachable, else offline."""
    project: Text = "maskwright"
    """The Weights & Biases project."""


class Config(Section):
    recipe: Text
    """The recipe whose settings the others override."""
    corpus: Sources = Field(default_factory=list)
    """A file, folder or glob, or a list of them. Each may be a mapping with the keys under `corpus.`."""
    output: Text | None = None
    """The run folder."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides cuts, masks, order, initial weights and dropout."""
    tokenizer: TokenizerConfig
    data: DataConfig = DataConfig()
    objective: Objective
    model: TransformerConfig
    train: TrainConfig
    preprocess: PreprocessConfig = PreprocessConfig()
    launch: LaunchConfig = LaunchConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _segments_suffice(self) -> Self:
        if self.objective.kind == "mlm_nsp" and self.model.segments == 1:
            raise ValueError("Sentence pairs have two segments. Set model.segments to 2, or to 0 for none.")
        return self

    def updated(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
