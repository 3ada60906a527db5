"""What is in memory of one thread's pieces, and what a run remembers of the live values behind them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import msgspec

from aiograph.checkpoint._codec import wire
from aiograph.checkpoint._codec.copies import Copy
from aiograph.checkpoint._codec.watch import Watch
from aiograph.errors import DamagedDataError

_ENTRY_BYTES = 200
SPAN_ITEMS = 64
NESTED_ITEMS = 256
"""A span is not kept over more items than this in spans below it, which would be watched twice."""


class MissingPiece(Exception):
    """Code refers to a piece that is not in memory."""


class Mold(NamedTuple):
    """The blocks of a span, a copier for each of their items, and their size."""

    blocks: list[int]
    copies: list[Copy]
    size: int
    flat: Watch | None
    """The `pattern` of a watch over the items, if it has one."""


class Pieces:
    """Pieces by number and by content. Forgetting one costs a read or a second copy, never correctness."""

    __slots__ = (
        *("codes", "copies", "fresh", "groups", "hints", "last", "leaves", "molds", "numbers", "size"),
        "strings",
    )

    def __init__(self, last: int = 0) -> None:
        self.last = last
        self.codes: dict[int, bytes] = {}
        self.numbers: dict[bytes, int] = {}
        self.strings: dict[int | bytes, Any] = {}
        """Decoded strings, which all loads can share."""
        self.copies: dict[int, tuple[list[Copy] | None, int] | None] = {}
        """For a block that was decoded more than once: how to copy its items, and its size."""
        self.molds: dict[int, Mold] = {}
        """By its first block: how to copy a whole span."""
        self.hints: Sequence[Any] = ()
        """Those under which the classes in `copies` and `molds` were found."""
        self.groups: dict[int, tuple[list[int], list[int]]] = {}
        """By its first number: how a level of an index began, and the pieces that this was grouped into."""
        self.leaves: dict[int, list[int]] = {}
        """For a piece of an index that was decoded: the blocks below it."""
        self.fresh: list[tuple[int, bytes]] = []
        """Those that have yet to be stored."""
        self.size = 0

    def add(self, code: bytes) -> int:
        number = self.numbers.get(code)
        if number is None:
            self.last = number = self.numbers[code] = self.last + 1
            self.codes[number] = code
            self.fresh.append((number, code))
            self.size += len(code) + _ENTRY_BYTES
        return number

    def join(self, blocks: list[int]) -> list[int]:
        """Store a span's blocks again as one, so that a load reads few rows. An edit cuts it up again."""
        if len(blocks) == 1 or not all(map(self.codes.__contains__, blocks)):
            return blocks
        counts, codes = zip(*(wire.split_array(self.codes[number]) for number in blocks), strict=True)
        return [self.add(wire.array_header(sum(counts)) + b"".join(codes))]

    def learn(self, codes: Mapping[int, bytes]) -> None:
        for number, code in codes.items():
            if number not in self.codes:
                self.codes[number] = code
                self.numbers[code] = number
                self.size += len(code) + _ENTRY_BYTES

    def drop(self, numbers: set[int]) -> None:
        """Forget these pieces, and all that was worked out from any."""
        if numbers:
            codes = {number: code for number, code in self.codes.items() if number not in numbers}
            self.fresh = [piece for piece in self.fresh if piece[0] not in numbers]
            self.codes, self.numbers, self.strings, self.copies, self.size = {}, {}, {}, {}, 0
            self.molds, self.groups, self.leaves = {}, {}, {}
            self.learn(codes)


class Span(msgspec.Struct, eq=False):
    """Neighbours in a long collection, and their code: whole blocks, then the start of one."""

    watch: Watch
    blocks: list[int] = []
    closed: bool = False
    items: list[Any] = []
    tail: bytes = b""
    count: int = 0
    """The number of items in `tail`."""
    size: int = 0
    checked: int = -1
    """The memo's moment at which the watch was last found quiet."""

    def is_at(self, items: list[Any], start: int, moment: int) -> bool:
        end = start + len(self.items)
        if end > len(items) or not all(map(is_, items[start:end], self.items)):
            return False
        if self.checked != moment and self.watch.is_quiet():
            self.checked = moment
        return self.checked == moment


def span_key(items: list[Any], start: int) -> tuple[int, ...]:
    return tuple(map(id, items[start : start + 2]))


class Memo:
    """Code by the identity of live values. An entry keeps its values alive, so their ids stay theirs."""

    __slots__ = ("beginnings", "moment", "size", "spans", "strings")

    def __init__(self) -> None:
        self.moment = 0
        """It moves on whenever the program may have changed the values."""
        self.forget()

    def forget(self) -> None:
        self.spans: dict[tuple[int, ...], Span] = {}
        self.strings: dict[int, tuple[str | bytes, bytes]] = {}
        self.beginnings: dict[bytes, tuple[bytes, list[int]]] = {}
        """By its first bytes: a long string up to its last cut, and the pieces of that."""
        self.size = 0

    def extend(self, key: tuple[int, ...], span: Span, items: list[Any], size: int) -> None:
        if span.watch.add(items):
            self.keep(key, span, items, size)

    def keep(self, key: tuple[int, ...], span: Span, items: list[Any], size: int) -> None:
        """`extend`, for items that the span's watch has already."""
        span.items += items
        span.size += size
        span.checked = self.moment
        self.spans[key] = span
        self.size += size + _ENTRY_BYTES * len(items)


def reachable(roots: Iterable[bytes], fetch: Callable[[set[int]], Mapping[int, bytes]]) -> dict[int, bytes]:
    """Every piece that the codes `roots` need, with one `fetch` for each level."""
    found: dict[int, bytes] = {}
    wanted: set[int] = set()

    def note(tag: int, payload: memoryview) -> None:
        if tag == wire.REF:
            wanted.add(int.from_bytes(payload))
        elif tag == wire.PIECES:
            wanted.update(map(abs, wire.unpack(payload)))
        else:
            scan(payload)

    scan = msgspec.msgpack.Decoder(ext_hook=note).decode
    while True:
        for code in roots:
            # Past a long array's header, a code without a byte of either value has neither tag.
            items = code[3:] if code.startswith(b"\xdc") else code
            if wire.REF in items or wire.PIECES in items:
                try:
                    scan(code)
                except (msgspec.DecodeError, TypeError, ValueError, RecursionError, MemoryError) as error:
                    raise DamagedDataError(f"A stored value cannot be read: {error!r}.") from None
        missing = wanted.difference(found)
        if not missing:
            return found
        wanted.clear()
        level = fetch(missing)
        if len(level) < len(missing):
            raise DamagedDataError(f"A stored value's piece {min(missing - level.keys())} is missing.")
        found.update(level)
        roots = level.values()
