"""The routes of assistants. Each graph is one, and there are no others."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from starlette.responses import Response

from aiograph._facade import plan_of, timestamp
from aiograph.graph._json_schema import json_schema
from aiograph.server._api.parsing import Fields, Limit, Object, Offset
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._api.views import selected
from aiograph.server._responses import Json
from aiograph.server._site import Assistant, Graph
from aiograph.server._threads import contains

routes = Routes()


def _view(assistant: Assistant) -> Object:
    return {
        "assistant_id": assistant.id,
        "graph_id": assistant.name,
        "name": assistant.name,
        "description": None,
        "config": {},
        "context": {},
        "metadata": {"created_by": "system"},
        "version": 1,
        "created_at": timestamp(assistant.created_at),
        "updated_at": timestamp(assistant.created_at),
    }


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


def _matching(call: ApiCall, wanted: AssistantFilter) -> list[Object]:
    return [
        view
        for view in map(_view, call.service.site.assistants)
        if wanted.graph_id in (None, view["graph_id"])
        and wanted.name.lower() in view["name"].lower()
        and contains(view["metadata"], wanted.metadata or {})
    ]


@routes.add("POST", "/assistants/search")
async def search_assistants(call: ApiCall, body: AssistantSearch) -> Response:
    """The assistants that match."""
    found, end = _matching(call, body), body.offset + body.limit
    found.sort(key=lambda view: view[body.sort_by or "created_at"], reverse=body.sort_order == "desc")
    headers = {"X-Pagination-Total": str(len(found))}
    if end < len(found):
        headers["X-Pagination-Next"] = str(end)
    return Json([selected(view, body.select) for view in found[body.offset : end]], headers=headers)


@routes.add("POST", "/assistants/count")
async def count_assistants(call: ApiCall, body: AssistantFilter) -> int:
    """How many assistants match."""
    return len(_matching(call, body))


@routes.add("GET", "/assistants/{assistant_id}")
async def get_assistant(call: ApiCall, assistant_id: str) -> Object:
    """An assistant, by its id or its graph's name."""
    return _view(call.service.site.assistants.find(assistant_id))


class GraphQuery(Fields):
    xray: Annotated[str, msgspec.Meta(pattern="^(true|false|[0-9]{1,3})$")] = "false"


@routes.add("GET", "/assistants/{assistant_id}/graph")
async def get_graph(call: ApiCall, assistant_id: str, query: GraphQuery) -> Object:
    """A graph's nodes and edges."""
    xray = int(query.xray) if query.xray.isdigit() else query.xray == "true"
    return call.service.site.assistants.find(assistant_id).graph.get_graph(xray=xray).to_json()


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
    assistant = call.service.site.assistants.find(assistant_id)
    return _schemas(assistant.name, assistant.graph)


class SubgraphsQuery(Fields):
    recurse: bool = False


@routes.add("GET", "/assistants/{assistant_id}/subgraphs/{namespace}")
@routes.add("GET", "/assistants/{assistant_id}/subgraphs")
async def get_subgraphs(
    call: ApiCall, assistant_id: str, query: SubgraphsQuery, namespace: str | None = None
) -> Object:
    """The schemas of a graph's subgraphs."""
    assistant = call.service.site.assistants.find(assistant_id)
    found = assistant.graph.get_subgraphs(namespace=namespace, recurse=query.recurse)
    return {name: _schemas(assistant.name, graph) for name, graph in found}
