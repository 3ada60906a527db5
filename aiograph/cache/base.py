"""The interface of a cache."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeAlias

from typing_extensions import TypeVar

from aiograph._waits import in_thread
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps

__all__ = ["BaseCache", "FullKey", "Namespace", "ValueT"]

ValueT = TypeVar("ValueT", default=Any)
Namespace: TypeAlias = tuple[str, ...]
FullKey: TypeAlias = tuple[Namespace, str]


class _Codec:
    """The encoding of checkpoints, which keeps types and executes nothing on load."""

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        return "aiograph", dumps(value, "The result to cache")

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return loads(data[1])


class BaseCache(ABC, Generic[ValueT]):
    """A cache. A subclass implements the sync methods, which the async ones run in a thread.

    `serde.dumps_typed` and `serde.loads_typed` turn a value into a (tag, bytes) pair and back.
    """

    serde: Any = _Codec()

    def __init__(self, *, serde: Any = None) -> None:
        if serde is not None:
            self.serde = serde

    @abstractmethod
    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """A new copy of the value of each key that is present and has not expired."""

    @abstractmethod
    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        """Keep each value for its number of seconds, or for ever with None."""

    @abstractmethod
    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Delete the values in exactly these namespaces, or all values."""

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """The async twin of `get`."""
        return await in_thread(self.get, keys)

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        """The async twin of `set`."""
        await in_thread(self.set, pairs)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """The async twin of `clear`."""
        await in_thread(self.clear, namespaces)
