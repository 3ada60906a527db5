import pytest

from aiograph.checkpoint import InMemorySaver, open_saver
from tests.postgres_server import shared_server


def location(kind, tmp_path):
    return str(tmp_path / "threads.db") if kind == "sqlite" else shared_server().new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def where(request, tmp_path):
    """The path or URL of an empty database."""
    return location(request.param, tmp_path)


@pytest.fixture
def path(tmp_path):
    return location("sqlite", tmp_path)


@pytest.fixture
def url():
    return shared_server().new_database()


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def saver(request, tmp_path):
    kind = request.param
    with InMemorySaver() if kind == "memory" else open_saver(location(kind, tmp_path)) as opened:
        yield opened
