"""`model.init_from`: the run takes its own copy of the model, and each worker starts from that. H = width."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pipeline.config.continuing import INITIAL_MARKER, InitialMarker
from pipeline.config.schema import Config
from pipeline.errors import DamagedError, InputError
from pipeline.hub.downloads import commit_of
from pipeline.hub.original import save_original
from pipeline.io.ownership import remove_marked
from pipeline.io.paths import place
from pipeline.io.storage import StoredFile, staged
from pipeline.rng import derive_key
from pipeline.run import events
from pipeline.run.folder import RunFolder
from pipeline.tokenizer.checkpoint import with_leading_space, with_lowercasing, with_real_specials
from pipeline.tokenizer.folder import load_tokenizer, save_tokenizer
from pipeline.tokenizer.growth import Grown
from pipeline.tokenizer.words import with_new_words
from training.checkpoints.folder import DamagedCheckpoint
from training.checkpoints.lazy_tensors import LazyTensor, LazyTensors
from training.checkpoints.parts import open_lone_part, stream_part
from training.inference.load_model import Trained, open_trained
from training.models.build import build_model
from training.models.filling import Source, fill, without_values
from training.models.language_model import LanguageModel

_WEIGHTS = "model.safetensors"
_SHOWN = 8
_TOKENS, _SEGMENTS = "encoder.tokens.weight", "encoder.segments.weight"
_TASKS, _OUTPUTS = "encoder.tasks.weight", "output_embeddings.weight"
_RANKS = "adaptive.ranks"
_HEADS = {
    **dict.fromkeys(["head_dense", "head_norm", "vocabulary_bias"], "the vocabulary head"),
    "pair_head": "the sentence-pair head",
    "dialogue_head": "the dialogue head",
    "boundary_head": "the span-boundary head",
    "word_heads": "the word tasks' heads",
    "sentence_heads": "the sentence tasks' heads",
    "tasks": "the task embeddings",
    "first_query": "the query stream's start",
    "entity_head": "the entity head",
    "blocks": "the fusion layers' weights for entities",  # No other part of a block may come or go.
}


def bring_initial(
    config: Config, task_texts: Iterable[bytes] = (), grow: Callable[[Grown], Grown] = lambda same: same
) -> None:
    """Writes the run's tokenizer and starting weights, after which it needs neither the original nor the hub.

    `grow` adds the new tokens that the config asks for.
    """
    run, name = RunFolder.of(config), config.model.init_from
    if not name or config.fork_from:
        return
    has_data, path = run.manifest.is_file(), run.initial / INITIAL_MARKER
    if run.has_checkpoints() or (has_data and path.is_file() and InitialMarker.load(path).name == name):
        _report_changed_lists(config, path)
        return
    if name == str(run.initial):
        raise InputError(f"{name} lies where the run keeps its own copy of it. Move it away, or choose another output.")
    origin = open_trained(name)
    if origin.cannot_embed and config.embedding.pooling:
        remedy = (
            "" if config.objective.TRAINS_EMBEDDINGS else " To train it with no pooling, set embedding.pooling=null."
        )
        raise InputError(f"{origin.cannot_embed}{remedy}")
    origin.report_left_out_modules()
    tokenizer = with_real_specials(origin.tokenizer) if _needs_specials(config, origin) else origin.tokenizer
    if config.embedding.lowercase:
        tokenizer = with_lowercasing(tokenizer)
    if config.tasks and all(task.task == "tag" for task in config.tasks):
        tokenizer = with_leading_space(tokenizer)
    if config.finetune.new_words:
        if not config.model.TAKES_NEW_WORDS:
            raise InputError(f"finetune.new_words needs an LSTM of whole words, which {name} is not. Set it to null.")
        if tokenizer.has_whole_words:
            tokenizer = with_new_words(tokenizer, task_texts, config.finetune.new_words)
        else:
            events.notice(f"finetune.new_words adds none, as {name}'s tokenizer spells new words in pieces.")
    is_rebuilt = bool(origin.original and origin.original.architecture.IMPOSED_SPLITTING)
    grown = grow(Grown(tokenizer, is_rebuilt=is_rebuilt))
    tokenizer = grown.tokenizer
    if has_data:
        pinned = load_tokenizer(run.tokenizer)
        if (pinned.serialized, pinned.specials) != (tokenizer.serialized, tokenizer.specials):
            raise InputError(f"{run.root} holds data made with another tokenizer than {name}'s. Choose a new output.")
    weights = _adapted(origin, config, grown, name)
    remove_marked(run.initial)  # What an earlier attempt left may be for other settings.
    if not has_data:
        remove_marked(run.tokenizer)
        save_tokenizer(tokenizer, run.tokenizer, commit_of(name))
    save_original(origin.original, run.original)
    with staged(run.initial) as folder:
        folder.mkdir()
        header = stream_part(weights, file := folder / _WEIGHTS)
        stored = StoredFile.describe(file, _WEIGHTS)
        trained = origin.config.as_trained(origin.phase)
        marker = InitialMarker(name=name, config=trained, weights=stored, header=header, missing=sorted(origin.missing))
        marker.commit, marker.token_lists = commit_of(name), _token_lists(config)
        marker.save(folder / INITIAL_MARKER)


def load_initial(model: LanguageModel, run: RunFolder) -> None:
    """Fills `model` with the run's starting weights. Under `without_values`, a process reads only its share of them.

    What they lack, such as a new head, stays as the seed initialised it.
    """
    marker = InitialMarker.load(run.initial / INITIAL_MARKER)
    with _as_damaged_copy(run):
        saved = open_lone_part(run.initial, marker.weights, marker.header)
        shapes = saved.shapes

    def read(source: Source, start: int, stop: int) -> Tensor:
        with _as_damaged_copy(run):
            return source(start, stop)

    for name, weight in model.state_dict(keep_vars=True).items():
        if _is_needed(name) and name not in shapes:
            raise DamagedError(f"{run.initial} lacks {name}. Remove that folder, and run the same command again.")
        if name in shapes and shapes[name] != weight.shape:
            raise DamagedError(f"{run.initial} has another shape for {name}. Remove that folder, and run again.")
        if name in shapes:
            fill(weight, partial(read, saved.source(name, shapes[name])))


@contextmanager
def _as_damaged_copy(run: RunFolder) -> Iterator[None]:
    """Unlike a checkpoint, the starting weights have nothing before them to go back to."""
    try:
        yield
    except DamagedCheckpoint as damage:
        raise DamagedError(f"{damage} Remove {run.initial}, and run the same command again.") from None


def _token_lists(config: Config) -> dict[str, str]:
    """The hash of each file of new tokens that is at hand."""
    paths = [
        given for given in (config.tokenizer.add_tokens, config.tokenizer.add_special_tokens) if isinstance(given, str)
    ]
    return {path: hashlib.sha256(place(path).read_bytes()).hexdigest() for path in paths if place(path).is_file()}


def _report_changed_lists(config: Config, marker: Path) -> None:
    for path, now in _token_lists(config).items():
        if marker.is_file() and InitialMarker.load(marker).token_lists.get(path, now) != now:
            events.notice(
                f"{path} has changed. This run keeps the tokens that it began with; a new output reads the file."
            )


def _is_needed(name: str) -> bool:
    """Whether the origin must have this weight."""
    return name.startswith("encoder.") and ".entities." not in name


def _needs_specials(config: Config, origin: Trained) -> bool:
    specials = origin.tokenizer.specials
    if config.tasks or not config.objective.is_decoder:
        return True
    # Plain text needs only something between its documents, which GPT's unknown token cannot be.
    return config.objective.SEGMENTS > 1 or (specials.eod is None and "sep" in specials.stand_ins)


def _adapted(origin: Trained, config: Config, grown: Grown, name: str) -> LazyTensors:
    """The origin's weights, in the shapes and with the meanings that they have in this run."""
    tokenizer = grown.tokenizer
    with without_values():
        wanted = build_model(config.in_phases[0], tokenizer.vocab_size).state_dict()
    trained = origin.model.state_dict().keys() - origin.missing
    given = {key: weight for key, weight in origin.weights().items() if key in trained}
    weights = {key: given[key] for key in wanted if key in given and wanted[key].numel()}  # Else of its corpus.
    if _TASKS in wanted:  # All text was read as the first task.
        weights.setdefault(_TASKS, LazyTensor.of(torch.zeros(1, config.model.width)))
    for key, weight in weights.items():
        rows = len(wanted[key])
        may_change = weight.shape[0] < rows or key.endswith(".positions.weight")
        if may_change and (resize := _resizing(key, rows, grown, given.get(_RANKS), config)):
            weights[key] = weight.map(resize, (rows, *weight.shape[1:]))
    for key, weight in wanted.items():
        if (weights[key].shape != weight.shape) if key in weights else _is_needed(key):
            raise InputError(f"{name} has changed since this run's config was made: {key} does not fit. Run again.")
    if origin.config.objective.RANDOM_PAIR_LABEL != config.objective.RANDOM_PAIR_LABEL:
        weights |= {
            key: weight.map(partial(torch.flip, dims=[0]), weight.shape)
            for key, weight in weights.items()
            if key.startswith("pair_head.2.")
        }

    parameters = {key for key, _ in origin.model.named_parameters()}
    changes = []
    # A task brings its own head, and has no use for those of pretraining.
    if not config.tasks and (new := _heads(wanted.keys() - given.keys())):
        changes.append(f"New, so untrained: {new}.")
    if not config.tasks and (dropped := _heads((given.keys() & parameters) - wanted.keys())):
        changes.append(f"Dropped: {dropped}.")
    if added := range(origin.tokenizer.vocab_size, tokenizer.vocab_size):
        texts = (tokenizer.decode([token]).strip() for token in added)  # Some hold only a part of a character.
        legible = list(dict.fromkeys(text for text in texts if text and "\ufffd" not in text))
        shown = ", ".join(legible[:_SHOWN] or [tokenizer.piece(added[0])]) + ("…" if legible[_SHOWN:] else "")
        changes.append(f"The vocabulary grows to {tokenizer.vocab_size:,}, by {shown}.")
    if config.model.segments > origin.config.model.segments:
        changes.append(f"The segment embeddings grow from {origin.config.model.segments} to {config.model.segments}.")
    context = origin.config.as_trained(origin.phase).context
    if config.model.has_context_limit and config.context > context:
        changes.append(f"The context grows from {context:,} to {config.context:,} tokens.")
    version = f" at commit {commit}" if (commit := commit_of(name)) and not name.endswith(commit) else ""
    version += f" at step {origin.step:,}" if origin.step else ""
    events.notice(" ".join([f"Starting from {name}{version}.", *changes]))
    return weights


