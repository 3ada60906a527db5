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
        yield store_for(call.caller.private_name, call.service.site.store)
    except InvalidNamespaceError as error:
        raise Problem(422, f"namespace: {error}") from None
    except (ValueError, NotImplementedError) as error:
        raise Problem(422, str(error)) from None


async def _permitted(call: ApiCall, action: str, **value: Any) -> Object:
    """The request's fields, as the handler of an `Auth` leaves them. It may move the namespace."""
    await call.caller.scope("store", action, value)
    return {**value, "namespace": tuple(value["namespace"] or ())}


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
    put = await _permitted(call, "put", namespace=body.namespace, key=body.key, value=body.value, index=index)
    with _store(call) as store:
        await store.aput(
            put["namespace"], put["key"], put["value"], put["index"], ttl=body.ttl or NOT_PROVIDED
        )


class ItemQuery(Fields):
    namespace: str
    """Its labels, joined by periods."""
    key: _Key
    refresh_ttl: bool | None = None


@routes.add("GET", "/store/items")
async def get_item(call: ApiCall, query: ItemQuery) -> Any:
    """An item, or null."""
    asked = await _permitted(call, "get", namespace=tuple(query.namespace.split(".")), key=query.key)
    with _store(call) as store:
        item = await store.aget(asked["namespace"], asked["key"], refresh_ttl=query.refresh_ttl)
    return msgspec.Raw(b"null") if item is None else item.dict()


@routes.add("DELETE", "/store/items", returns=None)
async def delete_item(call: ApiCall, body: Address) -> None:
    """Delete an item, if it exists."""
    asked = await _permitted(call, "delete", namespace=body.namespace, key=body.key)
    with _store(call) as store:
        await store.adelete(asked["namespace"], asked["key"])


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
    asked = await _permitted(call, "search", namespace=options.pop("namespace_prefix"), **options)
    with _store(call) as store:
        found = await store.asearch(asked["namespace"], **{name: asked[name] for name in options})
    return {"items": [item.dict() for item in found]}


class NamespaceSearch(Fields):
    prefix: tuple[str, ...] | None = None
    suffix: tuple[str, ...] | None = None
    max_depth: Limit | None = None
    limit: Limit = 100
    offset: Offset = 0


@routes.add("POST", "/store/namespaces")
async def list_namespaces(call: ApiCall, body: NamespaceSearch) -> Object:
    """The namespaces that hold items."""
    options = msgspec.structs.asdict(body)
    asked = await _permitted(call, "list_namespaces", namespace=options.pop("prefix"), **options)
    with _store(call) as store:
        prefix = asked["namespace"] or None
        return {
            "namespaces": await store.alist_namespaces(
                prefix=prefix, **{name: asked[name] for name in options}
            )
        }
