import os

import pytest

from aiograph.checkpoint import SqliteSaver
from aiograph.checkpoint.codec import AESCipher
from aiograph.checkpoint.conformance import CHECKS
from aiograph.checkpoint.postgres import PostgresSaver
from aiograph.checkpoint.sqlite._backend import SqliteRows
from tests.postgres_server import shared_server


@pytest.mark.parametrize("check", CHECKS)
def test_every_saver(check, saver):
    check(saver)


@pytest.mark.parametrize("check", CHECKS)
def test_encrypted_sqlite_in_memory(check):
    with SqliteSaver(":memory:", cipher=AESCipher(os.urandom(32))) as saver:
        check(saver)


@pytest.mark.parametrize("check", CHECKS)
def test_postgres_behind_a_transaction_pooler(check, url):
    with shared_server().pooler(url) as pooled, PostgresSaver(pooled) as saver:
        check(saver)


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        ("namespaces", lambda real: lambda self, thread, prefix: real(self, thread, "")),
        ("claims", lambda real: lambda *_: {}),
        ("keyed_run", lambda real: lambda *_: None),
        ("remove", lambda real: lambda *_: None),
        ("all_threads", lambda real: lambda self, graph: sorted(real(self, graph))),
    ],
)
def test_a_faulty_back_end_is_caught(method, fault, monkeypatch):
    monkeypatch.setattr(SqliteRows, method, fault(getattr(SqliteRows, method)))
    with pytest.raises(AssertionError, match="expected"):
        for check in CHECKS:
            with SqliteSaver(":memory:") as saver:
                check(saver)


@pytest.mark.parametrize("method", ["put", "aput", "put_writes", "aput_writes", "get_tuple", "aget_tuple"])
def test_a_saver_that_overrides_what_runs_never_call_is_refused(method):
    audited = type("Audited", (SqliteSaver,), {method: lambda self, *args: None})
    with pytest.raises(TypeError, match=f"Audited defines {method}.*Backend"):
        audited(":memory:")
