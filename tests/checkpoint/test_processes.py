"""Real processes on one database, which are killed, frozen and forked."""

import itertools
import os
import random
import signal
from collections import Counter
from contextlib import ExitStack

import pytest

from aiograph.checkpoint import InMemorySaver, open_saver
from aiograph.checkpoint.base import threads_of
from aiograph.errors import ThreadBusyError
from tests.checkpoint.programs import child, echo, start_together, tangle
from tests.support import run_python, thread

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


@pytest.mark.parametrize("durability", ["async", "sync"])
def test_killed_at_random_moments_and_resumed(where, durability):
    undisturbed = []
    expected = tangle(InMemorySaver(), undisturbed.append).invoke({"round": 0}, thread())
    chance, calls = random.Random(durability), []
    for kills in itertools.count():
        moment = chance.randint(2, 9) + kills, chance.uniform(0, 0.003)  # Anywhere in a step or a commit.
        with child("run_tangle", where, durability, *moment) as process:
            calls += process.stdout.readlines()
            if process.wait() != -signal.SIGKILL:
                assert process.returncode == 0
                break
    with open_saver(where) as saver:
        assert kills and tangle(saver).get_state(thread()).values == expected
        steps = [snapshot.metadata["step"] for snapshot in tangle(saver).get_state_history(thread())]
    assert steps == list(range(steps[0], -2, -1))
    counts = Counter(map(str.strip, calls))
    assert counts.keys() == set(undisturbed)
    if durability == "sync":  # Only what was running may run again, and that is at most five nodes.
        assert counts.total() <= len(undisturbed) + 5 * kills


def test_four_processes_create_and_write_one_database(where):
    with ExitStack() as stack:
        processes = [stack.enter_context(child("append", where, name, 15)) for name in "abcd"]
        start_together(processes)
        assert [process.wait() for process in processes] == [0] * 4
    with open_saver(where) as saver:
        shared = echo(saver).get_state(thread("shared")).values["log"]
        assert len(shared) == 120 and shared[1::2] == ["n"] * 60
        for name in "abcd":
            in_order = [f"{name}.{n}" for n in range(15)]
            assert [entry for entry in shared if entry.startswith(name)] == in_order
            assert echo(saver).get_state(thread(name)).values["log"][::2] == in_order


def test_a_process_frozen_past_its_claim_cannot_write(where):
    with open_saver(where) as saver, child("stall", where, 1.0) as process:
        graph = echo(saver)
        assert process.stdout.readline() == "holding\n"
        backend = threads_of(saver).backend
        with backend.write(False) as rows:  # So that it is not frozen while it holds a lock of the database.
            rows.threads(["1"])
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
        assert graph.invoke({"log": ["fresh"]}, thread()) == {"log": ["fresh", "n"]}
        process.send_signal(signal.SIGCONT)
        assert process.communicate("go\n")[0] == "ClaimLostError\n"
        assert graph.get_state(thread()).values == {"log": ["fresh", "n"]}


def test_a_live_process_renews_its_claim_and_a_dead_one_loses_it(where):
    with open_saver(where) as saver:
        with child("stall", where, 1.0) as process:
            assert process.stdout.readline() == "holding\n"
            with pytest.raises(ThreadBusyError, match="still holds"):
                echo(saver).invoke({"log": []}, thread(), busy_timeout=1.3)
        with child("stall", where, 3600) as process:
            assert process.stdout.readline() == "holding\n"
            assert saver.get_thread("1").status == "running"
        assert [info.thread_id for info in saver.list_threads(status="orphaned")] == ["1"]
        assert echo(saver).invoke(None, thread(), on_busy="reject") == {"log": ["n"]}


def test_processes_forked_from_one_that_uses_the_saver(where):
    program = """
        import os, sys, warnings
        from aiograph.checkpoint import open_saver
        from tests.checkpoint.programs import echo, thread
        warnings.simplefilter("ignore", DeprecationWarning)
        graph = echo(open_saver(sys.argv[1]))
        children = []
        for n in range(3):
            graph.invoke({"log": ["parent"]}, thread())
            if not (pid := os.fork()):
                for _ in range(10):
                    graph.invoke({"log": ["child"]}, thread())
                sys.exit()
            children.append(pid)
        codes = [os.waitpid(pid, 0)[1] for pid in children]
        log = graph.invoke({"log": ["parent"]}, thread())["log"]
        print(codes, log.count("parent"), log.count("child"))
    """
    assert run_python(program, where) == "[0, 0, 0] 4 30\n"


def test_a_program_that_never_closes_its_saver_exits_and_loses_nothing(where):
    program = """
        import asyncio, sys
        from aiograph.checkpoint import open_saver
        from tests.support import line, thread
        graph = line("a", "b", "c").compile(checkpointer=open_saver(sys.argv[1]))
        asyncio.run(graph.ainvoke({"log": []}, thread("async")))
        stream = graph.stream({"log": []}, thread("left"))
        next(stream), next(stream)
    """
    run_python(program, where)
    with open_saver(where) as saver:
        assert echo(saver).get_state(thread("async")).values == {"log": ["a", "b", "c"]}
        assert echo(saver).get_state(thread("left")).values == {"log": ["a", "b"]}


def test_a_forked_child_locks_a_file_that_the_parents_store_had_open(path):
    program = """
        import os, sys, warnings
        from aiograph.checkpoint import SqliteSaver
        from aiograph.store.sqlite import SqliteStore
        from tests.checkpoint.programs import echo, thread
        warnings.simplefilter("ignore", DeprecationWarning)
        store, saver = SqliteStore(sys.argv[1]), SqliteSaver(sys.argv[1])
        store.put(("a",), "key", {})
        (to_parent, from_child), (to_child, from_parent) = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            echo(saver).invoke({}, thread())
            os.write(from_child, b"."), os.read(to_child, 1)
            echo(saver).invoke({}, thread())
            os._exit(0)
        os.read(to_parent, 1)
        store.close()  # Unless the child holds a lock, this deletes the log under it.
        os.write(from_parent, b".")
        print(os.waitpid(pid, 0)[1], echo(saver).get_state(thread()).values)
    """
    assert run_python(program, path) == "0 {'log': ['n', 'n']}\n"
