"""All that Temporal knows: a workflow with one activity, which is given an id.

A job's history is a dozen events however long it runs and however often it is retried. Running workflows
replay this code, so its commands must not change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy

from aiograph.temporal._connection import reaching

NAME = "aiograph.job"
_NO_LIMIT = timedelta(days=3650)
_RETRIES = RetryPolicy(timedelta(seconds=0.1), maximum_interval=timedelta(seconds=5))
"""Without end: a job's own failure is its outcome, so an activity fails only when its worker does."""


@dataclass
class Ticket:
    kind: str
    """A "run", a "batch" of one node's tasks, or a run that a "server" accepted."""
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


async def start(client: Client, ticket: Ticket, queue: str) -> None:
    """Safe to repeat."""
    with reaching(client):
        await client.start_workflow(
            NAME,
            ticket,
            id=workflow_id(ticket.id),
            task_queue=queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            task_timeout=timedelta(seconds=min(max(ticket.lease, 1), 10)),
        )
