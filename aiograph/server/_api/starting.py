"""From a client's request for a run to that run, whichever route it came by."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import anyio
import msgspec

from aiograph._facade import is_by_id
from aiograph.server._access import Caller
from aiograph.server._api import inputs
from aiograph.server._api.parsing import Fields, Object
from aiograph.server._chunks import Mode
from aiograph.server._ledger import runs
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._orders import Order
from aiograph.server._problems import Problem, check_id
from aiograph.server._protocol import PROTOCOL
from aiograph.server._runs import RunHandle, Strategy, Terms
from aiograph.server._service import Service
from aiograph.server._site import Assistant
from aiograph.types import Command, Durability


class RunSettings(Fields):
    """What a run and a cron have in common."""

    assistant_id: str
    input: Any = None
    config: inputs.ConfigFields | None = None
    context: Object | None = None
    metadata: Object | None = None
    interrupt_before: Literal["*"] | list[str] | None = None
    interrupt_after: Literal["*"] | list[str] | None = None
    stream_mode: Mode | list[Mode] | None = None
    """The default is "values"."""
    stream_subgraphs: bool = False
    stream_resumable: bool = True
    """Every stream can be resumed."""
    durability: Durability | None = None
    checkpoint_during: bool | None = None
    multitask_strategy: Strategy = "enqueue"
    webhook: Annotated[str, msgspec.Meta(max_length=4096)] | None = None


class RunCreate(RunSettings):
    after_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0
    command: inputs.CommandFields | None = None
    checkpoint: inputs.CheckpointRef | None = None
    checkpoint_id: str | None = None
    strict_resume: bool = True
    """Every answer is checked."""
    if_not_exists: Literal["create", "reject"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "continue"
    on_completion: Literal["delete", "keep"] | None = None
    feedback_keys: list[str] | None = None
    """For LangSmith. It has no effect."""
    langsmith_tracer: Object | None = None
    """For LangSmith. It has no effect."""


async def prepare(
    service: Service,
    caller: Caller,
    thread_id: str | None,
    body: RunCreate,
    *,
    key: str | None = None,
    streamed: bool = False,
    background: bool = False,
) -> tuple[Assistant, Order, Terms]:
    assistant, made = await service.catalog.to_run(caller, body.assistant_id)
    if body.command is not None and body.input is not None:
        raise Problem(422, "Give input or command, not both. A command can carry an update.")
    if thread_id is not None and body.on_completion == "delete":
        raise Problem(422, "on_completion 'delete' is for a run without a thread. Delete the thread instead.")
    given = (body.config and body.config.configurable) or {}
    config, context = inputs.client_config(body.config, body.metadata, thread_id), body.context
    if made is not None:
        config = inputs.over(made["config"], config)
        names = {"assistant_id": made["assistant_id"], "assistant_version": made["version"]}
        config["metadata"] = {**config.get("metadata", {}), **names}
        context = {**made["context"], **(context or {})} or None
    options = {
        "context": context,
        "interrupt_before": body.interrupt_before,
        "interrupt_after": body.interrupt_after,
        "durability": body.durability or ("exit" if body.checkpoint_during is False else None),
    }
    modes = "values" if body.stream_mode is None else body.stream_mode
    order = Order(
        body.input if body.command is None else body.command.command(),
        [modes] if isinstance(modes, str) else [*modes],
        body.stream_subgraphs,
        config,
        {name: value for name, value in options.items() if value is not None},
        _fork(body, given),
        discard=thread_id is None and body.on_completion != "keep",
        from_client=True,
        webhook=body.webhook,
    )
    if body.webhook is not None:
        service.webhooks.allowed.check(body.webhook)

    async def store_what_is_due(row: ServedRun) -> None:
        if body.after_seconds:
            await service.delays.add(row, body.after_seconds)
        if body.webhook is not None:
            await service.webhooks.promise(row.run_id, body.webhook, body.after_seconds)

    if thread_id is not None and body.command is None and (given.get(_RESUMING) or given.get(_ANSWERS)):
        await _continue_for_parent(service, caller, thread_id, order, given)
    terms = Terms(
        caller=caller,
        thread_id=thread_id,
        create_thread=body.if_not_exists == "create",
        strategy=body.multitask_strategy,
        request_key=key,
        streamed=streamed,
        background=background,
        delay=body.after_seconds,
        before_accepting=store_what_is_due,
    )
    return assistant, order, terms


def _fork(body: RunCreate, configurable: Object) -> Object:
    named = configurable.get("checkpoint_id")
    checkpoint_id = body.checkpoint_id or (named if isinstance(named, str) and not body.checkpoint else None)
    return inputs.position(body.checkpoint, checkpoint_id) if body.checkpoint or checkpoint_id else {}


_RESUMING, _ANSWERS = "__pregel_resuming", "__pregel_resume_map"
_PAUSING_SECONDS = 30.0


async def _continue_for_parent(
    service: Service, caller: Caller, thread_id: str, order: Order, given: Object
) -> None:
    """A `RemoteGraph` node that runs again sends its input again, with its parent's answers in the config."""
    threads = service.threads
    if (thread := await threads.lookup(thread_id)) is None or (
        not caller.rules and thread.owner != caller.name
    ):
        return
    with anyio.move_on_after(_PAUSING_SECONDS):  # It stops reading at a question, before that run has ended.
        for row in await service.site.ledger.aread(runs.unfinished, None, thread_id):
            await service.following.end(service.runs.handle(row))
    if threads.assistant(thread) is None:
        return
    state = await service.threads.state(thread, {})
    answers = given[_ANSWERS] if is_by_id(given.get(_ANSWERS)) else {}
    if resume := {
        question.id: answers[question.id] for question in state.interrupts if question.id in answers
    }:
        order.input = Command(resume=resume)
    elif state.next and given.get(_RESUMING):
        order.input = None


async def start(
    service: Service,
    caller: Caller,
    thread_id: str | None,
    body: RunCreate,
    *,
    key: str | None = None,
    streamed: bool = False,
    background: bool = False,
) -> RunHandle:
    assistant, order, terms = await prepare(
        service, caller, thread_id, body, key=key, streamed=streamed, background=background
    )
    if background and thread_id is not None and body.stream_mode is None:
        last = await service.threads.last_order(check_id("thread_id", thread_id))
        if last is not None and PROTOCOL in last.modes:  # A page that shows the thread then gets its tokens.
            order.modes.append(PROTOCOL)
    return await service.runs.start(assistant, order, terms)
