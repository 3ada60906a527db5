"""Concurrent streaming chats over HTTP: `aiograph serve` against FastAPI with LangGraph.

    python -m benchmarks.serving [--quick]

Each server is one uvicorn process, on uvloop and httptools, with its own SQLite file at the default
durability. Both run the same graph: a model that streams a reply token by token and calls a tool, the tool,
and the model again. All chats start at once, and each has several turns. Every event is checked.
The servers take turns, in fresh processes, and each figure is a median.

FastAPI gets the leanest handler that streams. aiograph also stores each run and its events for rejoining,
and under load it sends several events to a write.
"""

import argparse
import asyncio
import json
import operator
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Annotated, Any, TypedDict

import psutil

TOKENS = 20
"""For each of a turn's two replies."""
TOKEN_SECONDS = 0.01
TARGET = 4.0
REPEATS = 3
MODES = ["custom", "updates"]


class Chat(TypedDict):
    messages: Annotated[list[dict[str, str]], operator.add]


def tokens_for(text: str) -> list[str]:
    return [f"{text}/{number} " for number in range(TOKENS)]


def build(package: str) -> Any:
    graph, config = import_module(f"{package}.graph"), import_module(f"{package}.config")

    async def model(state: Chat) -> Chat:
        write, tokens = config.get_stream_writer(), tokens_for(state["messages"][-1]["content"])
        for token in tokens:
            await asyncio.sleep(TOKEN_SECONDS)
            write({"token": token})
        return {"messages": [{"role": "assistant", "content": "".join(tokens)}]}

    async def tool(state: Chat) -> Chat:
        return {"messages": [{"role": "tool", "content": str(len(state["messages"]))}]}

    async def route(state: Chat) -> str:
        return "tool" if state["messages"][-2]["role"] == "user" else str(graph.END)

    builder = graph.StateGraph(Chat).add_node(model).add_node(tool)
    builder.add_edge(graph.START, "model").add_edge("tool", "model")
    return builder.add_conditional_edges("model", route, ["tool", graph.END])


def chat() -> Any:
    """What `aiograph serve` serves."""
    return build("aiograph")


def fastapi_app() -> Any:
    from fastapi import FastAPI, Request
    from fastapi.responses import StreamingResponse
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncSqliteSaver.from_conn_string("langgraph.db") as saver:
            await saver.setup()
            app.state.graph = build("langgraph").compile(checkpointer=saver)
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/threads/{thread_id}/runs/stream")
    async def stream(thread_id: str, request: Request) -> StreamingResponse:
        body, config = await request.json(), {"configurable": {"thread_id": thread_id}}

        async def events() -> AsyncIterator[str]:
            async for mode, data in app.state.graph.astream(body["input"], config, stream_mode=MODES):
                yield f"event: {mode}\ndata: {json.dumps(data)}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    return app


def expected(text: str, turn: int) -> list[tuple[str, Any]]:
    def reply(to: str) -> Iterator[tuple[str, Any]]:
        yield from (("custom", {"token": token}) for token in tokens_for(to))
        yield "updates", {"model": {"messages": [{"role": "assistant", "content": "".join(tokens_for(to))}]}}

    stored = str(4 * turn + 2)  # The tool counts the messages, which shows that earlier turns were kept.
    return [
        *reply(text),
        ("updates", {"tool": {"messages": [{"role": "tool", "content": stored}]}}),
        *reply(stored),
    ]


