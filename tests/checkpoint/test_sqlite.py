"""Files that are full, foreign, damaged or shared."""

import os
import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import aiosqlite
import pytest

from aiograph.checkpoint import AsyncSqliteSaver, SqliteSaver, open_saver
from aiograph.errors import CheckpointNotFoundError, DamagedDataError, FormatVersionError, StorageError
from tests.checkpoint.programs import chat, echo, history
from tests.support import run_python, thread


def sql(path, statement, *parameters):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_full_disk_and_then_space_again(path, durability):
    program = """
        import resource, sys
        from aiograph.checkpoint import SqliteSaver
        from aiograph.errors import StorageError
        from tests.checkpoint.programs import line, text, thread
        path, durability = sys.argv[1:]
        builder = line(("big", lambda s: {"log": [text(len(s["log"]), 30_000)]}))
        graph = builder.compile(checkpointer=SqliteSaver(path))
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, most))
        try:
            for _ in range(100):
                log = graph.invoke({}, thread(), durability=durability)["log"]
        except StorageError as error:
            assert path in str(error) and "disk may be full" in str(error), error
        assert 2 < len(log) < 100 and graph.get_state(thread()).values["log"] == log
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        graph.invoke({}, thread(), on_busy="reject")
        again = builder.compile(checkpointer=SqliteSaver(path))
        assert again.get_state(thread()).values["log"] == [*log, text(len(log), 30_000)]
    """
    run_python(program, path, durability)


@pytest.mark.skipif(os.name != "posix", reason="needs permissions")
def test_a_read_only_folder():
    program = """
        import os, pathlib, tempfile
        import pytest
        from aiograph.checkpoint import SqliteSaver
        from aiograph.errors import StorageError
        from tests.checkpoint.programs import echo, thread
        with tempfile.TemporaryDirectory() as folder:
            with SqliteSaver(path := f"{folder}/old.db") as saver:
                echo(saver).invoke({"log": []}, thread())
                echo(saver).get_state(thread())
            pathlib.Path(path).as_uri()  # It imports a module, which the next user may be unable to read.
            os.chmod(path, 0o444), os.chmod(folder, 0o555)
            if is_root := not os.geteuid():
                os.seteuid(65534)
            for name in (path, f"{folder}/new.db"):
                with pytest.raises(StorageError, match=f"{name}.*writable.*read_only=True"):
                    echo(SqliteSaver(name)).invoke({"log": []}, thread())
            with SqliteSaver(path, read_only=True) as saver:
                assert echo(saver).get_state(thread()).values == {"log": ["n"]}
            if is_root:
                os.seteuid(0)
            os.chmod(folder, 0o700)
    """
    run_python(program)


def test_a_file_that_is_not_a_database_is_left_alone(path):
    Path(path).write_text("dear diary " * 99)
    for action in (lambda g: g.invoke({}, thread()), lambda g: g.get_state(thread())):
        with pytest.raises(FormatVersionError, match=f"{re.escape(path)} is not a SQLite database"):
            action(echo(SqliteSaver(path)))
    assert Path(path).read_text() == "dear diary " * 99


def test_a_missing_folder_and_a_closed_saver(tmp_path):
    with pytest.raises(StorageError, match=r"nowhere.*folder must exist"):
        SqliteSaver(tmp_path / "nowhere" / "a.db").setup()
    with open_saver(f"sqlite:///{tmp_path}/a.db") as saver:
        pass
    with pytest.raises(StorageError, match=r"a\.db is closed"):
        echo(saver).invoke({}, thread())


def test_looking_changes_nothing(where):
    with open_saver(where) as saver:
        chat(saver, 1)
    with open_saver(where, read_only=True) as saver:
        assert len(history(echo(saver))) == 3
        with pytest.raises(StorageError, match="read_only=True"):
            saver.delete_thread("1")


