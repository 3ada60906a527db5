"""What the page changes. These routes are its own: they give JSON its types, then do as the API does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from aiograph._facade import ThreadReader, mentions, plan_at, plan_of, shown_values
from aiograph._inspection.forms import fit_context, fit_input, fit_update
from aiograph._inspection.history import History
from aiograph._inspection.typed import MisfitError
from aiograph.constants import ROOT
from aiograph.server._api import starting, states
from aiograph.server._api.inputs import CheckpointRef, CommandFields, position
from aiograph.server._api.parsing import Fields, Object
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._problems import Problem
from aiograph.types import Overwrite, StateUpdate

routes = Routes()
_BUSY = "A run is under way on this thread. Wait for it to end, or stop it."


@contextmanager
def _fitting() -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise Problem(422, str(error)) from None


class Run(Fields):
    thread: str
    graph: str
    input: Any = None
    answers: Object | None = None
    context: Object | None = None
    checkpoint: CheckpointRef | None = None


@routes.add("POST", "/inspector/run")
async def run(call: ApiCall, body: Run) -> Object:
    """On a thread that has run before, it has the assistant, config and context of the last run."""
    service, last, values = call.service, None, dict[str, Any]()
    if await service.threads.lookup(body.thread) is not None:
        if (await service.threads.get(call.caller, body.thread)).status == "busy":
            raise Problem(409, _BUSY)
        last, saved = (
            await service.threads.last_order(body.thread),
            await History(service.site.saver, body.thread).load(),
        )
        values = saved.checkpoint.values if saved else values
    request = starting.RunCreate(
        assistant_id=body.graph,
        input=body.input,
        command=None if body.answers is None else CommandFields(resume=body.answers),
        checkpoint=body.checkpoint,
        stream_mode=["values", "messages-tuple"],
        stream_subgraphs=True,
        multitask_strategy="reject",
        if_not_exists="create",
    )
    assistant, order, terms = await starting.prepare(service, call.caller, body.thread, request)
    order.config = order.config if last is None else last.config
    context = body.context if body.context is not None or last is None else last.options.get("context")
    if body.input is not None or context is body.context:
        if assistant.factory is not None:  # Its code runs only for a caller who may start this run.
            await service.runs.permit(assistant, order, terms, await service.threads.lookup(body.thread))
        config = partial(order.given_by(call.caller).config_at, assistant, call.caller.name, body.thread)
        async with service.site.graph(assistant, "threads.read", config, context) as graph:
            plan = plan_of(graph)
        with _fitting():
            order.input = order.input if body.input is None else fit_input(plan, body.input, values)
            context = fit_context(plan, context) if context is body.context else context
    if context is not None:
        order.options["context"] = context
    handle = await service.runs.start(assistant, order, replace(terms, background=True))
    return {"run_id": handle.row.run_id}


class Edit(Fields):
    thread: str
    values: Any = None
    replaces: bool = False
    as_node: str | None = None
    seen: str | None = None
    """The id of the checkpoint that the edit was typed for."""
    checkpoint: CheckpointRef | None = None


@routes.add("POST", "/inspector/edit", returns=None)
async def edit(call: ApiCall, body: Edit) -> None:
    """Each value gets the type of its key, or of the value that it replaces."""
    row = await call.service.threads.get(call.caller, body.thread, "update", {"metadata": {}})
    if row.status == "busy":
        raise Problem(409, _BUSY)
    where, values = position(body.checkpoint), body.values
    async with call.service.threads.graph(row) as graph:
        root = plan_of(graph)
        reader = ThreadReader(
            call.service.site.saver, {"configurable": {**where, "thread_id": body.thread}}, root
        )
        saved = await reader.load(reader.ns, reader.checkpoint_id)
    if saved is not None and body.seen not in (None, saved.checkpoint.id):
        raise Problem(409, "The thread has moved on since this form was opened. Cancel, and edit it again.")
    if values is not None and saved is not None:
        if (plan := plan_at(root, reader.ns, mentions(saved.checkpoint))) is None:
            raise Problem(422, "The code of this subgraph cannot be found, so its state cannot be edited.")
        stored = saved.view if saved.is_head and saved.view is not None else saved.checkpoint.values
        old = stored.get(ROOT) if plan.schema.is_root else shown_values(plan, stored, saved.checkpoint)
        with _fitting():
            values = fit_update(plan, values, old, replaces=body.replaces)
        if body.replaces:
            values = (
                Overwrite(values) if plan.schema.is_root else {k: Overwrite(v) for k, v in values.items()}
            )
    await states.edit(call, row, where, [[StateUpdate(values, body.as_node)]], "The update")
