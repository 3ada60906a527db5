"""A private Temporal development server for tests, on free ports of the loopback address."""

import functools

from benchmarks import servers
from tests.postgres_server import need, start_until_exit


def need_temporal():
    need(servers.temporal_program, "temporalio", "temporal")


class TemporalServer(servers.Temporal):
    def __init__(self, *, on_disk=False):
        need_temporal()
        super().__init__(on_disk=on_disk)


@functools.cache
def shared_temporal():
    """One server for the whole test run, started on first use."""
    return start_until_exit(TemporalServer())