@pytest.mark.parametrize("table", ["pieces", "checkpoints", "tasks", "runs", "threads"])
def test_a_flipped_bit_in_any_table_is_noticed(path, table):
    with SqliteSaver(path) as saver:
        chat(saver, 3)
        chat(saver, 1, "other", start=9)
    body = sql(path, f"SELECT body FROM aiograph_{table}")[0][0]
    sql(
        path,
        f"UPDATE aiograph_{table} SET body = ? WHERE body = ?",
        body[:2] + bytes([body[2] ^ 4]) + body[3:],
        body,
    )
    with SqliteSaver(path) as saver:
        with pytest.raises(DamagedDataError, match=f"thread '1' in {re.escape(path)}.*checksum"):
            history(echo(saver)), saver.get_thread("1")
        assert len(history(echo(saver), "other")) == 3
        saver.delete_thread("1")


def test_earlier_checkpoints_outlive_a_damaged_or_missing_piece(path):
    with SqliteSaver(path) as saver:
        chat(saver, 2)
        early = echo(saver).get_state(thread())
        chat(saver, 1, start=2)
    sql(path, "DELETE FROM aiograph_pieces WHERE id = (SELECT max(id) FROM aiograph_pieces)")
    with SqliteSaver(path) as saver:
        with pytest.raises(DamagedDataError, match="is missing"):
            echo(saver).invoke({}, thread())
        assert echo(saver).invoke({}, early.config)["log"] == [*early.values["log"], "n"]


def test_random_damage_to_the_file_never_gives_a_wrong_state(path, tmp_path):
    with SqliteSaver(path) as saver:
        chat(saver, 8)
        true = history(echo(saver))
    whole, chance, noticed = Path(path).read_bytes(), random.Random(3), 0
    used = [at for at, byte in enumerate(whole) if byte]
    for n in range(200):
        damaged = bytearray(whole)
        damaged[chance.choice(used)] ^= 1 << chance.randrange(8)
        (copy := tmp_path / f"{n}.db").write_bytes(damaged if n % 20 else whole[: chance.choice(used)])
        try:
            with SqliteSaver(copy) as saver:
                assert all(values in true for values in history(echo(saver)))
        except StorageError as error:
            assert str(copy) in str(error)
            noticed += 1
        except CheckpointNotFoundError:  # SQLite's own indexes carry no checksum.
            continue
    assert noticed > 100


def test_the_users_own_tables_and_connection_are_left_alone(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.row_factory = lambda cursor, row: {"row": row}
        connection.executescript("CREATE TABLE checkpoints (race TEXT); PRAGMA user_version = 9")
        with SqliteSaver(connection) as saver:
            assert saver.conn is connection and echo(saver).invoke({}, thread()) == {"log": ["n"]}
            connection.execute("INSERT INTO checkpoints VALUES ('not committed')")
            assert echo(saver).get_state(thread()).values == {"log": ["n"]}
        connection.rollback()
    assert (sql(path, "SELECT * FROM checkpoints"), sql(path, "PRAGMA user_version")) == ([], [(9,)])


def test_a_connection_to_a_database_in_memory():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        for count in (1, 2):
            with SqliteSaver(connection) as saver:
                assert echo(saver).invoke({}, thread()) == {"log": ["n"] * count}


@pytest.mark.parametrize("in_memory", [False, True])
async def test_an_aiosqlite_connection_with_sync_calls_from_its_own_loop(path, in_memory):
    async with aiosqlite.connect(":memory:" if in_memory else path) as connection:
        saver = AsyncSqliteSaver(connection)
        await saver.setup()
        await echo(saver).ainvoke({}, thread())
        echo(saver).invoke({}, thread())
        assert echo(saver).get_state(thread()).values == {"log": ["n", "n"]}
        if not in_memory:
            assert await connection.execute_fetchall("SELECT thread_id FROM aiograph_threads") == [("1",)]


def test_a_connection_that_was_never_awaited_does_not_hold_up_exit(path):
    program = """
        import asyncio, sys, aiosqlite
        from aiograph.checkpoint import AsyncSqliteSaver
        from tests.checkpoint.programs import echo, thread
        print(asyncio.run(echo(AsyncSqliteSaver(aiosqlite.connect(sys.argv[1]))).ainvoke({}, thread())))
    """
    assert run_python(program, path) == "{'log': ['n']}\n"
