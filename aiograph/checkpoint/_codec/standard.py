"""The types of the standard library and of aiograph itself: each as a tag and a list of parts."""

from __future__ import annotations

import builtins
import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import partial
from operator import index
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from types import CodeType, FunctionType, MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from aiograph.checkpoint._codec.wire import Refused
from aiograph.types import Command, Interrupt, Overwrite, Send, TimeoutPolicy, Wait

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


def portable_zone(zone: tzinfo | None, when: datetime | None) -> tzinfo | None:
    """Python's own equal of another library's time zone, or else the offset that it has at `when`."""
    if zone is None or type(zone) in (timezone, ZoneInfo):
        return zone
    # A subclass of ZoneInfo has `key` and pytz has `zone`. Only its repr names the file of a dateutil zone.
    file = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", repr(zone))
    with suppress(TypeError, ValueError, KeyError, OSError):
        named = ZoneInfo(
            getattr(zone, "key", None) or getattr(zone, "zone", None) or (file[1] if file else "")
        )
        if when is None or named.utcoffset(when) == when.utcoffset():
            return named
    if (offset := zone.utcoffset(None) if when is None else when.utcoffset()) is None:
        raise Refused(f"has a time zone of type {type(zone).__name__}. Use zoneinfo.ZoneInfo instead")
    return timezone(offset)


def _clock(value: datetime | time) -> list[Any]:
    zone = portable_zone(value.tzinfo, value if isinstance(value, datetime) else None)
    return [value.hour, value.minute, value.second, value.microsecond, zone, value.fold]


def _zone_key(zone: ZoneInfo) -> list[str]:
    if zone.key is None:
        raise Refused("has a time zone that was read from a file. Use ZoneInfo(name) instead")
    return [zone.key]


class _Copies:
    """The factory of a loaded `defaultdict`, where the original's gave an equal value each time."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def __call__(self) -> Any:
        return deepcopy(self.default)


def _is_constant(factory: Any) -> bool:
    """Whether all that it does is to put literals and built-in containers together."""
    if isinstance(factory, partial):
        arguments = factory.func, *factory.args
        return not factory.keywords and all(map(_is_constant, arguments))
    if isinstance(factory, FunctionType):
        codes = [factory.__code__]
        for code in codes:
            codes += (constant for constant in code.co_consts if isinstance(constant, CodeType))
        scope = vars(builtins) | factory.__globals__
        used = [scope.get(name) for code in codes for name in code.co_names]
        takes_nothing = not (factory.__closure__ or factory.__code__.co_argcount)
        return takes_nothing and all(isinstance(each, type) and _is_constant(each) for each in used)
    return isinstance(factory, _Copies) or factory in (defaultdict, OrderedDict, *_FACTORIES.values())


def _defaultdict(value: defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    name = getattr(factory, "__name__", "")
    if factory is None or _FACTORIES.get(name) is factory:
        return [name, dict(value)]
    if not _is_constant(factory):
        raise Refused("is a defaultdict whose factory may give another value each time. Store dict(value)")
    return ["", dict(value), factory()]


def _build_defaultdict(name: str, items: dict[Any, Any], *default: Any) -> defaultdict[Any, Any]:
    return defaultdict(_Copies(*default) if default else _FACTORIES.get(name), items)


def _build_wait(value: Any, id: str, schema: Any, kind: Any, deadline: datetime | None) -> Wait[Any]:
    is_named = kind in ("question", "pause") or (kind == "event" and isinstance(value, str))
    if not is_named or not isinstance(deadline, datetime | None):
        raise ValueError("it is no wait")
    return Wait(value, id, response_schema=schema, kind=kind, deadline=deadline)


_add(16, complex, lambda v: [v.real, v.imag])
_add(17, bytearray, lambda v: [bytes(v)], lambda data: bytearray(memoryview(data)), mutable=True)
_add(18, range, lambda v: [v.start, v.stop, v.step])
_add(19, Decimal, _text)
_add(20, Fraction, lambda v: [v.numerator, v.denominator], lambda top, bottom: Fraction(top, index(bottom)))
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
_add(42, defaultdict, _defaultdict, _build_defaultdict, mutable=True)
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
_add(69, Wait, lambda v: [v.value, v.id, v.response_schema, v.kind, v.deadline], _build_wait, mutable=True)
