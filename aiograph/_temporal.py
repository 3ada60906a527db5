"""Reaching Temporal, and all that it knows: a workflow with one activity, which is given an id.

A job's history is a dozen events however long it runs and however often it is retried. Running workflows
replay this code, so its commands must not change.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

logger = logging.getLogger("aiograph.temporal")
Address: TypeAlias = str | Client | None

_PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)


class TemporalAway(ConnectionError):
    """The call may succeed later."""


class Connection:
    """Connects on first use, from any loop."""

    def __init__(self, temporal: Address) -> None:
        is_address = isinstance(temporal, str) and temporal and "://" not in temporal
        if not (is_address or temporal is None or isinstance(temporal, Client)):
            raise ValueError(
                f"Temporal's address is host:port, such as localhost:7233, not {temporal!r:.80}."
            )
        self._address = temporal if isinstance(temporal, str) else None
        self._client = temporal if isinstance(temporal, Client) else None
        self._locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    async def client(self) -> Client:
        if self._client is None:
            async with self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                self._client = self._client or await self._connect()
        return self._client

    async def _connect(self) -> Client:
        settings = ClientConfig.load_client_connect_config()  # The namespace, TLS and an API key.
        address = settings["target_host"] = self._address or settings.get("target_host") or "localhost:7233"
        try:
            return await Client.connect(**settings)
        except (RuntimeError, ValueError) as error:
            raise TemporalAway(
                f"Cannot connect to Temporal at {address}. Check the address, and that the server is "
                f"running; `temporal server start-dev` starts one for development. ({error!s:.300})"
            ) from None


@asynccontextmanager
async def reaching(client: Client, seconds: float | None = 30.0) -> AsyncIterator[None]:
    """The SDK's own timeouts do not end a call on a connection that has jammed, as after a long stall."""
    where = f"Temporal at {client.service_client.config.target_host}, namespace {client.namespace!r}"
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TemporalAway(f"A call to {where} got no answer in {seconds} s.") from None
    except RPCError as error:
        kind = TemporalAway if error.status in _PASSING else ConnectionError
        raise kind(f"A call to {where} failed: {error.message}") from error


NAME = "aiograph.job"
_NO_LIMIT = timedelta(days=3650)
_RETRIES = RetryPolicy(timedelta(seconds=0.1), maximum_interval=timedelta(seconds=5))
"""Without end: a job's own failure is its outcome, so an activity fails only when its worker does."""


@dataclass
class Ticket:
    kind: str
    """A "run", a "batch" of one node's tasks, a thread's "timer", or a run that a "server" accepted."""
    id: str
    graph: str
    lease: float
    """The seconds of silence after which another worker gets the job."""
    settings: dict[str, Any] = field(default_factory=dict)


@workflow.defn(name=NAME, sandboxed=False)
class JobWorkflow:
    @workflow.run
    async def run(self, ticket: Ticket) -> None:
        await workflow.execute_activity(
            NAME,
            ticket,
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=ticket.lease),
            retry_policy=_RETRIES,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


def workflow_id(job_id: str) -> str:
    return f"aiograph-{job_id}"


async def start(client: Client, ticket: Ticket, queue: str, delay: timedelta | None = None) -> None:
    """Safe to repeat."""
    async with reaching(client):
        await client.start_workflow(
            NAME,
            ticket,
            id=workflow_id(ticket.id),
            task_queue=queue,
            start_delay=delay,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            task_timeout=timedelta(seconds=min(max(ticket.lease, 1), 10)),
        )
