"""What is in memory of one thread's pieces, and what a run remembers of the live values behind them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from operator import is_
from typing import Any

import msgspec
from msgspec import Struct

from aiograph.checkpoint._codec import wire
from aiograph.checkpoint._codec.watch import Watch
from aiograph.errors import DamagedDataError

SEGMENT_ITEMS = 64
_ENTRY_BYTES = 200
_SAMPLE = 7
_SPARES = 3
"""One for the run, one for the result that its caller still has, and one for a pause's view."""


class MissingPiece(DamagedDataError):
    """Code refers to a piece that is not in memory. It is damage only if reading does not bring it."""


class Segment(Struct, eq=False):
    """Live neighbours in a long collection, and their code: whole blocks, then the start of one."""

    watch: Watch
    items: list[Any] = []
    blocks: list[int] = []
    size: int = 0
    closed: bool = False
    tail: bytes = b""
    count: int = 0
    """The number of items in `tail`."""
    checked: int = -1
    """The memo's moment at which the watch was last found quiet."""
    unwatched: int = 0
    """Under a promise: how many of the items were left out of the watch."""
    is_trusted: bool = False
    """Whether a promise covers all of the items, so that they are not looked over."""

    def add(self, items: list[Any], size: int, trusts: bool) -> bool:
        """False if the items cannot be watched, which voids the segment.

        Under a promise the watch only serves to weigh them, so a sample is enough.
        """
        self.items += items
        self.size, self.is_trusted = self.size + size, trusts
        watched = items[::_SAMPLE] if trusts else items
        self.unwatched += len(items) - len(watched)
        return self.watch.add(watched)

    def is_at(self, items: list[Any], start: int, moment: int) -> bool:
        """Whether its code is still that of the items from `start` on."""
        end = start + len(self.items)
        if end > len(items) or not all(map(is_, items[start:end], self.items)):
            return False
        if self.checked != moment and (self.is_trusted or self.watch.is_quiet()):
            self.checked = moment
        return self.checked == moment

    def is_as_new(self, references: list[int], in_use: set[int]) -> bool:
        """Whether a load may have this spare: the program refers to no part of it, and has changed none.

        Under a promise the program may still have it, but a run gets it only once: not if it is `in_use`.
        """
        return id(self) not in in_use and (self.is_trusted or self.watch.is_free(references))

    def weight(self) -> int:
        """About how many bytes of memory it takes."""
        watch = self.watch
        watched = 160 * (len(watch.boxes) + len(watch.empty) + len(watch.collections) // 2)
        watched += 40 * (2 * len(watch.contents) + len(watch.keys))
        count = len(self.items)
        return (
            (3 if watch.arrays else 1) * self.size + 80 * count + watched * count // (count - self.unwatched)
        )


def segment_key(items: list[Any], start: int) -> tuple[int, ...]:
    return (*map(id, items[start : start + 2]),)


class Pieces(Struct, eq=False):
    """Pieces by number and by content. Forgetting one costs a read or a second copy, never correctness."""

    last: int = 0
    codes: dict[int, bytes] = {}
    numbers: dict[bytes, int] = {}
    fresh: list[tuple[int, bytes]] = []
    """Those that have yet to be stored."""
    strings: dict[int | bytes, Any] = {}
    """Decoded strings, which all loads can share."""
    groups: dict[int, tuple[list[int], list[int]]] = {}
    """By its first number: how a level of an index began, and the pieces that this was grouped into."""
    leaves: dict[int, list[int]] = {}
    """For a piece of an index that was decoded: the blocks below it."""
    spares: dict[int | bytes, list[tuple[Segment, list[int], int]]] = {}
    """By their first block or bytes: decoded segments, with their `references` when new and their weight."""
    builds: dict[bytes, object] = {}
    """For each shape in `spares`: the function that built its objects."""
    size: int = 0
    trusts: bool = False
    """Whether the program has promised to change nothing in place once it is in the state.

    It ends at the first message without an id, since `add_messages` gives one in place.
    """

    def add(self, code: bytes) -> int:
        number = self.numbers.get(code)
        if number is None:
            self.last = number = self.numbers[code] = self.last + 1
            self.codes[number] = code
            self.fresh.append((number, code))
            self.size += len(code) + _ENTRY_BYTES
        return number

    def join(self, blocks: list[int]) -> list[int]:
        """Store a segment's blocks again as one, so that a load reads few rows. An edit cuts it up again."""
        if len(blocks) == 1 or not all(map(self.codes.__contains__, blocks)):
            return blocks
        counts, codes = zip(*(wire.split_array(self.codes[number]) for number in blocks), strict=True)
        joined = self.add(wire.array_header(sum(counts)) + b"".join(codes))
        for spare in self.spares.pop(blocks[0], ()):
            self.size -= spare[2]
            if spare[0].blocks == blocks and not spare[0].tail:
                spare[0].blocks = [joined]
                self.keep_spare(spare)
        return [joined]

    def learn(self, codes: Mapping[int, bytes]) -> None:
        for number, code in codes.items():
            if number not in self.codes:
                self.codes[number] = code
                self.numbers[code] = number
                self.size += len(code) + _ENTRY_BYTES

    def drop(self, numbers: set[int]) -> None:
        """Forget these pieces, to which no other that is kept may refer."""
        if numbers:
            self.drop_spares(
                [
                    key
                    for key, spares in self.spares.items()
                    if any(s.tail or not numbers.isdisjoint(s.blocks) for s, _, _ in spares)
                ]
            )
            self.fresh = [piece for piece in self.fresh if piece[0] not in numbers]
            codes = {number: code for number, code in self.codes.items() if number not in numbers}
            self.codes, self.numbers, self.strings, self.groups, self.leaves = {}, {}, {}, {}, {}
            self.size = sum(weight for spares in self.spares.values() for *_, weight in spares)
            self.learn(codes)

    def drop_spares(self, firsts: Iterable[int | bytes]) -> None:
        self.size -= sum(weight for first in firsts for *_, weight in self.spares.pop(first, ()))

    def take_spare(
        self, blocks: list[int], at: int, tail: bytes, in_use: set[int]
    ) -> tuple[Segment, list[int], int] | None:
        """The first items of the blocks from `at` on and the `tail`, as an earlier load decoded them."""
        first = self.codes.get(blocks[at], b"\x90") if at < len(blocks) else tail
        keys: list[int | bytes] = [*blocks[at : at + 1], wire.split_array(first[:9])[1][:4]]
        for key in keys:
            for spare in self.spares.get(key, ()):
                segment, references, weight = spare
                if segment.closed or segment.blocks != blocks[at : (end := at + len(segment.blocks))]:
                    continue
                if segment.tail:
                    after = self.codes.get(blocks[end], b"\x90") if end < len(blocks) else tail
                    if not wire.split_array(after)[1].startswith(segment.tail):
                        continue
                if segment.is_as_new(references, in_use):
                    self.size -= weight
                    self.spares[key].remove(spare)
                    return spare
        return None

    def closed_spare(self, blocks: list[int], at: int, in_use: set[int]) -> Segment | None:
        """As `take_spare`, for a segment that no longer grows, and so can stay where it is."""
        for segment, references, _ in self.spares.get(blocks[at], ()):
            fits = segment.closed and segment.blocks == blocks[at : at + len(segment.blocks)]
            if fits and segment.is_as_new(references, in_use):
                return segment
        return None

    def keep_spare(self, spare: tuple[Segment, list[int], int]) -> None:
        segment = spare[0]
        spares = self.spares.setdefault(segment.blocks[0] if segment.blocks else segment.tail[:4], [])
        spares.append(spare)
        self.size += spare[2] - (spares.pop(0)[2] if len(spares) > _SPARES else 0)


class Memo(Struct):
    """Code by the identity of live values. An entry keeps its values alive, so their ids stay theirs."""

    moment: int = 0
    """It moves on whenever the program may have changed the values."""
    segments: dict[tuple[int, ...], Segment] = {}
    strings: dict[int, tuple[str | bytes, bytes]] = {}
    beginnings: dict[bytes, tuple[bytes | memoryview, list[int]]] = {}
    """By its first bytes: a long string up to its last cut, and the pieces of that."""
    size: int = 0
    in_use: set[int] = set()
    """The ids of the trusted spares that the run's loads have been given."""

    def new_items(self, items: list[Any]) -> list[Any]:
        """The items after the segments that it seems to begin with."""
        at = 0
        while at < len(items) and (segment := self.segments.get(segment_key(items, at))):
            at += len(segment.items)
        return items[at:]


def reachable(roots: Iterable[bytes], fetch: Callable[[set[int]], Mapping[int, bytes]]) -> dict[int, bytes]:
    """Every piece that the codes `roots` need, with one `fetch` for each level."""
    found: dict[int, bytes] = {}
    wanted: set[int] = set()

    def note(tag: int, payload: memoryview) -> None:
        if tag == wire.REF:
            wanted.add(int.from_bytes(payload[:4]))
        elif tag == wire.PIECES:
            wanted.update(map(abs, wire.unpack_numbers(payload)))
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


def check_size(code: bytes, pieces: Mapping[int, bytes]) -> None:
    """Refuse code that stands for more than can have been stored, as pieces that each use the last twice do.

    A state or a list of `Send`s may be any size. What its pieces refer to is part of one value.
    """
    sizes: dict[int, int] = {}

    def size_of(code: bytes | memoryview, depth: int) -> int:
        def tagged(tag: int, payload: memoryview) -> None:
            if tag not in (wire.REF, wire.PIECES):
                return scan(payload)
            below = depth + (tag == wire.REF)
            for number in [int.from_bytes(payload)] if tag == wire.REF else map(abs, wire.unpack(payload)):
                if number not in sizes:
                    sizes[number] = size_of(pieces.get(number, wire.NIL), below)
                if below > 1 and sizes[number] > 2 * wire.MAX_SIZE:
                    raise DamagedDataError("A stored value is larger than any that can be stored.")
                parts.append(sizes[number])
            return None

        parts = [len(code)]
        scan: Callable[[bytes | memoryview], None] = msgspec.msgpack.Decoder(ext_hook=tagged).decode
        scan(code)
        return sum(parts)

    size_of(code, 0)
