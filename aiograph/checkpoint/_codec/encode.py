"""Values to code. Where a value is cut depends on its content alone, so equal parts give equal pieces."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from gc import get_referents
from itertools import chain
from types import NoneType
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw

from aiograph import _threads
from aiograph.checkpoint._codec import classes, objects, standard, wire
from aiograph.checkpoint._codec.pieces import SEGMENT_ITEMS, Memo, Pieces, Segment, segment_key
from aiograph.checkpoint._codec.watch import ATOMS, Watch
from aiograph.checkpoint._codec.wire import MAX_DEPTH, MAX_SIZE, Coded, Refused, array_header, pack, tagged
from aiograph.errors import UnstorableValueError

_PIECE_BYTES = 128
_INLINE_TEXT = _PIECE_BYTES - 32
_NESTED_ITEMS = 256
"""A segment is not kept over more items than this in segments below it, which would be watched twice."""
_FAR_ITEMS = 8192
"""Blocks this far from a list's end are larger, or a large input would take a row for each item."""
_LARGE = 2**20
_SHARED_BYTES = 1024
_SHORT_LIST = 8
_SHORT_DICT = 12
_SHORT_STRING = 1536
_NUMBERS = {int, float, bool, NoneType}
_SCALARS = {str, *_NUMBERS}
_PLAIN = {str, bytes, list, dict}
_QUICK = {*_PLAIN, *ATOMS}
_LITTLE_SIZE, _LITTLE_DEPTH = 1024, 8
_EMPTY: dict[type, Raw] = {list: Raw(b"\x90"), dict: Raw(b"\x80")}
_COLLECTIONS: dict[type, int] = {tuple: wire.TUPLE, set: wire.SET, frozenset: wire.FROZENSET}
_BOXES = {list, dict, *_COLLECTIONS}
_HOLDERS = {"old model", "dataclass", "struct", "namedtuple", "subclass"}
_are_scalars = _SCALARS.issuperset
_flatten = chain.from_iterable
_MIXER = 0x9E3779B97F4A7C15
_WINDOW = 1 << 16
_WORD = 1 << 63
_TOO_BIG = f"is larger than the limit of {MAX_SIZE >> 20} MiB. Keep it in a file and store the file's name"
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it"


class StoredKey(Coded):
    """A key of the state as it was last encoded."""

    __slots__ = ("value", "watch")

    def __init__(self, value: Any, code: bytes) -> None:
        self.code, self.value = code, value
        self.watch: Watch | None = None


