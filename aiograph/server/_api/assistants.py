"""The routes of assistants: a graph with a config and a context, kept in versions."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Literal

import msgspec
from starlette.responses import Response

from aiograph._facade import plan_of
from aiograph.checkpoint._records import new_id
from aiograph.graph._json_schema import json_schema
from aiograph.server._access import Scope
from aiograph.server._api import inputs
from aiograph.server._api.parsing import Fields, Limit, Object, Offset
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._api.threads import delete_thread
from aiograph.server._api.views import selected
from aiograph.server._crons import crons_with, remove_cron
from aiograph.server._ledger import assistants
from aiograph.server._ledger.threads import Selection
from aiograph.server._orders import Order
from aiograph.server._problems import Problem
from aiograph.server._responses import Json
from aiograph.server._site import Graph
from aiograph.server._threads import Wanted, contains

routes = Routes()
_Version = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class AssistantPatch(Fields):
    graph_id: str | None = None
    name: str | None = None
    description: str | None = None
    config: inputs.ConfigFields | None = None
    context: Object | None = None
    metadata: Object = msgspec.field(default_factory=dict)

    def given(self, call: ApiCall) -> Object:
        fields = {name: getattr(self, name) for name in AssistantPatch.__struct_fields__}
        if self.graph_id is not None:
            fields["graph_id"] = call.service.site.assistants.find(self.graph_id).name
        if self.config is not None:
            fields["config"] = inputs.client_config(self.config, None, None)
        return fields


def _stored(value: Object) -> Object:
    """The fields that a version has, of what an `Auth` has seen and may have changed."""
    return {name: value[name] for name in AssistantPatch.__struct_fields__ if value.get(name) is not None}


class AssistantCreate(AssistantPatch):
    assistant_id: str | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"


@routes.add("POST", "/assistants")
async def create_assistant(call: ApiCall, body: AssistantCreate) -> Object:
    """Make an assistant of a graph."""
    if body.graph_id is None:
        raise Problem(422, "An assistant needs the graph_id of one of the server's graphs.")
    catalog, assistant_id = call.service.catalog, body.assistant_id or new_id()
    value = {"name": "Untitled", "config": {}, "context": {}, **_stored(body.given(call))}
    value.update(assistant_id=assistant_id, if_exists=body.if_exists)
    scope = await call.caller.scope("assistants", "create", value)
    made = await catalog.create(call.caller.name, assistant_id, {"description": None, **_stored(value)})
    if made is None and body.if_exists == "do_nothing" and await catalog.lookup(scope, assistant_id):
        made = await catalog.get(call.caller, assistant_id)
    if made is None:
        raise Problem(409, f"The assistant_id {assistant_id!r} is taken. Choose another, or leave it out.")
    return made.view


class AssistantFilter(Fields):
    graph_id: str | None = None
    name: str = ""
    metadata: Object | None = None


class AssistantSearch(AssistantFilter):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] | None = None
    sort_order: Literal["asc", "desc"] = "asc"
    select: list[str] | None = None


async def _matching(call: ApiCall, wanted: AssistantFilter) -> list[Object]:
    value = {**msgspec.structs.asdict(wanted), "metadata": wanted.metadata or {}}
    scope = await call.caller.scope("assistants", "search", value)
    return [
        view
        for _, view in await call.service.catalog.within(scope)
        if wanted.graph_id in (None, view["graph_id"])
        and wanted.name.lower() in view["name"].lower()
        and contains(view["metadata"], value["metadata"])
    ]


@routes.add("POST", "/assistants/search")
async def search_assistants(call: ApiCall, body: AssistantSearch) -> Response:
    """The assistants that match."""
    found, end = await _matching(call, body), body.offset + body.limit
    found.sort(key=lambda view: view[body.sort_by or "created_at"], reverse=body.sort_order == "desc")
    headers = {"X-Pagination-Total": str(len(found))}
    if end < len(found):
        headers["X-Pagination-Next"] = str(end)
    return Json([selected(view, body.select) for view in found[body.offset : end]], headers=headers)


@routes.add("POST", "/assistants/count")
async def count_assistants(call: ApiCall, body: AssistantFilter) -> int:
    """How many assistants match."""
    return len(await _matching(call, body))


@routes.add("GET", "/assistants/{assistant_id}")
async def get_assistant(call: ApiCall, assistant_id: str) -> Object:
    """An assistant, by its id or its graph's name."""
    return (await call.service.catalog.get(call.caller, assistant_id)).view


async def _changed(call: ApiCall, assistant_id: str) -> Object:
    if (entry := await call.service.catalog.lookup(Scope(None), assistant_id)) is None:
        raise call.service.site.assistants.missing(assistant_id)
    return entry.view


