"""Damaged rows, also with a right checksum, give a `StorageError` in bounded time and memory.

`python -m tests.checkpoint.test_damage FIRST LAST` tries those seeds.
"""

import random
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

from aiograph._waits import run_blocking
from aiograph.checkpoint import InMemorySaver
from aiograph.checkpoint._bodies import open_row, with_body
from aiograph.checkpoint._codec import wire
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint._records import CheckpointEntry
from aiograph.checkpoint.backend import Batch
from aiograph.checkpoint.base import threads_of
from aiograph.errors import DamagedDataError, StorageError
from tests.checkpoint.programs import chat, echo
from tests.checkpoint.test_format import pausing
from tests.checkpoint.values import VALUES
from tests.support import run_python, thread

NAMES = "values", "chat", "paused"
ODD = [None, True, -1, 0, 1, 2**31, 2**63, 1e300, float("nan"), "", "x", b"", [], [[]], [1, 2], {}, {1: 2}]
HEADERS = [b"\xdd\x7f\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\x91" * 5000]


def mutate(data, chance):
    """Change a few bytes, or one node of the MessagePack tree, which keeps the rest readable."""
    if chance.random() < 0.7:
        with suppress(msgspec.DecodeError, RecursionError, MemoryError):
            return wire.pack(replace_node(wire.unpack(data), chance))
    at = chance.randrange(len(data))
    new = chance.choice([b"", chance.randbytes(1), chance.randbytes(1), chance.choice(HEADERS)])
    return data[:at] + new + data[at + chance.choice([0, 1, 1, 5, len(data)]) :]


def replace_node(node, chance):
    if chance.random() < 0.9:
        if isinstance(node, list | dict) and node:
            key = chance.choice([*node] if isinstance(node, dict) else range(len(node)))
            node[key] = replace_node(node[key], chance)
            return node
        if isinstance(node, msgspec.msgpack.Ext) and node.data:
            if chance.random() < 0.2:
                return msgspec.msgpack.Ext(chance.randrange(70), node.data)
            return msgspec.msgpack.Ext(node.code, mutate(bytes(node.data), chance))
        if isinstance(node, bytes) and node:
            return mutate(node, chance)
    return chance.choice([*ODD, wire.unpack(wire.ref(chance.randrange(1, 30)))])


def damage(saver, name, chance):
    threads = threads_of(saver)
    envelope = threads.envelope
    whole = run_blocking(threads.read_thread(name, lambda it: it.whole(), None))
    table = chance.choice(["threads", "runs", *["checkpoints", "tasks", "pieces"] * 3])
    if not (found := getattr(whole, table)):
        return
    row, how = chance.choice(found), chance.random()
    if how < 0.05:
        row = row._replace(body=mutate(row.body, chance))
    elif table == "threads":
        row = row._replace(body=envelope.wrap(mutate(envelope.unwrap(row.body), chance)))
    else:
        row = with_body(envelope, row, mutate(open_row(envelope, row), chance))
    with threads.backend.write(True) as rows:
        (rows.remove if how > 0.97 and table != "threads" else rows.save)(Batch(**{table: [row]}))


async def go_on(saver, name):
    log = await threads_of(saver).claim(name, run_id="next", request_key="k")
    try:
        if saved := await log.load("", None):
            journal = log.journal("", saved, None)
            saved.checkpoint.id, saved.checkpoint.source = "next", "loop"
            journal.append(CheckpointEntry(saved.checkpoint))
            journal.recorded()
    finally:
        await log.close(None)


def refusals(source, seed):
    """How many ways of using one damaged thread are refused. Any other error is raised."""
    chance, saver = random.Random(seed), InMemorySaver()
    name = chance.choice(NAMES)
    source.copy_thread(name, name, to=saver)
    for _ in range(chance.choice([1, 1, 3])):
        with suppress(DamagedDataError):
            damage(saver, name, chance)
    graph, refused = pausing(saver) if name == "paused" else echo(saver), 0
    for use in (
        lambda: graph.get_state(thread(name), subgraphs=True),
        lambda: [*graph.get_state_history(thread(name), filter={"source": "loop"})],
        lambda: [*saver.list(thread(name))],
        lambda: (saver.list_threads(), saver.list_runs(name)),
        lambda: saver.copy_thread(name, "copy"),
        lambda: run_blocking(go_on(saver, name)),
        lambda: [saver.rollback_run(name, "next") for run in saver.list_runs(name) if run.run_id == "next"],
        lambda: saver.prune([name], keep_last=2),
    ):
        try:
            use()
        except StorageError:
            refused += 1
    saver.delete_thread(name)
    return refused


def fuzz(seeds):
    source = InMemorySaver()
    echo(source).invoke({"log": VALUES}, thread("values", metadata={"user": "ann"}), request_key="k")
    chat(source, 6, "chat")
    pausing(source).invoke({}, thread("paused"), request_key="k")
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
    refused = 0
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, 5)  # It ends the process after that much CPU time.
        try:
            refused += bool(refusals(source, seed))
        except Exception as error:
            error.add_note(f"With seed {seed}")
            raise
    signal.setitimer(signal.ITIMER_PROF, 0)
    return refused


@pytest.mark.skipif(sys.platform != "linux", reason="needs limits on memory and CPU time")
def test_a_damaged_thread_is_read_or_refused():
    assert int(run_python(f"from {__name__} import fuzz; print(fuzz(range(400)))")) > 200


def doubling(first, twice):
    pieces = Pieces()
    pieces.learn({1: first, **{number: twice(number - 1) for number in range(2, 60)}})
    return pieces


def index(*numbers):
    return wire.tagged(wire.PIECES, wire.pack(numbers))


@pytest.mark.parametrize(
    ("pieces", "code"),
    [
        (doubling(wire.pack([[]] * 500), lambda n: b"\x92" + 2 * wire.ref(n)), wire.ref(59)),
        (
            doubling(b"\x91\x01", lambda n: index(1, 1) if n == 1 else index(-n, -n)),
            wire.tagged(wire.LIST, b"\x92" + index(-59) + b"\x90"),
        ),
        (Pieces(), wire.tagged(20, wire.pack(["1e999999999", None]))),
    ],
)
def test_a_few_bytes_that_stand_for_more_than_can_be_stored_are_damage(pieces, code):
    with pytest.raises(DamagedDataError):
        Decoder(pieces).decode(code)


if __name__ == "__main__":
    print(fuzz(range(*map(int, sys.argv[1:]))), "threads were refused")