class Encoder:
    """Not thread-safe. Without `pieces`, each code is whole in itself.

    `pause` is called now and then, and says whether it has let the program run. The memo stays right if so,
    but the code that is returned may mix two states of the value.
    """

    __slots__ = ("_covered", "_is_in_state", "_pause", "_shapes", "_shared", "memo", "pieces", "size")

    def __init__(
        self, pieces: Pieces | None = None, memo: Memo | None = None, pause: Callable[[], bool] | None = None
    ) -> None:
        self.pieces, self._pause = pieces, pause
        self.memo = memo or Memo()
        self.size = 0
        """About how many bytes the last value would take with all its pieces."""
        self._covered = 0
        self._is_in_state = False
        self._shapes: dict[objects.Shape, Coded] = {}
        self._shared: dict[int, tuple[Any, bytes, int, int]] = {}

    def encode(self, value: Any, where: str, key: Any = None) -> bytes:
        """The code of `value`. An error calls it `where`, followed by `[key]` if there is one."""
        self.size = 0
        kind = type(value)
        if kind is int and -_WORD <= value < _WORD:
            return pack(value)
        if kind in _SCALARS or (
            kind is list and len(value) <= _SHORT_LIST and _are_scalars(map(type, value))
        ):
            try:  # Most values are this small, and then MessagePack's own code is ours.
                if (kind is not str or len(value) < _PIECE_BYTES) and len(code := pack(value)) < _PIECE_BYTES:
                    return code
            except (OverflowError, UnicodeEncodeError, msgspec.EncodeError):
                pass
        try:
            return self._value(value, 0)
        except Refused as refused:
            path = where if key is None else f"{where}[{key!r}]"
            raise UnstorableValueError(_explain(refused, path)) from refused.__cause__
        except RecursionError:
            raise UnstorableValueError(f"{where} {_TOO_DEEP}.") from None

    def state(
        self, values: dict[str, Any], written: Collection[str] | None, before: dict[str, StoredKey]
    ) -> tuple[dict[str, StoredKey], bytes]:
        """The code of a state. A key keeps its code from `before` if nothing in its value has changed."""
        if self.pieces is None or not self.pieces.trusts:
            return self._state(values, written, before)
        # A promise covers a long value from now on, so its segments are visited even if its code is at hand.
        self._shared = {at: shared for at, shared in self._shared.items() if shared[2] <= _SHARED_BYTES}
        self._is_in_state = True
        try:
            return self._state(values, written, before)
        finally:
            self._is_in_state = False

    @property
    def _trusts(self) -> bool:
        return self._is_in_state and self.pieces is not None and self.pieces.trusts

    def _state(
        self, values: dict[str, Any], written: Collection[str] | None, before: dict[str, StoredKey]
    ) -> tuple[dict[str, StoredKey], bytes]:
        keys: dict[str, StoredKey] = {}
        for name, value in values.items():
            key = before.get(name)
            if key is None or key.value is not value:
                key = StoredKey(value, self.encode(value, "state", name))
            elif self._trusts and written is not None and name not in written:
                pass
            elif type(value) not in ATOMS and not (key.watch is not None and key.watch.is_quiet()):
                # A key that is written now will be again, so only one at rest repays a watch.
                # A very long list has its segments' watches, and making another would hold up the loop.
                # The watch comes first, so that it notices what another thread changes meanwhile.
                watch, is_long = Watch(), type(value) is list and len(value) > _FAR_ITEMS
                is_watched = (
                    written is not None and name not in written and not is_long and watch.add([value])
                )
                key = StoredKey(value, self.encode(value, "state", name))
                key.watch = watch if is_watched else None
            keys[name] = key
        if len(keys) <= 4:
            code = wire.small_map_header(len(keys))
            for name, key in keys.items():
                code += pack(name) + key.code
            if len(code) < _PIECE_BYTES:
                return keys, code
        return keys, self.encode(keys, "state")

    def rest(self) -> None:
        """Call this once the program has run again, and may have changed what was encoded."""
        self.memo.moment += 1
        self._shared = {}  # A value that is being encoded has the old one, so its code is not kept.

    def _give_way(self) -> None:
        if self._pause is not None and self._pause():
            self.rest()
            self._covered += _NESTED_ITEMS + 1  # Nor is a segment that is being encoded.

    def forget(self) -> None:
        self.memo = Memo(in_use=self.memo.in_use)
        self._shapes.clear()
        self._shared.clear()

    def _value(self, value: Any, depth: int) -> bytes:
        kind = type(value)
        if kind is str:
            if len(value) < _INLINE_TEXT and value.isascii():
                return pack(value)
        elif kind in _NUMBERS:
            try:
                return pack(value)
            except OverflowError:
                value = value.to_bytes(value.bit_length() // 8 + 1, signed=True)
                return tagged(wire.BIG_INT, self._value(value, depth))
        elif (shared := self._shared.get(id(value))) and depth <= shared[3]:
            self.size += shared[2]
            return shared[1]
        before, shared_codes = self.size, self._shared
        try:
            if kind is str or kind is bytes:
                code = self._string(value)
            elif kind is dict and depth < MAX_DEPTH:
                code = self._dict(value, depth + 1)
            elif kind is list and depth < MAX_DEPTH:
                code = self._list(value, depth + 1)
            elif isinstance(value, Coded):
                return value.code
            elif depth >= MAX_DEPTH:
                raise Refused(_TOO_DEEP)
            elif kind in _COLLECTIONS:
                code = tagged(_COLLECTIONS[kind], self._list(value, depth + 1))
            elif kind in standard.SPLIT:
                tag, split = standard.SPLIT[kind]
                code = tagged(tag, self._array(split(value), depth + 1))
            else:
                code = self._object(value, depth + 1)
        except Refused as refused:
            refused.trail.append(value)
            raise
        self.size = size = self.size + len(code)
        if len(code) >= _PIECE_BYTES and self.pieces is not None:
            code = wire.ref(self.pieces.add(code))
        # One object is often in an input, a write and the state.
        if size - before > _SHARED_BYTES or (depth <= 3 and kind not in _PLAIN):
            if size > MAX_SIZE:
                raise Refused(_TOO_BIG)
            shared_codes[id(value)] = value, code, size - before, depth
        return code

    def _array(self, items: Iterable[Any], depth: int) -> bytes:
        parts = []
        for item in items:  # Most parts of a message are nothing, a word or empty.
            if item is not None:
                kind = type(item)
                if kind is str:
                    if len(item) >= _INLINE_TEXT or not item.isascii():
                        item = Raw(self._value(item, depth))
                elif kind in _EMPTY and not item and depth < MAX_DEPTH:
                    item = _EMPTY[kind]
                else:
                    item = Raw(item.code if kind is Coded else self._value(item, depth))
            parts.append(item)
        return pack(parts)

    def _list(self, value: Any, depth: int) -> bytes:
        # Objects are slow to encode, so even a few in a key of the state repay a segment.
        is_slow = depth == 1 and type(value) is list and len(value) > 3 and type(value[0]) not in _QUICK
        if (len(value) <= _SHORT_LIST and not is_slow) or self.pieces is None:
            return self._array(value, depth) if value else b"\x90"
        items = list(value)
        if type(items[0]) in _NUMBERS and set(map(type, items)) <= _NUMBERS:
            try:
                code = pack(items)
            except OverflowError:
                pass
            else:
                if len(code) < _PIECE_BYTES:
                    return code
                count, body = wire.split_array(code)
                return tagged(wire.NUMBERS, b"\x92" + pack(count) + self._chunks(wire.BYTES, body, 256))
        return tagged(wire.LIST, self._blocks(self.pieces, items, depth))

    def _dict(self, value: dict[Any, Any], depth: int) -> bytes:
        if len(value) <= _SHORT_DICT:
            # Past its header, an array of the keys and values in turn is the code of the map.
            code = self._array([*_flatten(value.items())], depth)
            return wire.small_map_header(len(value)) + code[1 if len(value) < 8 else 3 :]
        items = [*_flatten(value.items())]
        if self.pieces is None:
            return tagged(wire.DICT, b"\x92" + tagged(wire.PIECES, b"\x90") + self._array(items, depth))
        return tagged(wire.DICT, self._blocks(self.pieces, items, depth))

    def _object(self, value: Any, depth: int) -> bytes:
        shape, parts = objects.split(value, self._can_store)
        if self.pieces is not None and self.pieces.trusts and objects.lacks_id(value):
            self.pieces.trusts = False
        coded = self._shapes.get(shape)
        if coded is None:
            name, code = _shape_code(shape)
            if classes.last_stored.get(name) is not shape[0]:
                classes.last_stored[name] = shape[0]
            coded = self._shapes[shape] = Coded(
                code if self.pieces is None else wire.ref(self.pieces.add(code))
            )
        if (
            objects.is_message(shape[0])
            and depth + _LITTLE_DEPTH < MAX_DEPTH
            and _is_little(rest := parts[1:])
        ):
            try:  # Only its content is likely to be shared with another, so the rest is not cut up.
                return tagged(wire.OBJECT, pack([Raw(self._value(parts[0], depth)), *rest, Raw(coded.code)]))
            except (OverflowError, UnicodeEncodeError):
                pass
        parts.append(coded)
        return tagged(wire.OBJECT, self._array(parts, depth))

    def _can_store(self, value: Any) -> bool:
        try:
            return type(value) in _SCALARS or bool(_Trial().encode(value, ""))
        except UnstorableValueError:
            return False

    def _blocks(self, pieces: Pieces, items: list[Any], depth: int) -> bytes:
        """A long collection as blocks and a tail. Only items outside the unchanged segments are encoded."""
        memo = self.memo
        segments = memo.segments
        blocks: list[int] = []
        at, end, before, mark = 0, len(items), None, 0
        while at < end:
            if self._pause is not None:
                self._give_way()
            is_first = at < SEGMENT_ITEMS
            old = segments.get(key := segment_key(items, at))
            fits = old and depth + old.watch.depth < MAX_DEPTH and old.is_at(items, at, memo.moment)
            segment = old if old and fits else Segment(Watch())
            segment.is_trusted = segment.is_trusted or self._trusts
            at += len(segment.items)
            self.size += segment.size
            if at < end and not segment.closed:
                segments.pop(key, None)  # An item that holds the same neighbours must not find it half-grown.
                start, size, covered = at, self.size, self._covered
                races = _threads.are_busy() and not self._trusts
                at = self._grow(pieces, segment, items, at, depth)
                if (
                    segment.closed and segment is old and before is not None
                ):  # Appends have filled this segment.
                    blocks[mark:] = before.blocks = pieces.join(before.blocks)
                if (
                    self._covered - covered <= _NESTED_ITEMS
                    and segment.add(new := items[start:at], self.size - size, self._trusts)
                    and (not races or self._ends_with(pieces, segment, new, depth))
                ):
                    segments[key], segment.checked = segment, memo.moment
                    self.memo.size += self.size - size + 200 * (at - start)
            # Lists are most often cut at an end, so neither the first segment nor the last is ever joined.
            before, mark = None if is_first else segment, len(blocks)
            blocks += segment.blocks
        self._covered += end
        return b"\x92" + _index(pieces, blocks) + array_header(segment.count) + segment.tail

    def _ends_with(self, pieces: Pieces, segment: Segment, items: list[Any], depth: int) -> bool:
        """Whether these items still have their code. Another thread may change one before it is watched."""
        size, covered = self.size, self._covered
        self.rest()
        again = b"".join([self._value(item, depth) for item in items])
        self.size, self._covered = size, covered
        blocks = (wire.split_array(pieces.codes.get(n, b"\x90"))[1] for n in segment.blocks[-len(items) :])
        return b"".join([*blocks, segment.tail]).endswith(again)

    def _grow(self, pieces: Pieces, segment: Segment, items: list[Any], at: int, depth: int) -> int:
        full = at + SEGMENT_ITEMS - len(segment.items)
        scale = 32 if len(items) - at > _FAR_ITEMS else 1
        while at < len(items) and not segment.closed:
            code = self._value(items[at], depth)
            at += 1
            segment.tail += code
            segment.count += 1
            size = len(segment.tail)
            if size >= 96 * scale and (size >= 512 * scale or crc32(code) % (128 * scale) < len(code)):
                segment.blocks.append(pieces.add(array_header(segment.count) + segment.tail))
                segment.tail, segment.count = b"", 0
                segment.closed = at >= full or segment_key(items, at) in self.memo.segments
                self.size += size
        return at

    def _string(self, value: str | bytes) -> bytes:
        if len(value) > MAX_SIZE:
            raise Refused(_TOO_BIG)
        if len(value) <= _SHORT_STRING or self.pieces is None:
            try:
                return pack(value)
            except UnicodeEncodeError:  # A lone surrogate.
                pass
        if known := self.memo.strings.get(id(value)):
            self.size += len(value)
            return known[1]
        if isinstance(value, str):
            code = self._chunks(wire.TEXT, value.encode("utf-8", "surrogatepass"), 256)
        else:
            code = self._chunks(wire.BYTES, value, 2048)
        self.memo.strings[id(value)] = value, code
        return code

    def _chunks(self, tag: int, data: bytes, least: int) -> bytes:
        pieces = self.pieces
        if pieces is None:
            return tagged(tag, b"\x92" + tagged(wire.PIECES, b"\x90") + pack(data))
        self.size += len(data)
        if self.size > MAX_SIZE:
            raise Refused(_TOO_BIG)
        least = 4096 if len(data) > 2**20 else least  # Or a large value would take tens of thousands of rows.
        known, chunks = self.memo.beginnings.get(data[:64], (b"", []))
        at, chunks = (len(known), chunks[:]) if data.startswith(known) else (0, [])
        hashes, base = b"", at
        while len(data) - at > least:
            if at + 4 * least > base + len(hashes) < len(data):
                self._give_way()
                # Each byte of this product mixes the eight before it: a rolling hash at C speed.
                window, base = data[at : at + _WINDOW], at
                hashes = (int.from_bytes(window, "little") * _MIXER).to_bytes(len(window) + 8, "little")[:-8]
            cut = hashes.find(b"\x5a", at - base + least, at - base + 4 * least)
            cut = at + 4 * least if cut < 0 else base + cut + 1
            if cut > len(data):
                break
            chunks.append(pieces.add(pack(data[at:cut])))
            at = cut
        self.memo.beginnings[data[:64]] = memoryview(data)[:at], chunks
        self.memo.size += 2 * len(data)
        return tagged(tag, b"\x92" + _index(pieces, chunks) + pack(data[at:]))


class _Trial(Encoder):
    """It leaves nothing out, so a part that leads back to its owner fails at once."""

    def _can_store(self, value: Any) -> bool:
        return True


@lru_cache(maxsize=1024)
def _shape_code(shape: objects.Shape) -> tuple[str, bytes]:
    """The name of its class, and its code."""
    cls, kind, names, given = shape
    return classes.name_of(cls), tagged(wire.CLASS, pack([kind, classes.spell(cls), names, sorted(given)]))


def _index(pieces: Pieces, numbers: list[int]) -> bytes:
    """A list of pieces as a shallow tree of them. A negative number is a piece that holds such a list."""
    rest: list[int] = []
    while len(numbers) > 8:
        begun, groups = pieces.groups.get(numbers[0], ([], []))
        start, groups = (len(begun), groups[:]) if numbers[: len(begun)] == begun else (0, [])
        for end, number in enumerate(numbers[start:], start + 1):
            if end - start >= 4 and (number * 40503 & 0xFFFF < 0x2000 or end - start >= 32):
                groups.append(-pieces.add(tagged(wire.PIECES, pack(numbers[start:end]))))
                start = end
        pieces.groups[numbers[0]] = numbers[:start], groups
        pieces.size += 16 * max(0, start - len(begun))
        numbers, rest = groups, numbers[start:] + rest
    return tagged(wire.PIECES, pack(numbers + rest))


def _explain(refused: Refused, path: str) -> str:
    trail = refused.trail[::-1]
    seen: set[int] = set()
    for depth, value in enumerate(trail):
        if depth and depth <= 12:
            path += _step(trail[depth - 1], value)
        elif depth == 13:
            path += "..."
        if id(value) in seen:
            return f"{path} is a {type(value).__name__} that contains itself. Break the cycle."
        seen.add(id(value))
    return f"{path} {refused.reason}."


def _step(parent: Any, child: Any) -> str:
    if isinstance(parent, Mapping):
        return next((f"[{key!r}]" for key, item in parent.items() if item is child), "")
    if isinstance(parent, Sequence):
        return next((f"[{index}]" for index, item in enumerate(parent) if item is child), "")
    names = [*getattr(parent, "__dict__", ()), *getattr(parent, "__slots__", ())]
    return next((f".{name}" for name in names if getattr(parent, name, None) is child), "")


def _is_little(level: Collection[Any]) -> bool:
    """Whether these are little, plain data, which MessagePack stores as it is."""
    left = _LITTLE_SIZE
    for _ in range(_LITTLE_DEPTH):
        below: list[Any] = []
        for part in level:
            if part is None:
                continue
            if type(part) in _PLAIN:
                if not part:
                    continue
                if (left := left - len(part)) < 0:
                    return False
                below.append(part)
            elif type(part) not in _NUMBERS:
                return False
        if not (level := get_referents(*below)):  # That includes each key which is not exactly a `str`.
            return True
    return False


def are_large(values: list[Any], memo: Memo) -> bool:
    """Whether encoding what `memo` lacks of them may take ten milliseconds. Finding out takes far less."""
    left, parts = _LARGE, values.copy()
    for part in parts:
        kind: Any = type(part)
        if kind is str or kind is bytes:
            if len(part) > 256 and id(part) not in memo.strings:
                left -= len(part)
            continue
        if kind in _BOXES:
            new = part.values() if kind is dict else part
            if len(part) > _SHORT_DICT:
                new = memo.new_items([*_flatten(part.items())] if kind is dict else [*part])
        elif kind in ATOMS:
            continue
        elif (stored_as := objects.kind_of(kind)) == "model":
            if _is_little(new := part.__dict__.values()):
                left -= _LITTLE_SIZE
                continue
        elif stored_as in _HOLDERS or kind in standard.SPLIT:
            new = get_referents(part)
            if len(new) > _SHORT_DICT:
                new = memo.new_items(new)
        else:
            continue
        if (left := left - 256 * len(new)) <= 0:
            return True
        parts += new
    return left <= 0


def dumps(value: Any, where: str = "The value") -> bytes:
    """The code of `value`, whole in itself. Raises `UnstorableValueError`."""
    return Encoder().encode(value, where)
