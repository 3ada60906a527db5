from contextlib import AsyncExitStack, ExitStack
from uuid import uuid4

import pytest

from tests.postgres_server import shared_server
from tests.temporal.running import WorkerProcess
from tests.temporal_server import shared_temporal


class Cluster:
    """A database of its own, and workers in this process. Graphs get fresh names, and so fresh queues."""

    def __init__(self, exits):
        from aiograph.checkpoint.postgres import PostgresSaver

        self.address = shared_temporal().address
        self.url = shared_server().new_database()
        self.saver = exits.enter_context(PostgresSaver(self.url))
        self.name = f"graph-{uuid4()}"
        self._exits = exits

    def client(self, graph):
        from aiograph.temporal import TemporalGraph

        return TemporalGraph(self.name, graph, temporal=self.address)

    def worker(self, graph, **options):
        from aiograph.temporal import Worker

        return Worker({self.name: graph}, temporal=self.address, **{"drain_seconds": 0, **options})

    async def start(self, graph, **options):
        await self._exits.enter_async_context(self.worker(graph, **options))

    async def serve(self, builder, **options):
        """A client of `builder`'s graph, and a worker for it."""
        graph = builder.compile(self.saver, **options)
        await self.start(graph)
        return self.client(graph)


@pytest.fixture
async def cluster():
    async with AsyncExitStack() as exits:
        yield Cluster(exits)


@pytest.fixture
def spawn(tmp_path):
    """Starts `aiograph worker` on graphs of tests/temporal/graphs.py."""
    address = shared_temporal().address
    with ExitStack() as exits:
        yield lambda *args: exits.enter_context(WorkerProcess(tmp_path, address, *args))
