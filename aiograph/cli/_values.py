"""JSON that the user gives: in an argument, in a file or on standard input."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiograph._suggest import suggest
from aiograph.cli._exits import CommandError
from aiograph.constants import START
from aiograph.limits import Budget

if TYPE_CHECKING:
    from aiograph.cli._loading import Graph


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError`, also for a key that an object has twice, since one value would be lost."""
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def read_json(flag: str, given: str) -> Any:
    data: str | bytes
    if given == "-":
        place, data = "Standard input", sys.stdin.buffer.read()
    elif os.path.exists(given):
        try:
            place, data = given, Path(given).read_bytes()
        except OSError as error:
            raise CommandError(f"Cannot read {given}: {error.strerror}.") from None
    else:
        place, data = "", given
    try:
        return parse_json(data)
    except UnicodeError:
        raise CommandError(f"{place} is not Unicode text. Save it as UTF-8.") from None
    except ValueError as error:
        if place:
            raise CommandError(f"{place} is not JSON: {error}. Correct that.") from None
        raise CommandError(
            f'{flag} is neither a file nor JSON: {error}. Write it like {flag} \'{{"key": "value"}}\'.'
        ) from None


def read_answer(text: str) -> Any:
    """JSON if it is JSON, and otherwise the text itself."""
    try:
        return text if text.strip() in ("NaN", "Infinity", "-Infinity") else parse_json(text)
    except ValueError:
        return text


def read_call(graph: Graph, config: str | None, context: str | None) -> tuple[dict[str, Any], Any]:
    """The config and the context of a call, checked before anything runs."""
    from aiograph._facade import merge_configs, parse_options, plan_of

    given = {} if config is None else read_json("--config", config)
    options = {"context": None if context is None else read_json("--context", context)}
    try:
        merged = dict(merge_configs(given))
    except (TypeError, ValueError) as error:
        raise CommandError(f"--config: {error}") from None
    try:
        return merged, parse_options(plan_of(graph), options).context
    except (TypeError, ValueError) as error:
        raise CommandError(f"--context does not fit the graph's context_schema: {error}") from None


def read_budget(given: Sequence[str] | None) -> Budget | None:
    amounts: dict[str, float] = {}
    for text in given or ():
        key, _, amount = map(str.strip, text.rpartition("="))
        key = key or "total_tokens"
        if not re.fullmatch(r"(\d+(_\d+)*|[1-9]\d{0,2}(,\d{3})+|(?=\.\d))(\.\d+)?([eE]\d{1,2})?", amount):
            raise CommandError(f"--budget takes an amount such as 30000 or cost=2.50, not {text!r}.")
        if key in amounts:
            raise CommandError(f"--budget is given twice for {key}. Keep one.")
        amounts[key] = float(amount.replace(",", ""))
    return Budget(**amounts) if amounts else None


def input_keys(graph: Graph) -> list[str] | None:
    """The keys that the graph's input may have, or `None` if it does not declare any."""
    from aiograph._facade import plan_of

    plan = plan_of(graph)
    if plan.entry.name != START or plan.schema.is_root:
        return None
    aliases = (alias for alias, key in plan.schema.aliases.items() if key in plan.input_keys)
    return [*(key for key in plan.schema.keys if key in plan.input_keys), *aliases]


def check_keys(flag: str, value: Any, keys: Collection[str] | None) -> None:
    """The engine would drop a misspelt key with a warning, and run without it."""
    if keys is None:
        return
    if not isinstance(value, dict):
        raise CommandError(f"{flag} must be a JSON object. The graph's keys are: {', '.join(keys)}.")
    for key in value:
        if key not in keys:
            raise CommandError(f"{flag} has the key {key!r}, which the graph lacks. {suggest(key, keys)}")


def check_limit(limit: int | None) -> None:
    if limit is not None and not 0 < limit < 2**31:
        raise CommandError(f"--limit is from 1 to 2 billion, not {limit}.")
