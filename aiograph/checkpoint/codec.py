"""Teach savers about your own types, keep old threads readable after a rename, and encrypt what is stored."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from aiograph._lazy import import_extra
from aiograph.checkpoint._codec import classes, objects, standard
from aiograph.checkpoint._codec.objects import Placeholder

__all__ = ["AESCipher", "Cipher", "Placeholder", "former_names", "register_type"]

_T = TypeVar("_T")
_C = TypeVar("_C", bound=type)


def register_type(cls: type[_T], *, encode: Callable[[_T], Any], decode: Callable[[Any], _T]) -> None:
    """Store instances of exactly `cls` as `encode(instance)`, and load them as `decode(that)`.

    `encode` returns any value that can be stored. Every process that loads the thread must make this call.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not {cls!r}.")
    if cls in standard.SPLIT or cls in (str, bytes, int, float, bool, list, dict, tuple, set, frozenset):
        raise ValueError(f"{cls.__name__} is stored already and cannot be registered. Register a subclass.")
    classes.registered[cls] = classes.Registered(encode, decode)
    classes.aliases[classes.name_of(cls)] = cls
    objects.kind_of.cache_clear()


def former_names(*names: str) -> Callable[[_C], _C]:
    """A class decorator: values stored under these names load as this class.

    A name is `"package.module:OldName"`, or `"OldName"` for one in the class's own module.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError('former_names takes names, as in @former_names("shop.models:Basket").')

    def declare(cls: _C) -> _C:
        for name in names:
            classes.aliases[name if ":" in name else f"{cls.__module__}:{name}"] = cls
        return cls

    return declare


class Cipher(Protocol):
    """What a saver's `cipher=` takes. Both methods are called from several threads."""

    def encrypt(self, data: bytes, /) -> bytes:
        """What to store in place of `data`."""

    def decrypt(self, data: bytes, /) -> bytes:
        """Raises any exception if the key is wrong or `data` was changed."""


class AESCipher:
    """AES-GCM with a key of 16, 24 or 32 random bytes. `old_keys` only decrypt, for rotating keys."""

    def __init__(self, key: bytes, *old_keys: bytes) -> None:
        if not all(isinstance(each, bytes) and len(each) in (16, 24, 32) for each in (key, *old_keys)):
            raise ValueError("An AES key is 16, 24 or 32 bytes. Make one with os.urandom(32), and keep it.")
        aead = import_extra("cryptography.hazmat.primitives.ciphers.aead", "encryption")
        self._invalid = import_extra("cryptography.exceptions", "encryption").InvalidTag
        self._keys = [aead.AESGCM(each) for each in (key, *old_keys)]

    def encrypt(self, data: bytes, /) -> bytes:
        """Encrypt with the first key."""
        nonce = os.urandom(12)
        return nonce + bytes(self._keys[0].encrypt(nonce, data, None))

    def decrypt(self, data: bytes, /) -> bytes:
        """Decrypt with whichever key fits."""
        for key in self._keys:
            try:
                return bytes(key.decrypt(data[:12], data[12:], None))
            except self._invalid:
                continue
        raise ValueError("no key fits")
