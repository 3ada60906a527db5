"""The parts of requests that become a graph's arguments, and what a client may not put in them."""

from __future__ import annotations

from itertools import chain
from typing import Annotated, Any

import msgspec

from aiograph._facade import POSITION_KEYS, RECURSION_LIMIT, builder_of, fields_of, plan_of
from aiograph.server._api.parsing import Fields, Object
from aiograph.server._problems import Problem, check_id
from aiograph.server._site import Graph
from aiograph.types import Command, Send

_OWN_KEYS = frozenset((*POSITION_KEYS, "thread_id", "run_id", "assistant_id", "graph_id"))
_OWN_METADATA = frozenset(("request_key", "run_id", "parents", "caller"))
_OWN_PREFIXES = ("__", "langgraph_")


class CheckpointRef(Fields):
    thread_id: str | None = None
    """Clients send back what they were given. The thread is always the one in the path."""
    checkpoint_ns: str | None = None
    checkpoint_id: str | None = None
    checkpoint_map: dict[str, str] | None = None


def position(checkpoint: CheckpointRef | None, checkpoint_id: str | None = None) -> Object:
    """The keys of `configurable` that name a snapshot."""
    where: Object = {} if checkpoint is None else msgspec.structs.asdict(checkpoint)
    where.update(thread_id=None, checkpoint_id=checkpoint_id or where.get("checkpoint_id"))
    if where["checkpoint_id"]:
        check_id("checkpoint_id", where["checkpoint_id"])
    texts = [where.get("checkpoint_ns") or "", *chain(*(where.get("checkpoint_map") or {}).items())]
    if any("\0" in text for text in texts):
        raise Problem(422, "checkpoint cannot hold a NUL character.")
    return {key: value for key, value in where.items() if value}


class SendTo(Fields):
    node: str
    input: Any = None


class CommandFields(Fields):
    resume: Any = None
    update: Object | list[tuple[str, Any]] | None = None
    goto: str | SendTo | list[str | SendTo] | None = None

    def command(self) -> Command[Any]:
        if self.resume is None and self.update is None and not self.goto:
            raise Problem(422, "command needs one of resume, update and goto.")
        targets = self.goto if isinstance(self.goto, list) else [self.goto] if self.goto else []
        goto = [each if isinstance(each, str) else Send(each.node, each.input) for each in targets]
        return Command(resume=self.resume, update=self.update, goto=goto or ())


class ConfigFields(Fields):
    configurable: Object | None = None
    metadata: Object | None = None
    tags: list[str] | None = None
    run_name: str | None = None
    recursion_limit: Annotated[int, msgspec.Meta(ge=1)] | None = None
    max_concurrency: Annotated[int, msgspec.Meta(ge=1)] | None = None


def client_config(
    given: ConfigFields | None, metadata: Object | None, graph: Graph, thread_id: str | None
) -> Object:
    config: Object = {}
    if given is not None:
        config = {name: value for name, value in msgspec.structs.asdict(given).items() if value is not None}
        configurable = config.get("configurable", {})
        if configurable.get("thread_id") == thread_id:
            configurable.pop("thread_id", None)
        _refuse_own("config.configurable", configurable, _OWN_KEYS)
        _refuse_own("config.metadata", config.get("metadata", {}), _OWN_METADATA)
        bound = plan_of(graph).config or {}
        for name, most in (
            ("recursion_limit", max(RECURSION_LIMIT, bound.get("recursion_limit", 0))),
            ("max_concurrency", bound.get("max_concurrency")),
        ):
            if most is not None and config.get(name, 0) > most:
                raise Problem(422, f"config.{name} can be at most {most} for this graph.")
    if metadata:
        _refuse_own("metadata", metadata, _OWN_METADATA)
        config["metadata"] = {**config.get("metadata", {}), **metadata}
    return config


def _refuse_own(field: str, given: Object, own: frozenset[str]) -> None:
    for key in given:
        if key in own or key.startswith(_OWN_PREFIXES):
            raise Problem(422, f"{field}.{key} is the server's to set. Leave it out.")


def client_context(context: Object | None, config: Object, graph: Graph) -> Object | None:
    """Without a `context`, its fields come from `configurable` and from their defaults, if those suffice."""
    schema = graph.context_schema
    if context is not None or schema is None:
        return context
    fields = fields_of(schema) or ()
    context = {key: value for key, value in config.get("configurable", {}).items() if key in fields}
    try:
        (builder_of(schema) or dict)(context)
    except (TypeError, ValueError):
        return context or None
    return context
