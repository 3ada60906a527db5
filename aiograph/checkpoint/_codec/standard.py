"""The types of the standard library and of aiograph itself: each as a tag and a list of parts."""

from __future__ import annotations

import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from aiograph.checkpoint._codec.wire import Refused
from aiograph.types import Command, Interrupt, Overwrite, Send, TimeoutPolicy

SPLIT: dict[type, tuple[int, Callable[[Any], Sequence[Any]]]] = {}
BUILD: dict[int, Callable[..., Any]] = {}
IMMUTABLE: set[type] = set()

_FLAGS = re.ASCII | re.IGNORECASE | re.LOCALE | re.MULTILINE | re.DOTALL | re.UNICODE | re.VERBOSE
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple, deque, Counter, Decimal)
}


def _add(
    tag: int,
    cls: type,
    split: Callable[[Any], Sequence[Any]],
    build: Callable[..., Any] | None = None,
    *,
    mutable: bool = False,
) -> None:
    SPLIT[cls] = tag, split
    BUILD[tag] = build or cls
    if not mutable:
        IMMUTABLE.add(cls)


def _text(value: object) -> list[str]:
    return [str(value)]


def _zone(zone: tzinfo | None) -> tzinfo | None:
    if zone is None or type(zone) in (timezone, ZoneInfo):
        return zone
    offset = zone.utcoffset(None)  # Only a zone with one fixed offset has an answer, such as Pydantic's.
    if offset is None:
        raise Refused(f"has a time zone of type {type(zone).__name__}. Use zoneinfo.ZoneInfo instead")
    return timezone(offset)


def _clock(value: datetime | time) -> list[Any]:
    return [value.hour, value.minute, value.second, value.microsecond, _zone(value.tzinfo), value.fold]


def _zone_key(zone: ZoneInfo) -> list[str]:
    if zone.key is None:
        raise Refused("has a time zone that was read from a file. Use ZoneInfo(name) instead")
    return [zone.key]


def _defaultdict(value: defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    name = getattr(factory, "__name__", "")
    if factory is not None and _FACTORIES.get(name) is not factory:
        raise Refused("is a defaultdict whose factory is not a built-in type. Store dict(value) instead")
    return [name, dict(value)]


_add(16, complex, lambda v: [v.real, v.imag])
_add(17, bytearray, lambda v: [bytes(v)], lambda data: bytearray(memoryview(data)), mutable=True)
_add(18, range, lambda v: [v.start, v.stop, v.step])
_add(19, Decimal, _text)
_add(20, Fraction, lambda v: [v.numerator, v.denominator])
_add(21, UUID, lambda v: [v.bytes], lambda data: UUID(bytes=data))
_add(22, date, lambda v: [v.year, v.month, v.day])
_add(23, time, _clock, lambda *parts: time(*parts[:5], fold=parts[5]))
_add(24, datetime, lambda v: [v.year, v.month, v.day, *_clock(v)], lambda *p: datetime(*p[:8], fold=p[8]))
_add(25, timedelta, lambda v: [v.days, v.seconds, v.microseconds])
_add(26, timezone, lambda v: v.__getinitargs__())
_add(27, ZoneInfo, _zone_key)
_add(28, PurePosixPath, _text)
_add(29, PureWindowsPath, _text)
_add(30, PosixPath, _text)
_add(31, WindowsPath, _text)
_add(32, re.Pattern, lambda v: [v.pattern, v.flags], lambda text, flags: re.compile(text, flags & _FLAGS))
_add(33, ipaddress.IPv4Address, _text)
_add(34, ipaddress.IPv6Address, _text)
_add(35, ipaddress.IPv4Network, _text)
_add(36, ipaddress.IPv6Network, _text)
_add(37, ipaddress.IPv4Interface, _text)
_add(38, ipaddress.IPv6Interface, _text)
_add(39, deque, lambda v: [list(v), v.maxlen], mutable=True)
_add(40, OrderedDict, lambda v: [dict(v.items())], mutable=True)
_add(41, Counter, lambda v: [dict(v)], mutable=True)
_add(
    42, defaultdict, _defaultdict, lambda name, items: defaultdict(_FACTORIES.get(name), items), mutable=True
)
_add(43, SimpleNamespace, lambda v: [vars(v)], lambda items: SimpleNamespace(**items), mutable=True)
_add(44, MappingProxyType, lambda v: [dict(v)], mutable=True)

_add(64, Send, lambda v: [v.node, v.arg, v.timeout], lambda n, a, t: Send(n, a, timeout=t), mutable=True)
_add(65, Overwrite, lambda v: [v.value], mutable=True)
_add(
    66,
    Interrupt,
    lambda v: [v.value, v.id, v.response_schema],
    lambda value, id, schema: Interrupt(value, id, response_schema=schema),
    mutable=True,
)
_add(
    67,
    Command,
    lambda v: [v.graph, v.update, v.resume, v.goto],
    lambda graph, update, resume, goto: Command(graph=graph, update=update, resume=resume, goto=goto),
    mutable=True,
)
_add(
    68,
    TimeoutPolicy,
    lambda v: [v.run_timeout, v.idle_timeout, v.refresh_on],
    lambda run, idle, on: TimeoutPolicy(run_timeout=run, idle_timeout=idle, refresh_on=on),
)
