"""The interface of a store: values under a namespace and a key, shared by all threads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, Final, Literal, TypeVar

from aiograph.store._index import (
    AEmbeddingsFunc,
    EmbeddingsFunc,
    ensure_embeddings,
    get_text_at_path,
    tokenize_path,
)
from aiograph.store._ops import (
    GetOp,
    IndexConfig,
    InvalidNamespaceError,
    Item,
    ListNamespacesOp,
    MatchCondition,
    NamespaceMatchType,
    NamespacePath,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

__all__ = [
    "NOT_PROVIDED",
    "AEmbeddingsFunc",
    "BaseStore",
    "EmbeddingsFunc",
    "GetOp",
    "IndexConfig",
    "InvalidNamespaceError",
    "Item",
    "ListNamespacesOp",
    "MatchCondition",
    "NamespaceMatchType",
    "NamespacePath",
    "NotProvided",
    "Op",
    "PutOp",
    "Result",
    "SearchItem",
    "SearchOp",
    "TTLConfig",
    "ensure_embeddings",
    "get_text_at_path",
    "tokenize_path",
    "validate_op_namespace",
]

_Op = TypeVar("_Op", bound=Op)


class NotProvided(Enum):
    """The type of `NOT_PROVIDED`, the default of a parameter for which None has a meaning."""

    NOT_PROVIDED = "NOT_PROVIDED"

    def __bool__(self) -> bool:
        return False


NOT_PROVIDED: Final = NotProvided.NOT_PROVIDED


class BaseStore(ABC):
    """A store. A subclass implements `batch` and `abatch`, which every other method calls."""

    supports_ttl: bool = False
    ttl_config: TTLConfig | None = None

    @abstractmethod
    def batch(self, ops: Iterable[Op]) -> list[Any]:
        """The result of each op, in order."""

    @abstractmethod
    async def abatch(self, ops: Iterable[Op]) -> list[Any]:
        """The async twin of `batch`."""

    def get(self, namespace: tuple[str, ...], key: str, *, refresh_ttl: bool | None = None) -> Item | None:
        """The item at this address, or None."""
        item: Item | None = self.batch([self.__get(namespace, key, refresh_ttl)])[0]
        return item

    async def aget(
        self, namespace: tuple[str, ...], key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """The async twin of `get`."""
        item: Item | None = (await self.abatch([self.__get(namespace, key, refresh_ttl)]))[0]
        return item

    def search(
        self,
        namespace_prefix: tuple[str, ...],
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """The items under `namespace_prefix` that match `filter`, nearest in meaning to `query` first."""
        op = SearchOp(namespace_prefix, filter, limit, offset, query, self.__refresh(refresh_ttl))
        return list(self.batch([_checked(op)])[0])

    async def asearch(
        self,
        namespace_prefix: tuple[str, ...],
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """The async twin of `search`."""
        op = SearchOp(namespace_prefix, filter, limit, offset, query, self.__refresh(refresh_ttl))
        return list((await self.abatch([_checked(op)]))[0])

    def put(
        self,
        namespace: tuple[str, ...],
        key: str,
        value: Mapping[str, Any],
        index: Literal[False] | list[str] | None = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        """Write an item. `index` names the fields to embed; `ttl` is its life in minutes, or None."""
        self.batch([self.__put(namespace, key, value, index, ttl)])

    async def aput(
        self,
        namespace: tuple[str, ...],
        key: str,
        value: Mapping[str, Any],
        index: Literal[False] | list[str] | None = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        """The async twin of `put`."""
        await self.abatch([self.__put(namespace, key, value, index, ttl)])

    def delete(self, namespace: tuple[str, ...], key: str) -> None:
        """Delete an item, if it exists."""
        self.batch([_checked(PutOp(namespace, str(key), None))])

    async def adelete(self, namespace: tuple[str, ...], key: str) -> None:
        """The async twin of `delete`."""
        await self.abatch([_checked(PutOp(namespace, str(key), None))])

    def list_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[tuple[str, ...]]:
        """The namespaces that hold items, cut to `max_depth` labels. In a pattern, `"*"` is any label."""
        return list(self.batch([_listing(prefix, suffix, max_depth, limit, offset)])[0])

    async def alist_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[tuple[str, ...]]:
        """The async twin of `list_namespaces`."""
        return list((await self.abatch([_listing(prefix, suffix, max_depth, limit, offset)]))[0])

    # These names are mangled, so that they cannot clash with a subclass's own.

    def __refresh(self, given: bool | None) -> bool:
        return (self.ttl_config or {}).get("refresh_on_read", True) if given is None else given

    def __get(self, namespace: tuple[str, ...], key: str, refresh_ttl: bool | None) -> GetOp:
        return _checked(GetOp(namespace, str(key), self.__refresh(refresh_ttl)))

    def __put(
        self, namespace: tuple[str, ...], key: str, value: Any, index: Any, ttl: float | NotProvided | None
    ) -> PutOp:
        if isinstance(ttl, NotProvided):
            ttl = (self.ttl_config or {}).get("default_ttl")
        elif ttl is not None and not self.supports_ttl:
            raise NotImplementedError(f"{type(self).__name__} does not expire items. Leave ttl= out.")
        return _checked(PutOp(namespace, str(key), value, index, ttl))


def _checked(op: _Op) -> _Op:
    validate_op_namespace(op)
    return op


def _listing(
    prefix: NamespacePath | None, suffix: NamespacePath | None, max_depth: int | None, limit: int, offset: int
) -> ListNamespacesOp:
    conditions = [MatchCondition("prefix", prefix or ()), MatchCondition("suffix", suffix or ())]
    return _checked(ListNamespacesOp(tuple(c for c in conditions if c.path), max_depth, limit, offset))
