"""Assistants as one caller sees them: one for each graph, and those that callers have made from these."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from aiograph._facade import timestamp
from aiograph._json import encode
from aiograph.server._access import Caller, Scope
from aiograph.server._ledger import assistants
from aiograph.server._ledger.assistants import Version
from aiograph.server._problems import Problem, check_id
from aiograph.server._site import Assistant, Site


class Entry(NamedTuple):
    owner: str | None
    """`None` for a graph's own assistant."""
    view: dict[str, Any]

    def is_in(self, scope: Scope) -> bool:
        owner = scope.owner or "" if self.owner is None else self.owner
        return scope.admits(owner, lambda: self.view["metadata"])


class Catalog:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._ledger = site.ledger

    def _own(self, assistant: Assistant) -> Entry:
        made = timestamp(assistant.created_at)
        names = {"assistant_id": assistant.id, "graph_id": assistant.name, "name": assistant.name}
        rest = {"description": None, "config": {}, "context": {}, "metadata": {"created_by": "system"}}
        return Entry(None, {**names, **rest, "version": 1, "created_at": made, "updated_at": made})

    def _stored(self, row: Version, created_at: float) -> Entry:
        body = msgspec.json.decode(self._site.envelope.unwrap(row.body))
        times = {"created_at": timestamp(created_at), "updated_at": timestamp(row.created_at)}
        return Entry(row.owner, {"assistant_id": row.assistant_id, **body, "version": row.version, **times})

    async def within(self, scope: Scope) -> list[Entry]:
        stored = await self._ledger.aread(assistants.in_use, scope.owner)
        entries = [*map(self._own, self._site.assistants), *(self._stored(*each) for each in stored)]
        return [entry for entry in entries if entry.is_in(scope)]

    async def lookup(self, scope: Scope, assistant_id: str) -> Entry | None:
        if (own := self._site.assistants.get(assistant_id)) is not None:
            entries = [self._own(own)]
        else:
            stored = await self._ledger.aread(assistants.in_use, None, check_id("assistant_id", assistant_id))
            entries = [self._stored(*each) for each in stored]
        return next((entry for entry in entries if entry.is_in(scope)), None)

    async def get(
        self, caller: Caller, assistant_id: str, action: str = "read", value: dict[str, Any] | None = None
    ) -> Entry:
        value = {} if value is None else value
        own = self._site.assistants.get(assistant_id)
        value["assistant_id"] = assistant_id if own is None else own.id
        if (
            entry := await self.lookup(await caller.scope("assistants", action, value), assistant_id)
        ) is None:
            raise self._site.assistants.missing(assistant_id)
        if entry.owner is None and action != "read":
            raise Problem(409, f"The assistant {assistant_id!r} is a graph's own. Create one to change it.")
        return entry

    async def to_run(self, caller: Caller, assistant_id: str) -> tuple[Assistant, dict[str, Any] | None]:
        """The graph, and the made assistant if it is one. Whoever may start a run may name any graph."""
        if (own := self._site.assistants.get(assistant_id)) is not None:
            return own, None
        view = (await self.get(caller, assistant_id)).view
        return self._site.assistants.find(view["graph_id"]), view

    async def create(self, owner: str, assistant_id: str, body: Mapping[str, Any]) -> Entry | None:
        """`None` if the id is taken."""
        wrapped = self._site.envelope.wrap(encode(body))
        row = Version(check_id("assistant_id", assistant_id), 1, owner, 1, time.time(), wrapped)
        if self._site.assistants.get(assistant_id) or not await self._ledger.awrite(assistants.create, row):
            return None
        return self._stored(row, row.created_at)

    async def change(self, assistant_id: str, changes: Mapping[str, Any]) -> None:
        """Metadata is merged, and any other field is replaced."""
        envelope = self._site.envelope

        def edit(wrapped: bytes) -> bytes:
            old = msgspec.json.decode(envelope.unwrap(wrapped))
            metadata = {**old["metadata"], **changes.get("metadata", {})}
            return envelope.wrap(encode({**old, **changes, "metadata": metadata}))

        await self._ledger.awrite(assistants.add_version, assistant_id, time.time(), edit)

    async def versions(self, entry: Entry) -> list[dict[str, Any]]:
        """Newest first."""
        if entry.owner is None:
            return [entry.view]
        rows = await self._ledger.aread(assistants.versions, entry.view["assistant_id"])
        return [self._stored(row, row.created_at).view for row in rows]
