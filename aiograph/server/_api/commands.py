"""The commands of the agent streaming protocol. It lets clients add fields, so unknown ones are ignored."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

import msgspec
from starlette.exceptions import HTTPException

from aiograph._facade import is_by_id, plan_of
from aiograph._suggest import suggest
from aiograph.server._api import inputs, states
from aiograph.server._api.parsing import Limit, Object, checked
from aiograph.server._api.routing import ApiCall
from aiograph.server._api.starting import RunCreate, prepare
from aiograph.server._ledger.threads import ServedThread
from aiograph.server._problems import Problem
from aiograph.server._protocol import PROTOCOL
from aiograph.server._runs import Strategy
from aiograph.server._thread_streams import SPAN
from aiograph.types import StateSnapshot

_CODES = {
    401: "permission_denied",
    403: "permission_denied",
    409: "invalid_argument",
    422: "invalid_argument",
}


class ProtocolCommand(msgspec.Struct):
    id: int
    method: str
    params: Object = msgspec.field(default_factory=dict)


class _Running(msgspec.Struct, kw_only=True):
    config: inputs.ConfigFields | None = None
    context: Object | None = None
    metadata: Object | None = None
    multitask_strategy: Strategy = "enqueue"


async def _run(call: ApiCall, thread_id: str, assistant_id: str, params: _Running, **what: Any) -> Object:
    shared = {name: getattr(params, name) for name in _Running.__struct_fields__}
    body = RunCreate(assistant_id, if_not_exists="create", **shared, **what)
    assistant, order, terms = await prepare(call.service, call.caller, thread_id, body, background=True)
    order.modes = [PROTOCOL]
    row = (await call.service.runs.start(assistant, order, terms)).row
    meta = {"applied_through_seq": row.place * SPAN - 1}
    return {"result": {"run_id": row.run_id, "thread_id": thread_id}, "meta": meta}


class _Start(_Running, kw_only=True):
    assistant_id: str
    input: Any = None


async def _start(call: ApiCall, thread_id: str, params: _Start) -> Object:
    if await _is_answer(call, thread_id, params):
        command = inputs.CommandFields(resume=params.input)
        return await _run(call, thread_id, params.assistant_id, params, command=command)
    return await _run(call, thread_id, params.assistant_id, params, input=params.input)


async def _is_answer(call: ApiCall, thread_id: str, params: _Start) -> bool:
    """On a paused thread the protocol takes the input for the answer. A new message must not approve."""
    threads = call.service.threads
    if params.input is None or (thread := await threads.lookup(thread_id)) is None:
        return False
    if thread.status != "interrupted" or threads.assistant(thread) is None:
        return False
    if not isinstance(params.input, dict):
        return True
    async with threads.graph(await threads.get(call.caller, thread_id)) as graph:
        return bool(params.input) and params.input.keys().isdisjoint(plan_of(graph).input_keys)


async def _last_assistant(call: ApiCall, thread_id: str) -> str:
    thread = await call.service.threads.get(call.caller, thread_id)
    own = call.service.threads.require_assistant(thread)
    return str(call.service.threads.metadata(thread).get("assistant_id", own.id))


class _Answer(msgspec.Struct):
    interrupt_id: str
    response: Any = None


class _Respond(_Running, kw_only=True):
    interrupt_id: str | None = None
    response: Any = None
    responses: list[_Answer] = msgspec.field(default_factory=list)
    update: Object | list[tuple[str, Any]] | None = None
    goto: str | inputs.SendTo | list[str | inputs.SendTo] | None = None


async def _respond(call: ApiCall, thread_id: str, params: _Respond) -> Object:
    answers = {each.interrupt_id: each.response for each in params.responses}
    if params.interrupt_id is not None:
        answers[params.interrupt_id] = params.response
    if not is_by_id(answers):
        raise Problem(422, "input.respond needs the interrupt_id of an input.requested event, or responses.")
    command = inputs.CommandFields(answers, params.update, params.goto)
    return await _run(call, thread_id, await _last_assistant(call, thread_id), params, command=command)


class _Fork(_Running, kw_only=True):
    checkpoint_id: str
    input: Any = None


async def _fork(call: ApiCall, thread_id: str, params: _Fork) -> Object:
    assistant_id = await _last_assistant(call, thread_id)
    return await _run(
        call, thread_id, assistant_id, params, input=params.input, checkpoint_id=params.checkpoint_id
    )


class _Place(msgspec.Struct):
    namespace: list[str] = msgspec.field(default_factory=list)

    def checkpoint(self) -> inputs.CheckpointRef:
        return inputs.CheckpointRef(checkpoint_ns="|".join(self.namespace))


class _Get(_Place):
    keys: list[str] | None = None


async def _get(call: ApiCall, thread_id: str, params: _Get) -> Object:
    select = None if params.keys is None else ["checkpoint", *(f"values.{key}" for key in params.keys)]
    asked = states.StateAt(checkpoint=params.checkpoint(), select=select or [])
    state = await states.get_state_at(call, thread_id, asked)
    result, at = {"values": state.get("values", {})}, state["checkpoint"]
    if at["checkpoint_id"]:
        result["checkpoint"] = {"id": at["checkpoint_id"], "ns": at["checkpoint_ns"]}
    return {"result": result}


class _List(_Place):
    limit: Limit = 10
    before: str | None = None


async def _list(call: ApiCall, thread_id: str, params: _List) -> Object:
    search = states.HistorySearch(params.limit, params.before, checkpoint=params.checkpoint())
    found = [
        {
            "id": state["checkpoint"]["checkpoint_id"],
            "timestamp": state["created_at"],
            "step": state["metadata"].get("step"),
            "metadata": state["metadata"],
        }
        for state in await states.search_history(call, thread_id, search)
    ]
    return {"result": {"checkpoints": found}}


async def _tree(call: ApiCall, thread_id: str, params: _Place) -> Object:
    """The root graph, and the subgraphs that have not finished."""
    thread: ServedThread = await call.service.threads.get(call.caller, thread_id)
    status = {"busy": "running", "interrupted": "interrupted", "error": "failed"}.get(
        thread.status, "completed"
    )

    def node(state: StateSnapshot, name: str) -> Object:
        ns = state.config["configurable"].get("checkpoint_ns")
        children = [node(t.state, t.name) for t in state.tasks if isinstance(t.state, StateSnapshot)]
        return {
            "namespace": ns.split("|") if ns else [],
            "status": status,
            "graph_name": name,
            "children": children,
        }

    return {"result": {"tree": node(await call.service.threads.state(thread, {}, True), thread.graph_id)}}


class _Inject(msgspec.Struct):
    message: Object


async def _inject(call: ApiCall, thread_id: str, params: _Inject) -> Object:
    await states.send_event(call, thread_id, states.Event("input", params.message))
    return {"result": {}}


_COMMANDS: dict[str, Callable[[ApiCall, str, Any], Awaitable[Object]]] = {
    "run.start": _start,
    "input.respond": _respond,
    "input.inject": _inject,
    "state.fork": _fork,
    "state.get": _get,
    "state.listCheckpoints": _list,
    "agent.getTree": _tree,
}
_PARAMS = {method: get_type_hints(handler)["params"] for method, handler in _COMMANDS.items()}


async def perform(call: ApiCall, thread_id: str, command: ProtocolCommand) -> Object:
    """The reply to a command. A refusal is raised, and `failure` makes a reply of it."""
    if (handler := _COMMANDS.get(command.method)) is None:
        message = f"There is no command {command.method!r:.80} here. {suggest(command.method, _COMMANDS)}"
        return {"type": "error", "id": command.id, "error": "unknown_command", "message": message}
    params = {"multitask_strategy": command.params.get("multitaskStrategy"), **command.params}
    reply = await handler(call, thread_id, checked(params, _PARAMS[command.method], "params"))
    return {"type": "success", "id": command.id, **reply}


def failure(id: int | None, problem: HTTPException) -> Object:
    code = _CODES.get(problem.status_code, "unknown_error")
    if str(problem.detail).startswith("command.resume:"):
        code = "no_such_interrupt"
    elif problem.status_code == 404:
        code = "no_such_checkpoint" if str(problem.detail).startswith("checkpoint:") else "invalid_argument"
    return {"type": "error", "id": id, "error": code, "message": str(problem.detail)}