async def converse(port: int, thread_id: str, turns: int) -> list[float]:
    """Hold one chat, and return each turn's time to its first token.

    It speaks HTTP itself, because a full client would take more of the machine than the server does.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    waits: list[float] = []
    for turn in range(turns):
        text = f"{thread_id}.{turn}"
        input = {"messages": [{"role": "user", "content": text}]}
        body = json.dumps(
            {"assistant_id": "chat", "input": input, "stream_mode": MODES, "if_not_exists": "create"}
        )
        head = f"POST /threads/{thread_id}/runs/stream HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}"
        sent_at = time.perf_counter()
        writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
        if not (status := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"Turn {text} got {status!r}.")
        received = b""
        while size := int(await reader.readline(), 16):
            received += (await reader.readexactly(size + 2))[:-2]
            if len(waits) == turn and b"event: custom" in received:
                waits.append(time.perf_counter() - sent_at)
        await reader.readline()
        frames = (
            dict(line.split(": ", 1) for line in frame.splitlines())
            for frame in received.decode().split("\n\n")
        )
        events = [
            (f["event"], json.loads(f["data"])) for f in frames if f.get("event", "metadata") != "metadata"
        ]
        if events != expected(text, turn):
            raise RuntimeError(f"Turn {text} got the wrong events: {events}")
    writer.close()
    await writer.wait_closed()
    return waits


@contextmanager
def serving(name: str) -> Iterator[tuple[psutil.Process, int]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = Path(__file__).resolve()
    command = ["aiograph", "serve", f"{path}:chat"]
    if name != "aiograph":
        command = ["uvicorn", "--factory", f"{path.stem}:fastapi_app", "--app-dir", str(path.parent)]
        command += ["--log-level", "warning", "--backlog", "4096", "--timeout-keep-alive", "75"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [sys.executable, "-m", *command, "--port", str(port)], cwd=folder, stdout=subprocess.DEVNULL
        ) as process,
    ):
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"The server for {name} did not start.")
                time.sleep(0.05)
            yield psutil.Process(process.pid), port
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass(frozen=True)
class Result:
    runs: int
    cpu_seconds: float
    wall_seconds: float
    p99_first_token: float
    peak_megabytes: float

    @property
    def rate(self) -> float:
        return self.runs / self.cpu_seconds


async def measure(server: psutil.Process, port: int, chats: int, turns: int) -> Result:
    await asyncio.gather(*(converse(port, f"warm-{number}", 2) for number in range(10)))
    cpu, started, peak = sum(server.cpu_times()[:2]), time.perf_counter(), 0
    load = asyncio.gather(*(converse(port, f"chat-{number}", turns) for number in range(chats)))
    while not load.done():
        await asyncio.wait([load], timeout=0.1)
        peak = max(peak, server.memory_info().rss)
    waits = sorted(wait for waits in load.result() for wait in waits)
    cpu, wall = sum(server.cpu_times()[:2]) - cpu, time.perf_counter() - started
    return Result(len(waits), cpu, wall, waits[int(0.99 * (len(waits) - 1))], peak / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description="Concurrent streaming chats over HTTP.")
    parser.add_argument(
        "--quick", action="store_true", help="check the events on a small load, with no target"
    )
    quick = parser.parse_args().quick
    chats, turns = (100, 2) if quick else (1000, 3)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, chats + 256), hard))
    print(f"{chats} concurrent chats of {turns} turns, {len(expected('', 0))} checked events a turn\n")
    results: dict[str, list[Result]] = {"aiograph": [], "FastAPI with LangGraph": []}
    for _ in range(1 if quick else REPEATS):
        for name, measured in results.items():
            with serving(name) as (server, port):
                measured.append(asyncio.run(measure(server, port, chats, turns)))
    print("| Server | Runs per CPU second | Wall time | p99 to first token | Peak memory |")
    print("|---|---|---|---|---|")
    medians = []
    for name, measured in results.items():
        rates = [result.rate for result in measured]
        medians.append(rate := median(rates))
        print(
            f"| {name} | {rate:.0f} ±{(max(rates) - min(rates)) / 2 / rate:.0%} "
            f"| {median(result.wall_seconds for result in measured):.1f} s "
            f"| {median(result.p99_first_token for result in measured):.1f} s "
            f"| {median(result.peak_megabytes for result in measured):.0f} MB |"
        )
    ratio = medians[0] / medians[1]
    print(f"\n{ratio:.1f} times the runs per CPU second. The target, at full load, is {TARGET:g}.")
    if ratio < TARGET and not quick:
        sys.exit(1)


if __name__ == "__main__":
    main()
