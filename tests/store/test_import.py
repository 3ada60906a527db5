"""Stores that LangGraph filled."""

import pytest

from aiograph.errors import FormatVersionError
from aiograph.store.postgres import PostgresStore
from aiograph.store.sqlite import SqliteStore
from tests.postgres_server import shared_server


@pytest.fixture(params=["sqlite", "postgres"])
def filled(request, tmp_path):
    """Our class for its database, where that is, and an item as LangGraph shows it."""
    module = pytest.importorskip(f"langgraph.store.{request.param}")
    if request.param == "sqlite":
        ours, theirs, where = SqliteStore, module.SqliteStore, str(tmp_path / "db")
    else:
        ours, theirs, where = PostgresStore, module.PostgresStore, shared_server().new_database()
    with theirs.from_conn_string(where) as store:
        store.setup()
        store.put(("users", "ann"), "drink", {"text": "tea", "more": [1.5, None]})
        store.put(("users", "ann"), "pet", {"text": "cat"}, ttl=5)
        return ours, where, store.get(("users", "ann"), "drink")


def test_it_is_refused_until_its_items_are_imported(filled):
    kind, where, item = filled
    with kind(where, index={"embed": lambda texts: 1 / 0}) as store, pytest.raises(ZeroDivisionError):
        store.import_langgraph()
    index = {"embed": lambda texts: [[text.count("tea"), text.count("cat")] for text in texts]}
    with kind(where, index=index) as store:
        with pytest.raises(FormatVersionError, match="import_langgraph"):
            store.get(("users", "ann"), "drink")
        assert store.import_langgraph() == 2
        found = store.get(("users", "ann"), "drink")
        assert found.value == item.value
        assert found.created_at.replace(tzinfo=None) == item.created_at.replace(tzinfo=None)
        assert [each.key for each in store.search(("users",), query="cat")] == ["pet", "drink"]
        store.put(("users", "ann"), "drink", {"text": "coffee"})
        assert store.import_langgraph() == 0
        now = store._now()
        store._now = lambda: now + 301
        assert [each.value for each in store.search(("users",))] == [{"text": "coffee"}]


async def test_it_is_imported_into_another_database(filled, tmp_path):
    with SqliteStore(path := tmp_path / "new") as store:
        assert await store.aimport_langgraph(filled[1]) == 2
        assert store.list_namespaces() == [("users", "ann")]
        with pytest.raises(ValueError, match="no store of LangGraph's"):
            store.import_langgraph(path)
