"""The parts of requests that become a graph's arguments, and what a client may not put in them."""

from __future__ import annotations

from itertools import chain
from typing import Annotated, Any

import msgspec

from aiograph._facade import POSITION_KEYS
from aiograph.server._api.parsing import Fields, Object
from aiograph.server._problems import Problem, check_id
from aiograph.types import Command, Send

_OWN_KEYS = frozenset((*POSITION_KEYS, "thread_id", "run_id", "assistant_id", "graph_id"))
_OWN_METADATA = frozenset(("request_key", "run_id", "parents", "caller")) | _OWN_KEYS | {"assistant_version"}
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


def client_config(given: ConfigFields | None, metadata: Object | None, thread_id: str | None) -> Object:
    """Keys that the engine or the server sets are left out. Clients pass on those of their own graphs."""
    config: Object = {}
    if given is not None:
        config = {name: value for name, value in msgspec.structs.asdict(given).items() if value is not None}
    if "configurable" in config:
        if config["configurable"].get("thread_id") not in (None, thread_id):
            raise Problem(
                422, "config.configurable.thread_id is not the thread of this request. Leave it out."
            )
        config["configurable"] = _without(_OWN_KEYS, config["configurable"])
    if metadata or "metadata" in config:
        config["metadata"] = _without(_OWN_METADATA, {**config.get("metadata", {}), **(metadata or {})})
    return config


def _without(own: frozenset[str], given: Object) -> Object:
    return {
        key: value for key, value in given.items() if key not in own and not key.startswith(_OWN_PREFIXES)
    }


def over(base: Object, config: Object) -> Object:
    """A run's config over its assistant's."""
    merged = {**base, **config}
    for name in base.keys() & config.keys() & {"configurable", "metadata"}:
        merged[name] = {**base[name], **config[name]}
    if "tags" in base and "tags" in config:
        merged["tags"] = [*dict.fromkeys([*base["tags"], *config["tags"]])]
    return merged