def _resizing(
    key: str, rows: int, grown: Grown, ranks: LazyTensor | None, config: Config
) -> Callable[[Tensor], Tensor] | None:
    """The function that gives a table so many rows, or None for a weight that cannot change its shape."""
    if key == _SEGMENTS:
        return lambda table: _with_new_segments(table, rows, config)
    if key == _RANKS:  # New tokens count as the rarest, so their rows are their ids.
        return lambda table: torch.cat([table, torch.arange(len(table), rows)])
    if key in (_TOKENS, _OUTPUTS) or key.endswith("vocabulary_bias"):
        return lambda table: _with_new_tokens(key, table, grown, ranks.read() if ranks else None, config)
    if key.endswith(".positions.weight"):
        # A longer context starts with the table over again, so that texts of the old length are read as they were.
        return lambda table: table[torch.arange(rows) % len(table)]
    if key == _TASKS:  # With new ones, the model starts out predicting as it did.
        return lambda table: torch.cat([table, table[:1].expand(rows - len(table), -1)])
    return None


def _with_new_segments(table: Tensor, rows: int, config: Config) -> Tensor:
    """[n, H] to [rows, H]. A new row starts as the first or the second text of a pair, whichever it is more like."""
    second = [config.objective.is_second_text(row) for row in range(len(table), rows)]
    return torch.cat([table, table[torch.tensor(second).long().clamp(max=len(table) - 1)]])


def _with_new_tokens(key: str, table: Tensor, grown: Grown, ranks: Tensor | None, config: Config) -> Tensor:
    """[n, H] or [n] to a row for each token. A new one is the mean of its old pieces' rows, or else of all rows.

    Under adaptive softmax, `ranks` has each old token's row.
    """
    # The mean row's logit is the mean logit, which takes next to no probability. A random row could take it all.
    added = table.mean(0, keepdim=True).expand(grown.tokenizer.vocab_size - len(table), *table.shape[1:])
    if key == _TOKENS and not config.finetune.new_words:  # A little noise tells such tokens apart.
        generator = torch.Generator().manual_seed(derive_key(config.seed, "new tokens"))
        added = added + 0.1 * table.std(0) * torch.randn(added.shape, generator=generator)
    whole = torch.cat([table, added])
    for token, pieces in grown.old_pieces.items():
        if known := [piece for piece in pieces if piece < len(table)]:
            whole[token] = table[known if ranks is None else ranks[known]].mean(0)
    return whole


def _heads(keys: Iterable[str]) -> str:
    modules = {key.removeprefix("encoder.").partition(".")[0] for key in keys}
    return ", ".join(sorted({_HEADS.get(module, module.replace("_", " ")) for module in modules}))