@routes.add("PATCH", "/assistants/{assistant_id}")
async def update_assistant(call: ApiCall, assistant_id: str, body: AssistantPatch) -> Object:
    """Make a new version, and use it. Metadata is merged, and any other field is replaced."""
    await call.service.catalog.get(call.caller, assistant_id, "update", value := body.given(call))
    await call.service.catalog.change(assistant_id, _stored(value))
    return await _changed(call, assistant_id)


class VersionSearch(Fields):
    metadata: Object = msgspec.field(default_factory=dict)
    limit: Limit = 10
    offset: Offset = 0


@routes.add("POST", "/assistants/{assistant_id}/versions")
async def list_versions(call: ApiCall, assistant_id: str, body: VersionSearch) -> list[Object]:
    """An assistant's versions, newest first."""
    versions = await call.service.catalog.versions(await call.service.catalog.get(call.caller, assistant_id))
    return [each for each in versions if contains(each["metadata"], body.metadata)][body.offset :][
        : body.limit
    ]


class VersionChoice(Fields):
    version: _Version


@routes.add("POST", "/assistants/{assistant_id}/latest")
async def choose_version(call: ApiCall, assistant_id: str, body: VersionChoice) -> Object:
    """Use another version for new runs."""
    value: Object = {"version": body.version, "metadata": {}}
    await call.service.catalog.get(call.caller, assistant_id, "update", value)
    if not await call.service.site.ledger.awrite(assistants.use, assistant_id, body.version):
        raise Problem(404, f"The assistant {assistant_id!r} has no version {body.version}.")
    return await _changed(call, assistant_id)


class DeleteQuery(Fields):
    delete_threads: bool = False


@routes.add("DELETE", "/assistants/{assistant_id}", returns=None)
async def delete_assistant(call: ApiCall, assistant_id: str, query: DeleteQuery) -> None:
    """Remove an assistant with its versions and crons. `delete_threads` adds those that it ran on last."""
    service = call.service
    await service.catalog.get(call.caller, assistant_id, "delete")
    if query.delete_threads:
        scope = await call.caller.scope("threads", "search", {"metadata": {}})
        found = service.threads.matching(
            Selection(scope.owner), Wanted(scope, {"assistant_id": assistant_id}, None)
        )
        for row in [row async for row in found]:
            await delete_thread(call, row.thread_id)
    for cron in await crons_with(service.due, "assistant_id", assistant_id):
        await remove_cron(service.due, cron)
    await service.site.ledger.awrite(assistants.remove, assistant_id)


@asynccontextmanager
async def _graph(call: ApiCall, assistant_id: str) -> AsyncIterator[tuple[str, Graph]]:
    site, view = call.service.site, (await call.service.catalog.get(call.caller, assistant_id)).view
    assistant = site.assistants.find(view["graph_id"])
    order = Order(None, [], config=view["config"]).given_by(call.caller)
    config = partial(order.config_at, assistant, call.caller.name, None)
    async with site.graph(assistant, "assistants.read", config, view["context"] or None) as graph:
        yield assistant.name, graph


class GraphQuery(Fields):
    xray: Annotated[str, msgspec.Meta(pattern="^(true|false|[0-9]{1,3})$")] = "false"


@routes.add("GET", "/assistants/{assistant_id}/graph")
async def get_graph(call: ApiCall, assistant_id: str, query: GraphQuery) -> Object:
    """A graph's nodes and edges."""
    xray = int(query.xray) if query.xray.isdigit() else query.xray == "true"
    async with _graph(call, assistant_id) as (_, graph):
        return graph.get_graph(xray=xray).to_json()


def _schemas(name: str, graph: Graph) -> Object:
    context, classes = graph.get_context_jsonschema(), plan_of(graph).schema.classes
    return {
        "graph_id": name,
        "input_schema": graph.get_input_jsonschema(),
        "output_schema": graph.get_output_jsonschema(),
        "state_schema": json_schema(classes[0]) if classes else None,
        "config_schema": context,
        "context_schema": context,
    }


@routes.add("GET", "/assistants/{assistant_id}/schemas")
async def get_schemas(call: ApiCall, assistant_id: str) -> Object:
    """The JSON Schemas of a graph's input, output, state and context."""
    async with _graph(call, assistant_id) as (name, graph):
        return _schemas(name, graph)


class SubgraphsQuery(Fields):
    recurse: bool = False


@routes.add("GET", "/assistants/{assistant_id}/subgraphs/{namespace}")
@routes.add("GET", "/assistants/{assistant_id}/subgraphs")
async def get_subgraphs(
    call: ApiCall, assistant_id: str, query: SubgraphsQuery, namespace: str | None = None
) -> Object:
    """The schemas of a graph's subgraphs."""
    async with _graph(call, assistant_id) as (name, graph):
        found = graph.get_subgraphs(namespace=namespace, recurse=query.recurse)
        return {path: _schemas(name, inner) for path, inner in found}
