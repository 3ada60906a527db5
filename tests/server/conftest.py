import pytest

from tests.server.running import Process


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Process(tmp_path_factory.mktemp("server")) as process:
        yield process


@pytest.fixture
async def client(server):
    async with server.client() as opened:
        yield opened


@pytest.fixture
async def http(server):
    async with server.http() as opened:
        yield opened


@pytest.fixture(params=["sqlite"])
def db(request, tmp_path):
    return str(tmp_path / "threads.db")
