"""Applying `corpus.where` to a record's fields, with the same result whatever the file's format.

A table has only text, so in every format, text that spells a number is that number, and empty text is null. As in SQL,
a comparison with null is neither true nor false.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.config.conditions import (
    NUMERAL,
    Comparison,
    Condition,
    Value,
    comparisons_in,
    kind_of,
    number_of,
    parse_condition,
)
from pipeline.io.nested import parse_json
from preprocess.corpus.document import CorpusForm
from preprocess.readers.cursor import Cursor
from preprocess.readers.files import escape_undecodable
from preprocess.readers.names import match_name
from preprocess.readers.records import MalformedRecord, Skipped, show

NOT_SELECTED = "not_selected"
# It stands for any record that is left out. Its text gives it a size, which bounds how many an unpacked chunk holds.
_LEFT_OUT = Skipped(0, "", b"left out by `where`", NOT_SELECTED)
_FIRST_SHOWN, _THEN_ONE_IN, _EXCERPT_SIZE = 20, 1000, 2000
MISSING = object()

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+", re.ASCII)  # 1,234 may be over a thousand.
_NOT_FINITE = re.compile(r"(?i)nan|[-+]?inf(inity)?")

Test = Callable[[dict[str, Any]], bool | None]


class Selection:
    """The test of a source's `where`, with the fields that it reads."""

    def __init__(self, where: str) -> None:
        condition = parse_condition(where)
        comparisons = list(comparisons_in(condition))
        self.fields = list(dict.fromkeys(one.field for one in comparisons))
        self.nullable = {one.field for one in comparisons if one.operator == "is null"}
        self._test = _test_of(condition)

    def keeps(self, record: dict[str, Any]) -> bool:
        """Whether the condition is true of a record. Raises MalformedRecord if a field has the wrong type."""
        return bool(self._test(record))


selection_of = lru_cache(64)(Selection)


def left_out(record: dict[str, Any], number: int, cursor: Cursor[CorpusForm], position: int | str) -> Skipped:
    """What stands for a piece's `number`-th record that is left out. A few have their id as the cause, and their text.

    The run's sample of dropped documents is drawn from those, so that the others cost nothing.
    """
    if number >= _FIRST_SHOWN and number % _THEN_ONE_IN:
        return _LEFT_OUT
    given, text = record.get("id"), value_at(record, cursor.form.field or "text")
    name = str(given) if isinstance(given, (str, int)) and given != "" else f"{cursor.label}@{position}"
    text = text[:_EXCERPT_SIZE] if isinstance(text, str) else show(record, _EXCERPT_SIZE)
    return Skipped(0, escape_undecodable(name), escape_undecodable(text).encode(), NOT_SELECTED)


def value_at(record: dict[str, Any], field: str) -> Any:
    """A field's value, or MISSING. A dotted name reaches into an object, even one that is written as JSON text."""
    if name := field if field in record else match_name(field, record):
        return record[name]
    outer, dot, inner = field.partition(".")
    nested = value_at(record, outer) if dot else None
    if isinstance(nested, str) and nested.startswith("{"):
        with suppress(ValueError):
            nested = parse_json(nested.encode(errors="replace"))
    return value_at(nested, inner) if isinstance(nested, dict) else MISSING


def _test_of(condition: Condition) -> Test:
    if isinstance(condition, Comparison):
        return _comparing(condition)
    tests, decisive = list(map(_test_of, condition.parts)), condition.operator == "or"
    if condition.operator == "not":
        return lambda record: None if (result := tests[0](record)) is None else not result

    def joined(record: dict[str, Any]) -> bool | None:
        results = [test(record) for test in tests]  # All of them, so that no part hides a wrong type in another.
        return decisive if decisive in results else None if None in results else not decisive

    return joined


def _comparing(comparison: Comparison) -> Test:
    field, values = comparison.field, comparison.values
    if comparison.operator == "is null":
        return lambda record: _present(value_at(record, field)) is None
    first, order = min(values), _ORDERS.get(comparison.operator)
    convert = _as_truth if isinstance(first, bool) else _as_text if isinstance(first, str) else _as_number
    # A float32 column holds 0.9 as 0.89999998, which must still pass `>= 0.9`.
    rounded = {float(np.float32(one)): one for one in values if isinstance(one, float) and not one.is_integer()}

    def test(record: dict[str, Any]) -> bool | None:
        if (found := _present(value_at(record, field))) is None:
            return None
        if (value := convert(found)) is None:
            raise MalformedRecord(
                f"`{field}` is {show(found)}, but `where` compares it with {kind_of(first)}. "
                "Fix the condition or the record."
            )
        if isinstance(value, float):
            if math.isnan(value):
                return None
            value = value if value in values else rounded.get(value, value)
        return order(value, first) if order else value in values

    return test


def _present(value: Any) -> Any:
    return (value.strip() or None) if isinstance(value, str) else None if value is MISSING else value


def _as_truth(value: Any) -> Value | None:
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


def _as_text(value: Any) -> Value | None:
    return value if isinstance(value, str) else value.isoformat() if isinstance(value, date) else None


def _as_number(value: Any) -> Value | None:
    if not isinstance(value, str):
        return value if type(value) in (int, float) else number_of(str(value)) if isinstance(value, Decimal) else None
    value = value.replace("−", "-")
    if NUMERAL.fullmatch(value) or _DECIMAL_COMMA.fullmatch(value):
        return number_of(value.replace(",", "."))
    return float(value) if _NOT_FINITE.fullmatch(value) else None
