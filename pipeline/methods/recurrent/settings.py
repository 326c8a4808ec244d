"""The recurrent models, and their objectives."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from pipeline.config.model import OtherModelConfig
from pipeline.config.objectives import NextTokenObjective, ShiftedObjective, StreamObjective
from pipeline.config.schema import Config
from pipeline.config.section import Count, NonNegative, Positive, Share, Text


class RecurrentConfig(OtherModelConfig):
    """The settings that all LSTM models share."""

    cells: Count
    """Hidden size of an LSTM, in each direction."""

    @property
    def has_full_softmax(self) -> bool:
        return True


class LstmConfig(RecurrentConfig):
    """The settings of AWD-LSTM."""

    TAKES_NEW_WORDS = True
    DROPOUTS = ("dropout", "input_dropout", "output_dropout", "word_dropout", "weight_dropout")
    FREE = ("locked_dropout",)

    kind: Literal["lstm"]
    """`lstm`: left-to-right LSTMs with tied input and output embeddings."""
    output_projection: bool = False
    """Put a linear layer between the last LSTM and the tied output. If false, that LSTM's hidden size is `model.width`
    (`lstm`)."""
    input_dropout: Share | None = None
    """Dropout on the first LSTM's input, if not `model.dropout` (`lstm`)."""
    output_dropout: Share | None = None
    """Dropout on the last LSTM's output, if not `model.dropout` (`lstm`)."""
    locked_dropout: bool = False
    """Variational dropout: a sequence keeps one dropout mask over all its tokens (`lstm`)."""
    word_dropout: Share = 0.0
    """Embedding dropout: the share of the vocabulary whose embeddings are zero in a step (`lstm`)."""
    weight_dropout: Share = 0.0
    """DropConnect on the recurrent matrices, with one mask for a step (`lstm`)."""

    @property
    def layer_widths(self) -> list[int]:
        return [self.width, *[self.cells] * (self.layers - 1), self.cells if self.output_projection else self.width]

    @model_validator(mode="after")
    def _has_cells(self) -> Self:
        if self.layers == 1 and not self.output_projection and self.cells != self.width:
            raise ValueError("A lone LSTM has model.width cells. Set model.cells to that, or output_projection=true.")
        return self


class BilmConfig(RecurrentConfig):
    """The settings of ELMo's bidirectional language model."""

    READS_CHARACTERS = True
    FREE = ("samples",)

    kind: Literal["bilm"]
    """`bilm`: a character CNN, and projected LSTMs in each direction."""
    character_width: Count = 16
    """Size of a byte's embedding (`bilm`)."""
    filters: Annotated[list[Count], Field(min_length=1, max_length=50)]
    """How many convolution filters span 1, 2, 3… bytes (`bilm`)."""
    highways: Annotated[int, Field(ge=0)] = 2
    """Number of highway layers after the character convolutions (`bilm`)."""
    cell_clip: Positive = 3
    """The absolute value at which an LSTM's cell state and its projection are clipped (`bilm`)."""
    softmax: Literal["sampled", "full", "cnn"] = "sampled"
    """The softmax in training: `sampled`, `full`, or `cnn`, a sampled softmax whose output embeddings a second
    character CNN makes. Validation always uses the full softmax (`bilm`)."""
    samples: Count | None = None
    """Number of words that the sampled softmax draws in a step. If unset, 8,192 or a tenth of the vocabulary, whichever
    is less (`bilm`)."""

    @property
    def layer_widths(self) -> list[int]:
        return [2 * self.width] * (self.layers + 1)

    @property
    def has_full_softmax(self) -> bool:
        return self.softmax == "full"

    @model_validator(mode="after")
    def _samples_are_used(self) -> Self:
        if self.samples and self.softmax == "full":
            raise ValueError(f"model.samples has no effect with model.softmax=full. {self.how_to_unset('samples')}")
        return self


class TranslatorConfig(RecurrentConfig):
    """The settings of CoVe's translation model."""

    kind: Literal["translator"]
    """`translator`: a bidirectional LSTM encoder, and a decoder that attends to it."""
    fixed_vectors: bool = False
    """Freeze the encoder's word embeddings. `objective.vectors` turns it on (`translator`)."""

    @property
    def layer_widths(self) -> list[int]:
        """The width of the embeddings, and then of each layer's output.

        The last layer has the word's own vector in front.
        """
        return [self.width, *[2 * self.cells] * (self.layers - 1), self.width + 2 * self.cells]


class RegularisedObjective(StreamObjective, NextTokenObjective):
    """AWD-LSTM's objective."""

    MODEL = "lstm"

    kind: Literal["regularised_stream"]
    """`regularised_stream`: AWD-LSTM's language modelling, on consecutive windows of random length, with penalties on
    the activations."""
    window_spread: NonNegative = 5
    """Standard deviation of the sequence (BPTT) length, whose mean lies two of these below `data.seq_len`. One sequence
    in 20 has half that mean. At 0 all have the full length (`regularised_stream`)."""
    activation_penalty: NonNegative = 2
    """Activation regularisation (AR): the weight of the last layer's mean square, after dropout
    (`regularised_stream`)."""
    change_penalty: NonNegative = 1
    """Temporal activation regularisation (TAR): the weight of the last layer's mean squared change from one token to
    the next, before dropout (`regularised_stream`)."""

    @property
    def needs_marks(self) -> bool:
        return False

    def problems(self, config: Config) -> Iterator[str]:
        if 4 * self.window_spread > config.data.seq_len:
            yield f"objective.window_spread must be at most a quarter of data.seq_len={config.data.seq_len}. Lower it."


class SentenceObjective(NextTokenObjective):
    """SiATL's objective."""

    MODEL = "lstm"

    kind: Literal["sentence"]
    """`sentence`: next-token prediction within one sentence."""


class BidirectionalObjective(StreamObjective, ShiftedObjective):
    """ELMo's objective."""

    MODEL = "bilm"
    LEARNS = "predicts words in both directions"
    SEGMENTS = 2

    kind: Literal["bidirectional"]
    """`bidirectional`: ELMo's forward and backward language modelling on a stream of sentences. Each direction has half
    of `data.seq_len`."""


class TranslationObjective(ShiftedObjective):
    """CoVe's objective."""

    MODEL = "translator"
    LEARNS = "translates"
    TRANSLATES = True
    SEGMENTS = 2
    VECTOR_FILES = FIXED = ("vectors",)
    DISPLACES: ClassVar = {"objective.vectors": {"model.fixed_vectors": True}}

    kind: Literal["translation"]
    """`translation`: machine translation of sentences."""
    vectors: Text | None = None
    """A text file of word vectors, such as GloVe's, as the encoder's input. Unset: they are learned (`translation`)."""

    @property
    def word_vectors(self) -> str | None:
        return self.vectors

    def problems(self, config: Config) -> Iterator[str]:
        for source in config.sources:
            if not source.parallel:
                key = "corpus" if source in config.corpus else "data.valid"
                yield (
                    f"`{config.recipe}` learns from translations, and {source.path} has none. Give two files with a "
                    f"sentence on each line, as in {key}=train.en {key}.parallel=train.de."
                )
        if self.vectors and config.model.init_from:
            yield "objective.vectors has no effect with model.init_from, which brings its own. Remove it."
