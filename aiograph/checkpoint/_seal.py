"""The envelope of every stored byte string: a flag, the bytes (perhaps encrypted) and a checksum."""

from __future__ import annotations

from zlib import crc32

from aiograph.checkpoint.codec import Cipher
from aiograph.errors import DamagedDataError, StorageError


def salt_of(name: str, number: int) -> int:
    """For a checkpoint's id and sequence number, or a task's key and run."""
    return crc32(f"{name}{number}".encode())


class Seal:
    """`salt` is the row's number, or `salt_of` its name and number, so that no row can pass for another."""

    __slots__ = ("_cipher",)

    def __init__(self, cipher: Cipher | None) -> None:
        if cipher is not None and not (hasattr(cipher, "encrypt") and hasattr(cipher, "decrypt")):
            raise TypeError("cipher= takes an object with encrypt and decrypt, such as AESCipher(key).")
        self._cipher = cipher

    def close(self, data: bytes, salt: int = 0) -> bytes:
        data = b"\x00" + data if self._cipher is None else b"\x01" + self._cipher.encrypt(data)
        return data + crc32(data, salt).to_bytes(4)

    def open(self, sealed: bytes, salt: int = 0) -> bytes:
        if (
            type(sealed) is not bytes
            or len(sealed) < 5
            or crc32(sealed[:-4], salt).to_bytes(4) != sealed[-4:]
        ):
            raise DamagedDataError("Stored bytes fail their checksum.")
        if self._cipher is None:
            if sealed[0]:
                raise StorageError("The data is encrypted. Open the saver with cipher=AESCipher(key).")
            return sealed[1:-4]
        if not sealed[0]:
            raise StorageError("The data is not encrypted. Open the saver without a cipher.")
        try:
            return self._cipher.decrypt(sealed[1:-4])
        except Exception as error:
            raise StorageError(
                "The data cannot be decrypted. Use the key that it was written with."
            ) from error
