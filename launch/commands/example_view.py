"""An example as people and programs are shown it, in a terminal, a page or JSON."""

from typing import Any, NamedTuple

import numpy as np

from launch.commands.link_view import LINK_LEGEND, links_of
from launch.display import printable
from pipeline.config.objectives import PermutationObjective, ShiftedObjective
from pipeline.config.sentences import SentenceTasksObjective
from pipeline.config.tables import CooccurrenceObjective, SampledObjective
from pipeline.run.folder import RunFolder
from pipeline.samplers.example import NO_LABEL, Example
from pipeline.shards.entity_table import EntityTable
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import IN_ENTITY, IN_PHRASE, SPECIAL, WORD


class Piece(NamedTuple):
    text: str
    roles: tuple[str, ...] = ()  # of `second` (segment), `special`, `masked`, `replaced` and `kept`


SECOND = [Piece("second", ("second",))]
_MASK_LEGEND = [Piece("[masked]", ("masked",)), Piece("[replaced→shown]", ("replaced",)), Piece("[=kept]", ("kept",))]
_ORDER_LEGEND = [Piece("[turn:predicted]", ("masked",))]
_TASK_LEGEND = [Piece("[read here→answer]", ("masked",))]
_NEXT_LEGEND = [Piece("each token predicts the next")]
_KEPT_LEGEND = [Piece("[=kept by subsampling]", ("kept",))]
_CELL_LEGEND = [Piece("[word word→count]", ("masked",))]
_SENTENCE_LEGEND = [Piece("in a sentence with no [SEP], each token predicts the next")]


class ExampleView:
    def __init__(self, manifest: Manifest, run: RunFolder) -> None:
        self._tokenizer, self._tasks = manifest.load_tokenizer(run), manifest.config.tasks
        objective = None if self._tasks and not manifest.config.writes_translations else manifest.config.objective
        self._is_causal = isinstance(objective, ShiftedObjective)
        self._is_permuted = isinstance(objective, PermutationObjective)
        self.legend = _NEXT_LEGEND if self._is_causal else _ORDER_LEGEND if self._is_permuted else _MASK_LEGEND
        self.legend = _SENTENCE_LEGEND if isinstance(objective, SentenceTasksObjective) else self.legend
        self.legend = self.legend if objective else _TASK_LEGEND
        self._has_cells = isinstance(objective, CooccurrenceObjective)
        self.legend = _KEPT_LEGEND if isinstance(objective, SampledObjective) else self.legend
        self.legend = _CELL_LEGEND if self._has_cells else self.legend
        self._entities = EntityTable.open(run.shards, manifest.entities) if manifest.entities else None
        self.legend = [*self.legend, Piece(LINK_LEGEND)] if self._entities else self.legend

    def heading(self, example: Example, further: dict[str, int]) -> str:
        sizes = f"{len(example.tokens)} tokens, {len(example.target_positions)} targets"
        facts = (f"{name} {int(value)}" for name, value in (self._facts(example) | further).items())
        return f"{' + '.join(example.documents) or 'cells'}: {', '.join([sizes, *facts])}"

    def record(self, example: Example) -> dict[str, Any]:
        units = {
            f"{name}_starts": (example.marks & (WORD | inside) == WORD).tolist()
            for name, inside in (("word", 0), ("phrase", IN_PHRASE), ("entity", IN_ENTITY))
        }
        return {
            "tokens": example.tokens.tolist(),
            "input_ids": example.input_ids.tolist(),
            **({} if example.target_values is None else {"target_values": example.target_values.tolist()}),
            "pieces": list(map(self._tokenizer.piece, example.tokens.tolist())),
            **units,
            "segment_ids": example.segment_ids.tolist(),
            "documents": example.documents,
            "target_positions": example.target_positions.tolist(),
            "target_ids": example.target_ids.tolist(),
            **self._facts(example),
            **({} if self._is_causal else {"spans": example.spans.tolist()}),
            **({"order": _order_of(example)} if self._is_permuted else {}),
            **self._extras(example),
        }

    def _extras(self, example: Example) -> dict[str, Any]:
        if self._entities:
            return {"links": [link._asdict() for link in links_of(example, self._entities)]}
        return {name: values.tolist() for name, values in example.extras.items()}

    def pieces(self, example: Example) -> list[Piece]:
        """The brackets say what the colours say, for output that has none."""
        if self._has_cells:
            return self._cells(example)
        tokenizer, targets = self._tokenizer, set() if self._is_causal else set(example.target_positions)
        revealed = filter(targets.__contains__, _order_of(example) if self._is_permuted else [])
        turns = {position: turn for turn, position in enumerate(revealed, 1)}
        pieces, answers = [], self._answers(example)
        for position, (token, shown) in enumerate(
            zip(example.tokens.tolist(), example.input_ids.tolist(), strict=True)
        ):
            text, roles = tokenizer.piece(token), ["second"] if example.segment_ids[position] % 2 else []
            if example.target_values is not None and position in answers:
                text, roles = f"[{text}→{answers[position]}]", ["masked"]
            elif example.target_values is not None:
                if example.marks[position] & SPECIAL:
                    roles.append("special")
            elif position in turns:
                text, roles = f"[{turns[position]}:{text}]", ["masked"]
            elif position in targets and shown == tokenizer.specials.mask:
                text, roles = f"[{text}]", ["masked"]
            elif position in targets and shown == token:
                text, roles = f"[={text}]", ["kept"]
            elif position in targets:
                text, roles = f"[{text}→{tokenizer.piece(shown)}]", ["replaced"]
            elif example.marks[position] & SPECIAL:
                roles.append("special")
            pieces.append(Piece(printable(text), tuple(roles)))
        if self._entities:
            for link in links_of(example, self._entities):
                text, own_roles = pieces[link.position]
                pieces[link.position] = Piece(printable(f"{text}{link}"), own_roles)
        return pieces

    def _cells(self, example: Example) -> list[Piece]:
        assert example.target_values is not None
        counts = example.target_values[example.target_positions % 2 == 0].tolist()
        pairs = (" ".join(map(self._tokenizer.piece, pair)) for pair in example.tokens.reshape(-1, 2).tolist())
        return [Piece(printable(f"[{pair}→{count:g}]"), ("masked",)) for pair, count in zip(pairs, counts, strict=True)]

    def _answers(self, example: Example) -> dict[int, str]:
        """A task's, by position."""
        if example.target_values is None:
            return {}
        task = self._tasks[example.task]
        names = ["", "start", "end", "start+end"] if task.task == "span" else task.labels
        shown = (names[int(value)] if names else f"{value:g}" for value in example.target_values)
        return {position: one for position, one in zip(example.target_positions.tolist(), shown, strict=True) if one}

    def _facts(self, example: Example) -> dict[str, int]:
        labels = {name: value for name, value in example.labels.items() if value != NO_LABEL}
        return labels | ({"reversed": example.is_reversed} if self._is_permuted else {})


def _order_of(example: Example) -> list[int]:
    """All positions, in the order in which they are revealed."""
    assert example.levels is not None
    return np.argsort(example.levels, kind="stable").tolist()
