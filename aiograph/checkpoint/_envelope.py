"""The envelope of every stored byte string: a flag, the bytes (perhaps encrypted) and a checksum."""

from __future__ import annotations

from zlib import crc32

from aiograph.checkpoint.codec import Cipher
from aiograph.errors import DamagedDataError, StorageError


def salt_of(name: str, number: int) -> int:
    """For a checkpoint's id and sequence number, or a task's key and run."""
    return crc32(f"{name}{number}".encode())


class Envelope:
    """`salt` is the row's number, or `salt_of` its name and number, so that no row can pass for another."""

    def __init__(self, cipher: Cipher | None) -> None:
        if cipher is not None and not (hasattr(cipher, "encrypt") and hasattr(cipher, "decrypt")):
            raise TypeError("cipher= takes an object with encrypt and decrypt, such as AESCipher(key).")
        self.cipher = cipher

    def wrap(self, data: bytes, salt: int = 0) -> bytes:
        data = b"\x00" + data if self.cipher is None else b"\x01" + self.cipher.encrypt(data)
        return data + crc32(data, salt).to_bytes(4)

    def unwrap(self, body: bytes, salt: int = 0) -> bytes:
        if type(body) is not bytes or len(body) < 5 or crc32(body[:-4], salt).to_bytes(4) != body[-4:]:
            raise DamagedDataError("Stored bytes fail their checksum.")
        if body[0] > 1:
            raise DamagedDataError("Stored bytes begin with an unknown flag.")
        if self.cipher is None:
            if body[0]:
                raise StorageError("The data is encrypted. Open the saver with cipher=AESCipher(key).")
            return body[1:-4]
        if not body[0]:
            raise StorageError("The data is not encrypted. Open the saver without a cipher.")
        try:
            return self.cipher.decrypt(body[1:-4])
        except Exception as error:
            raise StorageError(
                "The data cannot be decrypted. Use the key that it was written with."
            ) from error
