"""Code to values. Each call gives new objects, apart from strings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import call
from sys import getsizeof
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from aiograph.checkpoint._codec import objects, standard, wire
from aiograph.checkpoint._codec.copies import Copy, copiers, weight
from aiograph.checkpoint._codec.pieces import (
    NESTED_ITEMS,
    SPAN_ITEMS,
    Memo,
    MissingPiece,
    Mold,
    Pieces,
    Span,
    span_key,
)
from aiograph.checkpoint._codec.watch import Watch
from aiograph.errors import DamagedDataError, StorageError, UnknownClassError

_COLLECTIONS = {wire.TUPLE: tuple, wire.SET: set, wire.FROZENSET: frozenset}
_LARGEST_BLOCK = 650
_MOLD_BYTES = 256
_long = msgspec.msgpack.Decoder(tuple[Ext, msgspec.Raw]).decode


class _Shape:
    __slots__ = ("build", "stand_in")

    def __init__(self, build: objects.Build, stand_in: objects.Build) -> None:
        self.build = build
        self.stand_in = stand_in


class Decoder:
    """Not thread-safe. With a `memo`, it notes which code each long value came from, for an encoder."""

    def __init__(
        self, pieces: Pieces, hints: Sequence[Any] = (), lenient: bool = False, memo: Memo | None = None
    ) -> None:
        self._pieces = pieces
        self._strings = pieces.strings
        self._hints = hints
        if pieces.hints is not hints:
            pieces.hints, pieces.copies, pieces.molds = hints, {}, {}
        self._lenient = lenient
        self._memo = memo
        self._shapes: dict[int | bytes, _Shape] = {}
        self._covered = 0
        self.size = 0

    def decode(self, code: bytes | msgspec.Raw) -> Any:
        """Raises `MissingPiece`, `UnknownClassError` or `DamagedDataError`."""
        self._decode = msgspec.msgpack.Decoder(ext_hook=self._tagged).decode
        try:
            return self._decode(code)
        except (StorageError, MissingPiece):
            raise
        except Exception as error:
            raise DamagedDataError(f"A stored value cannot be decoded: {error!r}.") from error
        finally:
            del (
                self._decode
            )  # It refers back to this object, which would keep a run's values until a collection.

    def _piece(self, number: int) -> bytes:
        code = self._pieces.codes.get(number)
        if code is None:
            raise MissingPiece(f"piece {number} is missing")
        self.size += len(code)
        return code

    def _tagged(self, tag: int, payload: memoryview) -> Any:
        if tag == wire.REF:
            number = int.from_bytes(payload)
            if value := self._strings.get(number):
                self.size += len(value)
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
            try:
                return shape.build(parts)
            except UnknownClassError:
                if not self._lenient:
                    raise
                return shape.stand_in(parts)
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
                return self._shape(bytes(payload))
        raise ValueError(f"unknown tag {tag}")

    def _shape(self, code: bytes) -> _Shape:
        if code not in self._shapes:
            kind, spelling, names, given = wire.unpack(code)
            build = stand_in = objects.placeholder(spelling, names)
            try:
                build = objects.builder(kind, spelling, names, given, self._hints)
            except UnknownClassError:
                if not self._lenient:
                    raise
            self._shapes[code] = _Shape(build, stand_in)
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
            self.size += len(value)
        if self._memo is not None:
            self._memo.strings[id(value)] = value, code
        return value

    def _block(self, number: int) -> Iterable[Any]:
        known = self._pieces.copies
        entry = known.get(number)
        if entry is not None and entry[0] is not None:
            self.size += entry[1]
            return map(call, entry[0])
        size, covered = self.size, self._covered
        items: list[Any] = self._decode(self._piece(number))
        if entry is not None or number not in known:
            known.setdefault(number)
            return items
        # A long collection inside an item needs spans of its own, which only decoding makes.
        copies = copiers(items) if covered == self._covered else None
        known[number] = copies, self.size - size
        self._pieces.size += weight(items) if copies else 0
        return items if copies is None else map(call, copies)

    def _blocks(self, payload: memoryview) -> list[Any]:
        index, tail = _long(payload)
        leaves, molds = self._leaves(index), self._pieces.molds
        if self._memo is None and self._pieces.copies.keys().isdisjoint(leaves):
            return self._at_once(leaves, tail)
        items: list[Any] = []
        blocks: list[int] = []
        at, start, size, covered = 0, 0, self.size, self._covered
        while at < len(leaves):
            mold = None if blocks else molds.get(leaves[at])
            if mold is not None and leaves[at : at + len(mold.blocks)] == mold.blocks:
                at += len(mold.blocks)
                items += self._cast(mold)
            else:
                items += self._block(leaves[at])
                blocks.append(leaves[at])
                at += 1
                if len(items) - start < SPAN_ITEMS and not (at < len(leaves) and self._is_joined(leaves[at])):
                    continue
                span = self._note(items, start, blocks, None, size, covered)
                self._keep_mold(blocks, self.size - size, span)
            blocks, start, size, covered = [], len(items), self.size, self._covered
        items += self._decode(tail)
        if start < len(items):
            self._note(items, start, blocks, tail, size, covered)
        self._covered += len(items)
        return items

    def _is_joined(self, number: int) -> bool:
        """Such a block is a span by itself, so that a change beside it does not cut it up."""
        return len(self._pieces.codes.get(number, b"")) > _LARGEST_BLOCK

    def _at_once(self, leaves: list[int], tail: msgspec.Raw) -> list[Any]:
        """For a reader that sees these blocks for the first time: there is nothing to copy or to note."""
        try:
            codes = [*map(self._pieces.codes.__getitem__, leaves)]
        except KeyError as error:
            raise MissingPiece(f"piece {error} is missing") from None
        self.size += sum(map(len, codes))
        self._pieces.copies.update(dict.fromkeys(leaves))
        items = [*chain.from_iterable(map(self._decode, (*codes, tail)))]
        self._covered += len(items)
        return items

    def _cast(self, mold: Mold) -> list[Any]:
        items = list(map(call, mold.copies))
        self.size += mold.size
        if self._memo is not None:
            if mold.flat is None:
                self._memo.extend(span_key(items, 0), Span(Watch(), mold.blocks, True), items, mold.size)
            else:
                span = Span(mold.flat.over(items), mold.blocks, True)
                self._memo.keep(span_key(items, 0), span, items, mold.size)
        return items

    def _keep_mold(self, blocks: list[int], size: int, span: Span | None) -> None:
        copies: list[Copy] = []
        for number in blocks:
            entry = self._pieces.copies.get(number)
            if entry is None or entry[0] is None:
                return
            copies += entry[0]
        flat = span.watch.pattern(span.items) if span is not None and span.items else None
        self._pieces.molds[blocks[0]] = Mold(blocks, copies, size, flat)
        self._pieces.size += _MOLD_BYTES * len(copies)

    def _note(
        self,
        items: list[Any],
        start: int,
        blocks: list[int],
        tail: msgspec.Raw | None,
        size: int,
        covered: int,
    ) -> Span | None:
        if self._memo is None or self._covered - covered > NESTED_ITEMS:
            return None
        span = Span(Watch(), blocks, tail is None)
        if tail is not None:
            span.count, span.tail = wire.split_array(bytes(tail))
        self._memo.extend(span_key(items, start), span, items[start:], self.size - size)
        return span


def loads(code: bytes, hints: Sequence[Any] = (), lenient: bool = False) -> Any:
    """The value of a code that is whole in itself."""
    try:
        return Decoder(Pieces(), hints, lenient).decode(code)
    except MissingPiece as error:
        raise DamagedDataError(f"A stored value cannot be decoded: {error}.") from None
