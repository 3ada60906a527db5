"""The routes of the store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import msgspec

from aiograph.server._api.parsing import Fields, Limit, Object, Offset
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._problems import Problem
from aiograph.store._private import store_for
from aiograph.store.base import NOT_PROVIDED, BaseStore, InvalidNamespaceError

routes = Routes()
_Key = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$", max_length=1024)]


@contextmanager
def _store(call: ApiCall) -> Iterator[BaseStore]:
    try:
        yield store_for(call.owner, call.service.site.store)
    except InvalidNamespaceError as error:
        raise Problem(422, f"namespace: {error}") from None
    except (ValueError, NotImplementedError) as error:
        raise Problem(422, str(error)) from None


class Address(Fields):
    namespace: tuple[str, ...]
    key: _Key


class ItemPut(Address):
    value: Object
    index: bool | list[str] = True
    ttl: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None


@routes.add("PUT", "/store/items", returns=None)
async def put_item(call: ApiCall, body: ItemPut) -> None:
    """Write an item."""
    index: Literal[False] | list[str] | None = None if body.index is True else body.index
    with _store(call) as store:
        await store.aput(body.namespace, body.key, body.value, index, ttl=body.ttl or NOT_PROVIDED)


class ItemQuery(Fields):
    namespace: str
    """Its labels, joined by periods."""
    key: _Key
    refresh_ttl: bool | None = None


@routes.add("GET", "/store/items")
async def get_item(call: ApiCall, query: ItemQuery) -> Any:
    """An item, or null."""
    with _store(call) as store:
        item = await store.aget(tuple(query.namespace.split(".")), query.key, refresh_ttl=query.refresh_ttl)
    return msgspec.Raw(b"null") if item is None else item.dict()


@routes.add("DELETE", "/store/items", returns=None)
async def delete_item(call: ApiCall, body: Address) -> None:
    """Delete an item, if it exists."""
    with _store(call) as store:
        await store.adelete(body.namespace, body.key)


class ItemSearch(Fields):
    namespace_prefix: tuple[str, ...] = ()
    filter: Object | None = None
    query: str | None = None
    limit: Limit = 10
    offset: Offset = 0
    refresh_ttl: bool | None = None


@routes.add("POST", "/store/items/search")
async def search_items(call: ApiCall, body: ItemSearch) -> Object:
    """The items under a namespace that match."""
    options = msgspec.structs.asdict(body)
    with _store(call) as store:
        return {
            "items": [item.dict() for item in await store.asearch(options.pop("namespace_prefix"), **options)]
        }


class NamespaceSearch(Fields):
    prefix: tuple[str, ...] | None = None
    suffix: tuple[str, ...] | None = None
    max_depth: Limit | None = None
    limit: Limit = 100
    offset: Offset = 0


@routes.add("POST", "/store/namespaces")
async def list_namespaces(call: ApiCall, body: NamespaceSearch) -> Object:
    """The namespaces that hold items."""
    with _store(call) as store:
        return {"namespaces": await store.alist_namespaces(**msgspec.structs.asdict(body))}
