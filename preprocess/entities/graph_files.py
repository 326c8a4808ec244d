"""Reading a knowledge graph's triples, and its entities' names."""

import csv
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from pipeline.errors import InputError
from preprocess.text_lines import decoded, numbered_lines
from preprocess.units.list_file import unquoted

# What a header may call each column of the triples.
_TITLES = (
    {"head", "subject", "source", "h", "s"},
    {"relation", "predicate", "property", "rel", "r", "p"},
    {"tail", "object", "target", "t", "o"},
)
_LINES_TO_SNIFF = 100
_TRIPLE = "Write a head, a relation and a tail on each line, with tabs between them."


@dataclass(frozen=True)
class Graph:
    entities: list[str]  # sorted, so that the order of the file's lines does not matter
    relations: list[str]
    triples: np.ndarray  # [triples, 3] int32, distinct: head, relation, tail


def read_triples(path: str) -> Iterator[tuple[str, str, str]]:
    order, is_first = [0, 1, 2], True
    for number, cells in _rows(path):
        cells = cells[:3] if cells[3:] == ["."] else cells  # as in N-Triples
        if len(cells) != 3 or not all(cells):
            found = "a cell is empty" if len(cells) == 3 else f"a triple has 3 cells, not {len(cells)}"
            raise InputError(f"{path}, line {number}: {found}. {_TRIPLE}")
        titled = [at for titles in _TITLES for at in range(3) if cells[at].lower() in titles] if is_first else []
        if sorted(titled) == [0, 1, 2]:
            order = titled
        else:
            yield cells[order[0]], cells[order[1]], cells[order[2]]
        is_first = False


def read_graph(path: str) -> Graph:
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    numbers = array("i")
    for triple in read_triples(path):
        for name, known in zip(triple, (entities, relations, entities), strict=True):
            numbers.append(known.setdefault(name, len(known)))
    if len(entities) < 2:
        raise InputError(f"{path} holds no triple of two entities. {_TRIPLE}")
    if 2 * len(relations.keys() & entities.keys()) > len(relations) > len(np.unique(numbers[2::3])):
        raise InputError(
            f"{path} seems to have entities in its second column and relations in its third. "
            "Swap the two, or begin the file with the header `head`, `tail`, `relation`."
        )
    heads, middles, tails = np.frombuffer(numbers, np.int32).reshape(-1, 3).T
    entity_rows, relation_rows = _sorted_rows(entities), _sorted_rows(relations)
    triples = np.column_stack([entity_rows[heads], relation_rows[middles], entity_rows[tails]])
    return Graph(sorted(entities), sorted(relations), np.unique(triples, axis=0))


def _sorted_rows(numbered: dict[str, int]) -> np.ndarray:
    return np.argsort([numbered[name] for name in sorted(numbered)]).astype(np.int32)


def read_names(path: str) -> Iterator[tuple[str, str]]:
    """Each name, after its entity's id. A header passes for an entity that the graph lacks."""
    is_empty = True
    for number, (entity, *names) in _rows(path, by_spaces=False):
        if not (entity and any(names)):
            raise InputError(
                f"{path}, line {number}: {'no name follows the id' if entity else 'the id is missing'}. "
                "Write an entity's id and then its names on each line, with tabs between them."
            )
        is_empty = False
        yield from ((entity, name) for name in names if name)
    if is_empty:
        raise InputError(f"{path} holds no names. Write an entity's id, a tab and its name on each line.")


def _rows(path: str, by_spaces: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each line's cells, without empty ones at its end. The first lines show what divides them."""
    lines = ((number, decoded(line, path, number)) for number, line in numbered_lines(path))
    lines = (line for line in lines if not re.match(r"#( |$)|sep=.$", line[1]))
    head = list(islice(lines, _LINES_TO_SNIFF))
    divider = next((one for one in "\t;,|" if 2 * sum(one in line for _, line in head) > len(head)), None)
    for number, line in chain(head, lines):
        if divider == "\t":  # Quotes are mostly part of a name here, and need not be balanced.
            cells = [unquoted(cell.strip()) for cell in line.split("\t")]
        elif divider:
            cells = _quoted_cells(line, divider, f"{path}, line {number}")
        else:
            cells = line.split() if by_spaces else [line]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _quoted_cells(line: str, divider: str, place: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=divider, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise InputError(f"{place}: it is not valid CSV ({error}). Mend it, or put tabs between the cells.") from None
    return [cell.strip() for cell in cells]
