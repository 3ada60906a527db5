import pytest

from tests.postgres_server import shared_server
from tests.server.running import Process


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def server(request, tmp_path_factory):
    flags = [] if request.param == "sqlite" else ["--db", shared_server().new_database()]
    with Process(tmp_path_factory.mktemp("server"), *flags) as process:
        yield process


@pytest.fixture
async def client(server):
    async with server.client() as opened:
        yield opened


@pytest.fixture
async def http(server):
    async with server.http() as opened:
        yield opened


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """A file, or PostgreSQL behind a pooler in transaction mode."""
    if request.param == "sqlite":
        yield str(tmp_path / "threads.db")
    else:
        with shared_server().pooler(shared_server().new_database()) as url:
            yield url
