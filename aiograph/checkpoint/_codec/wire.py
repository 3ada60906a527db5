"""The numbers and headers of the stored format. None of them may ever change."""

from __future__ import annotations

import msgspec

REF = 0
PIECES = 1
LIST = 2
DICT = 3
TEXT = 4
BYTES = 5
NUMBERS = 6
TUPLE = 7
SET = 8
FROZENSET = 9
CLASS = 10
OBJECT = 11
BIG_INT = 12
# The tags from 16 up are in `standard`.

MAX_DEPTH = 100
MAX_SIZE = 256 * 2**20
NIL = b"\xc0"

pack = msgspec.msgpack.encode
unpack = msgspec.msgpack.Decoder().decode
unpack_numbers = msgspec.msgpack.Decoder(list[int]).decode

_ARRAYS = [bytes([0x90 + count]) for count in range(16)]
_MAPS = [bytes([0x80 + count]) for count in range(16)]


def array_header(count: int) -> bytes:
    if count < 16:
        return _ARRAYS[count]
    return b"\xdc" + count.to_bytes(2) if count < 65536 else b"\xdd" + count.to_bytes(4)


def small_map_header(count: int) -> bytes:
    return _MAPS[count]


def split_array(code: bytes) -> tuple[int, bytes]:
    """The number of items in an array's code, and the code of the items."""
    if 0x90 <= code[0] <= 0x9F:
        return code[0] - 0x90, code[1:]
    if code[0] not in (0xDC, 0xDD):
        raise ValueError("an array was expected")
    end = 3 if code[0] == 0xDC else 5
    return int.from_bytes(code[1:end]), code[end:]


def tagged(tag: int, payload: bytes) -> bytes:
    return pack(msgspec.msgpack.Ext(tag, payload))


def ref(number: int) -> bytes:
    """The code that stands for a piece."""
    return b"\xd5\x00" + number.to_bytes(2) if number < 65536 else b"\xd6\x00" + number.to_bytes(4)


class Coded:
    """A value that is encoded already, as an item of one that is not."""

    __slots__ = ("code",)

    def __init__(self, code: bytes) -> None:
        self.code = code


class Refused(Exception):
    """A value cannot be stored. Each container adds itself to `trail` as this passes through it."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.trail: list[object] = []
