"""Code to values. Nothing that a call gives is shared with another, apart from what cannot change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from sys import getsizeof
from typing import Any

import msgspec
from msgspec.msgpack import Ext
from msgspec.structs import replace

from aiograph.checkpoint._codec import objects, standard, wire
from aiograph.checkpoint._codec.pieces import (
    SEGMENT_ITEMS,
    Memo,
    MissingPiece,
    Pieces,
    Segment,
    check_size,
    segment_key,
)
from aiograph.checkpoint._codec.watch import ATOMS, Watch
from aiograph.errors import DamagedDataError, StorageError, UnknownClassError

_COLLECTIONS = {wire.TUPLE: tuple, wire.SET: set, wire.FROZENSET: frozenset}
_LARGEST_BLOCK = 650
_MOST_BLOCKS = wire.MAX_SIZE // 64
_TRUSTED_BYTES = 2**18
_long = msgspec.msgpack.Decoder(tuple[Ext, msgspec.Raw]).decode


class _Shape(msgspec.Struct):
    build: objects.Build
    stand_in: objects.Build
    is_all_stored: bool


class Decoder:
    """Not thread-safe. With a `memo`, it notes which code each long value came from, for an encoder."""

    def __init__(
        self, pieces: Pieces, hints: Sequence[Any] = (), lenient: bool = False, memo: Memo | None = None
    ) -> None:
        self._hints = hints
        self._pieces, self._strings, self._lenient, self._memo = pieces, pieces.strings, lenient, memo
        self._shapes: dict[int | bytes, _Shape] = {}
        self._seen: set[int] = set()
        self._flat: dict[int, list[dict[Any, Any]] | None] = {}
        """For a block that came twice: its items, if they are dicts with nothing inside that can change."""
        self._size = self._depth = self._noted = 0
        """Bytes decoded; long collections that are being decoded; and those that were noted."""
        self._single_use = 0
        """How many objects were built that have more than their stored parts. No other load may get them."""
        if memo is not None and not self._has_same_classes():
            pieces.builds.clear()
            pieces.drop_spares([*pieces.spares])

    def _has_same_classes(self) -> bool:
        """Whether the spares are of today's classes. A program may define one anew, as a notebook does."""
        try:
            return all(self._shape(code).build is build for code, build in self._pieces.builds.items())
        except UnknownClassError:
            return False

    def decode(self, code: bytes | msgspec.Raw) -> Any:
        """Raises `MissingPiece`, `UnknownClassError` or `DamagedDataError`."""
        self._decode = msgspec.msgpack.Decoder(ext_hook=self._tagged).decode
        self._code, self._left, self._checks = code, _TRUSTED_BYTES, 0
        try:
            return self._decode(code)
        except StorageError:
            raise
        except Exception as error:
            raise DamagedDataError(f"A stored value cannot be decoded: {error!r}.") from error
        finally:  # It refers back to this object, which would keep a run's values until a collection.
            del self._decode

    def _piece(self, number: int) -> bytes:
        code = self._pieces.codes.get(number)
        if code is None:
            raise MissingPiece(f"piece {number} is missing")
        self._size += len(code)
        self._left -= len(code)
        if self._left < 0:
            self._allow_more()
        return code

    def _allow_more(self) -> None:
        """A value that takes more bytes than all pieces have repeats some, so it is measured first."""
        codes, self._checks = self._pieces.codes, self._checks + 1
        if self._checks > 1:
            check_size(bytes(self._code), codes)
        self._left = sum(map(len, codes.values())) if self._checks == 1 else 2**63

    def _tagged(self, tag: int, payload: memoryview) -> Any:
        if tag == wire.REF:
            number = int.from_bytes(payload)
            if value := self._strings.get(number):
                self._size += len(value)
                return value
            if value := self._shapes.get(number):
                return value
            value = self._decode(self._piece(number))
            if type(value) is _Shape:
                self._shapes[number] = value
            elif type(value) is str and len(value) < 2048:
                self._strings[number] = value
                self._pieces.size += getsizeof(value)
            return value
        if tag == wire.OBJECT:
            parts = self._decode(payload)
            shape = parts.pop()
            self._single_use += not shape.is_all_stored
            try:
                value = shape.build(parts)
            except UnknownClassError:
                if not self._lenient:
                    raise
                return shape.stand_in(parts)
            if self._pieces.trusts and objects.lacks_id(value):
                self._pieces.trusts = False
            return value
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self._decode(payload))
        if tag in standard.BUILD:
            return standard.BUILD[tag](*self._decode(payload))
        match tag:
            case wire.LIST:
                return self._blocks(payload)
            case wire.DICT:
                items = iter(self._blocks(payload))
                return dict(zip(items, items, strict=True))
            case wire.TEXT | wire.BYTES:
                return self._string(tag, payload)
            case wire.NUMBERS:
                count, body = self._decode(payload)
                return wire.unpack(wire.array_header(count) + body)
            case wire.BIG_INT:
                return int.from_bytes(memoryview(self._decode(payload)), signed=True)
            case wire.CLASS:
                shape = self._shape(code := bytes(payload))
                if self._memo is not None and shape.is_all_stored:
                    self._pieces.builds[code] = shape.build
                return shape
        raise ValueError(f"unknown tag {tag}")

    def _shape(self, code: bytes) -> _Shape:
        if code not in self._shapes:
            kind, spelling, names, given, stand_in = _described(code)
            build, is_all_stored = stand_in, False
            try:
                build, is_all_stored = objects.builder(kind, spelling, names, given, self._hints)
            except UnknownClassError:
                if not self._lenient:
                    raise
            self._shapes[code] = _Shape(build, stand_in, is_all_stored)
        return self._shapes[code]

    def _leaves(self, index: Ext) -> list[int]:
        leaves: list[int] = []
        known = self._pieces.leaves
        for number in wire.unpack(index.data):
            if number > 0:
                leaves.append(number)
                continue
            if number not in known:
                known[number] = self._leaves(wire.unpack(self._piece(-number)))
                self._pieces.size += 8 * len(known[number])
            leaves += known[number]
            if len(leaves) > _MOST_BLOCKS:
                raise ValueError("it has too many parts")
        return leaves

    def _string(self, tag: int, payload: memoryview) -> str | bytes:
        code = wire.tagged(tag, bytes(payload))
        value: str | bytes | None = self._strings.get(code)
        if value is None:
            index, tail = _long(payload)
            chunks = [wire.unpack(self._piece(number)) for number in self._leaves(index)]
            value = data = b"".join([*chunks, wire.unpack(tail)])
            if tag == wire.TEXT:
                value = self._strings[code] = data.decode("utf-8", "surrogatepass")
                self._pieces.size += getsizeof(value)
        else:
            self._size += len(value)
        if self._memo is not None:
            self._memo.strings[id(value)] = value, code
        return value

    def _blocks(self, payload: memoryview) -> list[Any]:
        index, tail = _long(payload)
        blocks, memo = self._leaves(index), self._memo
        if memo is None:
            return [*chain.from_iterable(map(self._block, blocks)), *self._decode(tail)]
        # A small collection inside an item is watched with that item.
        if self._depth and len(blocks) <= 4 and not any(map(self._is_joined, blocks)):
            return [*chain.from_iterable(map(self._decode, (*map(self._piece, blocks), tail)))]
        self._depth += 1
        items: list[Any] = []
        at, rest, is_closed = 0, bytes(tail), True
        while is_closed:
            if at < len(blocks) and (segment := self._pieces.closed_spare(blocks, at, memo.in_use)):
                self._size, is_watched = self._size + segment.size, True
            else:
                segment, is_watched = self._segment(blocks, at, rest, memo)
            if segment.is_trusted:
                memo.in_use.add(id(segment))
            at, start, is_closed = at + len(segment.blocks), len(items), segment.closed
            items += segment.items
            if is_watched and segment.items:
                if not is_closed:  # An encoder adds to it.
                    watch = Watch(depth=segment.watch.depth, older=segment.watch)
                    segment = replace(segment, watch=watch, items=segment.items[:], blocks=segment.blocks[:])
                memo.segments[segment_key(items, start)], segment.checked = segment, memo.moment
                memo.size += segment.size + 200 * len(segment.items)
        self._depth, self._noted = self._depth - 1, self._noted + 1
        return items

    def _block(self, number: int) -> Iterable[Any]:
        """The snapshots of a history have most blocks in common, and copying is quicker than decoding."""
        code = self._piece(number)
        if flat := self._flat.get(number):
            return map(dict.copy, flat)
        items: list[Any] = self._decode(code)
        if number in self._seen and number not in self._flat:
            self._flat[number] = [*map(dict.copy, items)] if _are_flat(items) else None
        self._seen.add(number)
        return items

    def _segment(self, blocks: list[int], at: int, tail: bytes, memo: Memo) -> tuple[Segment, bool]:
        """The items of the next few blocks, and whether they are watched. A spare saves decoding them."""
        spare = self._pieces.take_spare(blocks, at, tail, memo.in_use)
        segment = spare[0] if spare else Segment(Watch())
        self._size += segment.size
        size, noted, single_use = self._size, self._noted, self._single_use
        new: list[Any] = []
        for place in range(at + len(segment.blocks), len(blocks) + 1):
            number = blocks[place] if place < len(blocks) else 0
            is_full = len(segment.items) + len(new) >= SEGMENT_ITEMS
            is_start = self._is_joined(number) or number in self._pieces.spares
            segment.closed = bool(segment.blocks) and not segment.count and (is_full or is_start)
            if segment.closed:
                break
            count, code = wire.split_array(self._piece(number) if number else tail)
            new += self._decode(wire.array_header(count - segment.count) + code[len(segment.tail) :])
            segment.count, segment.tail = (0, b"") if number else (count, code)
            segment.blocks += [number] if number else []
        if new or not spare:
            if noted != self._noted:  # An item has a long collection inside, with segments of its own.
                segment.items += new
            if (
                noted != self._noted
                or not new
                or not segment.add(new, self._size - size, self._pieces.trusts)
            ):
                return segment, False
            if single_use != self._single_use:
                return segment, True
            del new  # Only the segment may refer to the items when their references are counted.
            spare = segment, segment.watch.references(), segment.weight()
        self._pieces.keep_spare(spare)
        return segment, True

    def _is_joined(self, number: int) -> bool:
        """Such a block is a segment by itself, so that a change beside it does not cut it up."""
        return len(self._pieces.codes.get(number, b"")) > _LARGEST_BLOCK


def _are_flat(items: list[Any]) -> bool:
    parts = chain(chain.from_iterable(items), chain.from_iterable(map(dict.values, items)))
    return {dict}.issuperset(map(type, items)) and ATOMS.issuperset(map(type, parts))


@lru_cache(maxsize=1024)
def _described(code: bytes) -> tuple[str, Any, tuple[str, ...], tuple[str, ...], objects.Build]:
    """What a shape's code says. Its class is looked up for each load, since a program may define it anew."""
    kind, spelling, names, given = wire.unpack(code)
    if not all(type(name) is str for name in (*names, *given)):
        raise TypeError("a field's name is no string")
    return kind, spelling, tuple(names), tuple(given), objects.placeholder(spelling, names)


def loads(code: bytes, hints: Sequence[Any] = (), lenient: bool = False) -> Any:
    """The value of a code that is whole in itself."""
    return Decoder(Pieces(), hints, lenient).decode(code)
