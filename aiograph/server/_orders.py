"""What a run is asked to do, and what came of it. Either is stored, so any process can take the run on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from aiograph._facade import RECURSION_LIMIT, SERVER_KEY, builder_of, fields_of, parse_options, plan_of
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.constants import START
from aiograph.runtime import ServerInfo
from aiograph.server._access import Caller, User
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._problems import Problem
from aiograph.server._site import Assistant, Graph, Site
from aiograph.types import Command, RunnableConfig


@dataclass(slots=True)
class Order:
    input: Any
    modes: list[str]
    """The API's stream modes."""
    subgraphs: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the graph's call."""
    checkpoint: dict[str, Any] = field(default_factory=dict)
    """The part of `configurable` that names a snapshot to run from."""
    discard: bool = False
    """Whether the thread's checkpoints go when the run ends."""
    from_client: bool = False
    """Whether it came through the API. Only then is it checked as a client's, and shown to clients."""
    claims: dict[str, Any] | None = None
    """What the auth hook said about the caller, if that was more than a name."""
    shared: bool = False
    """Whether an `Auth` let it in, so that the store is not the caller's own."""
    wakes: int | None = None
    """For a run that a deadline or an event has caused: see `GraphCall`."""
    webhook: str | None = None

    def dump(self) -> bytes:
        return dumps([getattr(self, name) for name in Order.__slots__], "The run's input, config or context")

    @staticmethod
    def load(code: bytes, assistant: Assistant | None) -> Order:
        if assistant is None or assistant.graph is None:
            return Order(*loads(code))
        plan = plan_of(assistant.graph)
        return Order(*loads(code, [*plan.schema.classes, *filter(None, [plan.context_schema])]))

    @staticmethod
    def stored(site: Site, place: int, graph_id: str, body: bytes) -> Order | None:
        """From a run's columns. A finished run's has no input."""
        code = body and site.envelope.unwrap(body)
        if code and not place:
            code = Outcome.load(code).order
        return Order.load(code, site.assistants.get(graph_id)) if code else None

    @property
    def identity(self) -> str | None:
        """The name of the caller who gave it, if the auth hook gave more than a name."""
        return None if self.claims is None else User(self.claims).identity

    def without_input(self) -> Order:
        return replace(self, input=None, checkpoint={}, wakes=None, webhook=None)

    def given_by(self, caller: Caller) -> Order:
        if caller.user is not None:
            self.claims, self.shared = caller.user.claims, caller.rules is not None
        return self

    def fit(self, graph: Graph) -> None:
        """Refuse what the graph cannot take."""
        if self.from_client:
            _check_clients(self, graph)
            if "context" not in self.options and (context := _context_in(self.config, graph)) is not None:
                self.options["context"] = context
        try:
            parse_options(plan_of(graph), dict(self.options))
        except (ValueError, TypeError) as error:
            field = "" if str(error).startswith("interrupt_") else "context: "
            raise Problem(422, f"{field}{error}") from None

    def config_at(self, assistant: Assistant, owner: str, thread_id: str | None) -> RunnableConfig:
        assistant_id = self.config.get("metadata", {}).get("assistant_id", assistant.id)
        names = {"thread_id": thread_id, "graph_id": assistant.name, "assistant_id": assistant_id}
        configurable = {**self.config.get("configurable", {}), **self.checkpoint, **names}
        user = None if self.claims is None else User(self.claims)
        private = "" if self.shared else owner
        configurable[SERVER_KEY] = ServerInfo(assistant_id, assistant.name, user or owner or None, private)
        if user is not None:
            configurable.update(langgraph_auth_user=user, langgraph_auth_permissions=user.permissions)
        if name := owner if user is None else user.identity:
            configurable["langgraph_auth_user_id"] = name
        return {**self.config, "configurable": configurable}

    def config_for(self, run: ServedRun, assistant: Assistant) -> RunnableConfig:
        config = self.config_at(assistant, run.owner, run.thread_id)
        config["metadata"], config["run_id"] = (
            {**config.get("metadata", {}), "run_id": run.run_id},
            run.run_id,
        )
        return config


def _check_clients(order: Order, graph: Graph) -> None:
    plan = plan_of(graph)
    keyed = plan.entry.name == START and not plan.schema.is_root
    if keyed and not isinstance(order.input, dict | Command | None):
        raise Problem(
            422, f"input must be an object with keys of the state: {', '.join(sorted(plan.input_keys))}."
        )
    bound = plan.config or {}
    for name, most in (
        ("recursion_limit", max(RECURSION_LIMIT, bound.get("recursion_limit", 0))),
        ("max_concurrency", bound.get("max_concurrency")),
    ):
        if most is not None and order.config.get(name, 0) > most:
            raise Problem(422, f"config.{name} can be at most {most} for this graph.")


def _context_in(config: dict[str, Any], graph: Graph) -> dict[str, Any] | None:
    """Without a `context`, its fields come from `configurable` and from their defaults, if those suffice."""
    if (schema := graph.context_schema) is None:
        return None
    fields = fields_of(schema) or ()
    context = {key: value for key, value in config.get("configurable", {}).items() if key in fields}
    try:
        (builder_of(schema) or dict)(context)
    except (TypeError, ValueError):
        return context or None
    return context


class Outcome(msgspec.Struct, omit_defaults=True):
    error: dict[str, str] | None = None
    refusal: tuple[int, str] | None = None
    """The status and text for a request whose input or answer the graph did not take."""
    checkpoint_id: str | None = None
    interrupts: bytes | None = None
    """The questions that it paused on, as JSON."""
    is_paused: bool = False
    """As it also is at a breakpoint, without any question."""
    output: bytes | None = None
    """The result as JSON, if there is no checkpoint to read it from."""
    order: bytes = b""
    """Its order without the input. A run that continues the thread by itself has the same."""

    def dump(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def load(code: bytes) -> Outcome:
        return msgspec.msgpack.decode(code, type=Outcome)
