"""A cell's text as the type that the graph declares for its key."""

from __future__ import annotations

import json
import re
from collections import abc
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

import msgspec

from aiograph._facade import fields_of, unwrap
from aiograph.cli._batch.dates import DateOrder, read_moment
from aiograph.cli._values import parse_json, read_answer

_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_SPACES = "[ '\u2019\u00a0\u202f]"
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:\d+|[1-9]\d{{0,2}}(?:(?:\{other}|{_SPACES})\d{{3}})+|(?=\{mark}\d))"
        rf"(?:\{mark}\d*)?(?:[eE][-+]?\d{{1,3}})?"
    )
    for mark, other in (".,", ",.")
}


_MOMENTS = (date, datetime, time)
_STRICT = (int, float, bool, Decimal, NoneType, *_MOMENTS)
"""A JSON value under a key of only these types must be readable as one of them."""


class Habits(NamedTuple):
    """How a file writes what could be read in two ways, as far as the user has said."""

    decimal: str | None = None
    date_order: DateOrder | None = None


def _kinds(hint: Any) -> list[Any]:
    kind = unwrap(hint)[0]
    return [unwrap(each)[0] for each in get_args(kind)] if get_origin(kind) in (Union, UnionType) else [kind]


def is_scalar(hint: Any) -> bool:
    """Whether a key takes only numbers or truth values."""
    return all(kind in (int, float, bool, NoneType) for kind in _kinds(hint))


def read_value(key: str, value: Any, hint: Any, habits: Habits) -> dict[str, Any]:
    """`read_cell` for a JSON value, so that a key gets the same type from both kinds of file."""
    kinds = _kinds(hint)
    if type(value) in (*kinds, list, dict) or Any in kinds or object in kinds:
        return {key: value}
    text = "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)
    if text == "NaN" and not isinstance(value, str):  # How pandas writes an empty cell.
        text = ""
    if type(value) in (int, float):
        habits, exact = (
            habits._replace(decimal="."),
            [kind for kind in kinds if kind in (int, float, Decimal)],
        )
        hint = exact[0] if len(exact) == 1 and str in kinds else hint
    try:
        return read_cell(key, text, hint, habits, ",")
    except ValueError:
        if all(kind in _STRICT for kind in kinds):
            raise
        return {key: value}  # The graph's schema may know how to read it.


def read_cell(key: str, text: str, hint: Any, habits: Habits, delimiter: str) -> dict[str, Any]:
    """The key with its value, or nothing for an empty cell. A `ValueError` says what the cell is not."""
    kinds = _kinds(hint)
    if not text:
        return {key: None} if NoneType in kinds else {key: ""} if str in kinds else {}
    if str in kinds or Any in kinds or object in kinds:
        return {key: text}
    errors = []
    for kind in kinds:
        try:
            if kind is not NoneType:
                return {key: _read(key, text, kind, habits, delimiter)}
        except ValueError as error:
            errors.append(error)
    raise errors[0] if errors else ValueError("must be empty")


def _read(key: str, text: str, kind: Any, habits: Habits, delimiter: str) -> Any:
    if kind is bool:
        if text.lower() not in _TRUTH:
            raise ValueError("is neither true nor false")
        return _TRUTH[text.lower()]
    if kind in (int, float, Decimal):
        return kind(_number(text.replace("\u2212", "-"), kind is int, habits.decimal, delimiter))
    if kind in _MOMENTS:
        with suppress(msgspec.ValidationError):  # ISO 8601.
            return msgspec.convert(text, kind)
        return read_moment(text, kind, habits.date_order)
    container = get_origin(kind) or kind
    if isinstance(container, type) and not issubclass(container, str | bytes):
        if key == "messages" and not isinstance(read_answer(text), list | dict):
            return [{"role": "user", "content": text}]
        if issubclass(container, abc.Collection) or (text.startswith("{") and fields_of(container)):
            try:
                value = parse_json(text)
            except ValueError:
                value = None
            if not isinstance(value, dict if text.startswith("{") else list):
                raise ValueError('is not a JSON array or object, such as ["a", "b"]')
            return value
    try:
        return msgspec.convert(text, kind, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise ValueError(f"does not fit its type: {error}") from None


def _number(text: str, whole: bool, decimal: str | None, delimiter: str) -> Decimal:
    readings = {}
    for mark in decimal or ".,":
        if _NUMBER[mark].fullmatch(text):
            readings[mark] = Decimal(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    if delimiter != ";" and "." in readings and "," not in text:
        readings.pop(",", None)  # Where commas are decimal marks, semicolons separate cells.
    numbers = {number for number in readings.values() if not whole or number == number.to_integral_value()}
    if len(numbers) > 1:
        raise ValueError("could have a decimal mark or a thousands mark. Pass --decimal . or --decimal ,")
    if not numbers:
        raise ValueError("is not a whole number" if whole else "is not a number")
    return numbers.pop()
