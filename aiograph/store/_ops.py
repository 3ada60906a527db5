"""The requests that a store answers, and the items that it holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias

from typing_extensions import TypedDict

NamespacePath: TypeAlias = tuple[str, ...]
NamespaceMatchType: TypeAlias = Literal["prefix", "suffix"]


class InvalidNamespaceError(ValueError):
    """A namespace is empty, or has a label that is not a non-empty string without periods."""


@dataclass(kw_only=True, eq=False, repr=False)
class Item:
    """A stored value, with its address and its times in UTC."""

    namespace: tuple[str, ...]
    key: str
    value: dict[str, Any]
    created_at: datetime
    updated_at: datetime

    def __post_init__(self) -> None:
        self.namespace = tuple(self.namespace)
        for name in ("created_at", "updated_at"):
            if isinstance(time := getattr(self, name), str):
                setattr(self, name, datetime.fromisoformat(time))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Item):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in Item.__dataclass_fields__)

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))

    def __repr__(self) -> str:
        return f"Item({', '.join(f'{name}={value!r}' for name, value in self.dict().items())})"

    def dict(self) -> Any:
        """The fields, with the namespace as a list and the times as ISO 8601 text."""
        times = {"created_at": self.created_at.isoformat(), "updated_at": self.updated_at.isoformat()}
        return {**vars(self), "namespace": list(self.namespace), **times}


class SearchItem(Item):
    """An item that a search found. `score` is its cosine similarity to the query, if it has one."""

    def __init__(
        self,
        namespace: tuple[str, ...],
        key: str,
        value: dict[str, Any],
        created_at: datetime,
        updated_at: datetime,
        score: float | None = None,
    ) -> None:
        super().__init__(
            namespace=namespace, key=key, value=value, created_at=created_at, updated_at=updated_at
        )
        self.score = score


class GetOp(NamedTuple):
    """Asks for one `Item`, or None."""

    namespace: tuple[str, ...]
    key: str
    refresh_ttl: bool = True


class SearchOp(NamedTuple):
    """Asks for a list of `SearchItem`."""

    namespace_prefix: tuple[str, ...]
    filter: dict[str, Any] | None = None
    limit: int = 10
    offset: int = 0
    query: str | None = None
    refresh_ttl: bool = True


class PutOp(NamedTuple):
    """Writes an item, or deletes it if `value` is None. `ttl` is in minutes."""

    namespace: tuple[str, ...]
    key: str
    value: Mapping[str, Any] | None
    index: Literal[False] | list[str] | None = None  # type: ignore[assignment]
    ttl: float | None = None


class MatchCondition(NamedTuple):
    """A pattern for the start or the end of a namespace, in which `"*"` stands for any one label."""

    match_type: NamespaceMatchType
    path: NamespacePath


class ListNamespacesOp(NamedTuple):
    """Asks for a sorted list of namespaces."""

    match_conditions: tuple[MatchCondition, ...] | None = None
    max_depth: int | None = None
    limit: int = 100
    offset: int = 0


Op: TypeAlias = GetOp | SearchOp | PutOp | ListNamespacesOp
Result: TypeAlias = Item | list[Item] | list[SearchItem] | list[tuple[str, ...]] | None


class TTLConfig(TypedDict, total=False):
    """How items expire. Times are in minutes."""

    default_ttl: float | None
    """The life of an item that is put without `ttl=`. By default it has no end."""
    refresh_on_read: bool
    """Whether a get or a search starts an item's life again. True by default."""
    omit_expired: bool
    """Whether expired items are hidden before they are swept. True by default."""
    sweep_interval_minutes: float | None
    """How often a store that is in use deletes expired items. 5 by default."""


class IndexConfig(TypedDict, total=False):
    """How items are embedded for `search(query=...)`."""

    embed: Any
    """A sync or async function from texts to vectors, LangChain `Embeddings`, or `"provider:model"`."""
    dims: int
    """The length of each vector."""
    fields: list[str] | None
    """The paths of the text to embed. By default `["$"]`, the whole value."""


def validate_op_namespace(op: Op) -> None:
    """Raise `InvalidNamespaceError` unless `op` names a namespace, or a part of one, that can exist."""
    if isinstance(op, ListNamespacesOp):
        paths = [condition.path for condition in op.match_conditions or ()]
    else:
        paths = [op[0]]
    for path in paths:
        if not isinstance(path, tuple | list):
            raise InvalidNamespaceError(
                f"A namespace is a tuple of strings. Write ({path!r},), not {path!r}."
            )
        for label in path:
            if not (isinstance(label, str) and label and "." not in label and "\0" not in label):
                raise InvalidNamespaceError(
                    f"The label {label!r} in the namespace {path!r} is not valid. "
                    "Use a non-empty string without periods."
                )
    if isinstance(op, PutOp) and op.value is not None and not op.namespace:
        raise InvalidNamespaceError("A namespace cannot be empty. Give it a label, as in ('memories',).")
