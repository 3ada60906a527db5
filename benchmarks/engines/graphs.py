"""The programs for aiograph and LangGraph: one text, and only the import differs.

"LangGraph tuned" stores only at the end of a run, and keeps its lists in a `DeltaChannel`.
"""

import asyncio
import operator
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import chain as flatten
from typing import Annotated, Any, TypedDict

from benchmarks.catalog import BURST, HISTORY, message
from benchmarks.setting import Job, Setting, many

START, END = "__start__", "__end__"


class Count(TypedDict):
    n: int


class Log(TypedDict):
    log: Annotated[list[Any], operator.add]


def module(setting: Setting, name: str) -> Any:
    return import_module(f"{setting.engine.split()[0].lower()}.{name}")


def builder_of(setting: Setting, schema: Any) -> Any:
    return module(setting, "graph").StateGraph(schema)


async def saver_of(setting: Setting, **options: Any) -> Any:
    if setting.url is None:
        kind = module(setting, "checkpoint.sqlite.aio").AsyncSqliteSaver
    else:
        kind = module(setting, "checkpoint.postgres.aio").AsyncPostgresSaver
    opening = kind.from_conn_string(setting.url or str(setting.path), **options)
    saver = await setting.stack.enter_async_context(opening)
    await saver.setup()
    return saver


def is_tuned(setting: Setting) -> bool:
    return setting.engine.endswith("tuned")


def stored(setting: Setting) -> dict[str, Any]:
    return {"durability": "exit"} if is_tuned(setting) else {}


def thread(name: object = "t") -> dict[str, Any]:
    return {"configurable": {"thread_id": str(name)}}


def steps(setting: Setting) -> dict[str, Any]:
    return {"recursion_limit": setting.size + 10, **thread()}


def _cycle(setting: Setting, schema: Any, node: Any, router: Any) -> Any:
    builder = builder_of(setting, schema).add_node("add", node).add_edge(START, "add")
    return builder.add_conditional_edges("add", router)


def _loop(setting: Setting, schema: Any = Count) -> Any:
    async def add(state: Any) -> Any:
        return {"n": state["n"] + 1}

    async def route(state: Any) -> str:
        return "add" if state["n"] < setting.size else END

    return _cycle(setting, schema, add, route)


def _counting(setting: Setting, graph: Any, input: Any = None, **options: Any) -> Job:
    async def job() -> Any:
        return (await graph.ainvoke(input or {"n": 0}, steps(setting), **options))["n"]

    return job


async def loop(setting: Setting) -> Job:
    return _counting(setting, _loop(setting).compile())


async def chain(setting: Setting) -> Job:
    async def add(state: Count) -> Count:
        return {"n": state["n"] + 1}

    builder = builder_of(setting, Count).add_sequence([(f"n{n}", add) for n in range(setting.size)])
    return _counting(setting, builder.add_edge(START, "n0").compile())


def _spread(setting: Setting, work: Any) -> Job:
    send = module(setting, "types").Send

    async def spread(_state: Log) -> list[Any]:
        return [send("work", number) for number in range(setting.size)]

    graph = builder_of(setting, Log).add_node("work", work).add_conditional_edges(START, spread).compile()

    async def job() -> Any:
        return (await graph.ainvoke({"log": []}))["log"]

    return job


async def fan_out(setting: Setting) -> Job:
    async def work(number: int) -> Log:
        await asyncio.sleep(0)
        return {"log": [number]}

    return _spread(setting, work)


def diamond(setting: Setting, wait: float = 0) -> Any:
    """a, then b, c and d, then e. Each node waits and logs its name."""

    def node(name: str) -> Any:
        async def run(_state: Log) -> Log:
            await asyncio.sleep(wait)
            return {"log": [name]}

        return run

    builder = builder_of(setting, Log)
    for name in "abcde":
        builder.add_node(name, node(name))
    for name in "bcd":
        builder.add_edge("a", name)
    return builder.add_edge(START, "a").add_edge(list("bcd"), "e")


async def request_of(setting: Setting, *, on_disk: bool, wait: float = 0) -> Callable[[int], Any]:
    graph = diamond(setting, wait).compile(checkpointer=await saver_of(setting) if on_disk else None)
    options = stored(setting) if on_disk else {}

    async def request(number: int) -> Any:
        return (await graph.ainvoke({"log": []}, thread(number) if on_disk else None, **options))["log"]

    return request


async def requests(setting: Setting) -> Job:
    request = await request_of(setting, on_disk=False)
    return lambda: many(setting.size, request)


async def nested(setting: Setting) -> Job:
    inner = diamond(setting).compile()

    async def work(_number: int) -> Log:
        return {"log": [(await inner.ainvoke({"log": []}))["log"]]}

    return _spread(setting, work)


async def tokens(setting: Setting) -> Job:
    get_writer = module(setting, "config").get_stream_writer

    async def talk(_state: Count) -> None:
        write = get_writer()
        for number in range(setting.size):
            write(number)
            if number % BURST == BURST - 1:
                await asyncio.sleep(0)

    graph = builder_of(setting, Count).add_node(talk).add_edge(START, "talk").compile()

    async def job() -> int:
        total = 0
        async for chunk in graph.astream({"n": 0}, stream_mode="custom"):
            total += chunk
        return total

    return job


async def waiting(setting: Setting) -> Job:
    async def wait(_state: Count) -> Count:
        await setting.park()
        return {"n": 1}

    graph = builder_of(setting, Count).add_node(wait).add_edge(START, "wait").compile()

    async def job() -> Any:
        return sum(state["n"] for state in await many(setting.size, lambda _: graph.ainvoke({"n": 0})))

    return job


async def sqlite_loop(setting: Setting) -> Job:
    return _counting(setting, _loop(setting).compile(checkpointer=await saver_of(setting)), **stored(setting))


async def sqlite_loop_durable(setting: Setting) -> Job | None:
    if is_tuned(setting):
        return None
    return _counting(setting, _loop(setting).compile(checkpointer=await saver_of(setting)), durability="sync")


async def sqlite_threads(setting: Setting) -> Job:
    request = await request_of(setting, on_disk=True)
    return lambda: many(setting.size, request)


def _extend(log: list[Any], writes: Sequence[list[Any]]) -> list[Any]:
    return [*log, *flatten.from_iterable(writes)]


async def _chat_graph(setting: Setting, length: int) -> Any:
    reducer = module(setting, "channels.delta").DeltaChannel(_extend) if is_tuned(setting) else operator.add

    class Chat(TypedDict):
        log: Annotated[list[Any], reducer]

    async def reply(state: Any) -> Any:
        return {"log": [{"role": "assistant", "content": message(len(state["log"]), length)}]}

    builder = builder_of(setting, Chat).add_node(reply).add_edge(START, "reply")
    return builder.compile(checkpointer=await saver_of(setting))


async def _chat(setting: Setting, length: int, **options: Any) -> Job:
    graph = await _chat_graph(setting, length)

    async def job() -> Any:
        for turn in range(setting.size):
            said = {"role": "user", "content": message(2 * turn, length)}
            log = (await graph.ainvoke({"log": [said]}, thread(), **options))["log"]
        return len(log), dict(log[-1])["content"][:20]  # A DeltaChannel makes LangChain messages of dicts.

    return job


async def sqlite_chat(setting: Setting) -> Job:
    return await _chat(setting, 1000, **stored(setting))


chat_on_disk = sqlite_chat


async def long_thread(setting: Setting) -> Job:
    """Writes the thread that `cold_load` and `history` read. It keeps every snapshot, also when tuned."""
    return await _chat(setting, 20)


async def cold_load(setting: Setting) -> Job:
    graph = await _chat_graph(setting, 20)

    async def job() -> int:
        return len((await graph.aget_state(thread())).values["log"])

    return job


async def history(setting: Setting) -> Job:
    graph = await _chat_graph(setting, 20)

    async def job() -> int:
        lengths = [
            len(past.values["log"]) async for past in graph.aget_state_history(thread(), limit=HISTORY)
        ]
        return (
            len(lengths)
            if lengths == sorted(lengths, reverse=True) and lengths[0] == 2 * setting.size
            else -1
        )

    return job


def _sync_loop(setting: Setting, mark: Callable[[Any], Any] = lambda fn: fn) -> Any:
    def add(state: Count) -> Count:
        return {"n": state["n"] + 1}

    def route(state: Count) -> str:
        return "add" if state["n"] < setting.size else END

    return _cycle(setting, Count, mark(add), mark(route)).compile()


async def sync_invoke(setting: Setting) -> Job:
    graph = _sync_loop(setting)

    async def job() -> Any:
        return graph.invoke({"n": 0}, steps(setting))["n"]

    return job


async def sync_ainvoke(setting: Setting) -> Job:
    return _counting(setting, _sync_loop(setting))


async def sync_inline(setting: Setting) -> Job:
    """LangGraph has no such mark, so there it is the same as `sync_ainvoke`."""
    if setting.engine != "aiograph":
        return await sync_ainvoke(setting)
    return _counting(setting, _sync_loop(setting, import_module("aiograph").inline))


async def pydantic_state(setting: Setting) -> Job:
    from pydantic import BaseModel

    class Ticket(BaseModel):
        n: int
        title: str = "A lamp does not work"
        tags: list[str] = ["lamp", "urgent"]

    async def add(state: Ticket) -> Any:
        return {"n": state.n + 1}

    async def route(state: Ticket) -> str:
        return "add" if state.n < setting.size else END

    return _counting(setting, _cycle(setting, Ticket, add, route).compile(), Ticket(n=0))


async def wide_state(setting: Setting) -> Job:
    values = {"n": 0, **{f"key{number}": number for number in range(49)}}
    make: Any = TypedDict
    return _counting(setting, _loop(setting, make("Wide", dict.fromkeys(values, int))).compile(), values)


def _turn(setting: Setting, graph: Any) -> Any:
    async def turn(conversation: int, said: list[Any]) -> Any:
        return (await graph.ainvoke({"messages": said}, thread(conversation), **stored(setting)))["messages"]

    return turn


async def _agent(setting: Setting, **options: Any) -> Any:
    from benchmarks.agent import double, reply

    async def model(state: Any) -> Any:
        return {"messages": [reply(state["messages"])]}

    prebuilt = module(setting, "prebuilt")
    builder = builder_of(setting, module(setting, "graph").MessagesState).add_node(model)
    builder.add_node("tools", prebuilt.ToolNode([double])).add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", prebuilt.tools_condition)
    return _turn(setting, builder.compile(checkpointer=await saver_of(setting, **options)))


async def agents(setting: Setting) -> Job:
    from benchmarks.agent import many_chats

    return many_chats(setting, await _agent(setting))


async def agent_chat(setting: Setting) -> Job:
    from benchmarks.agent import one_chat

    return one_chat(setting, await _agent(setting))


async def long_chat(setting: Setting) -> Job:
    from benchmarks.agent import later_turns

    return await later_turns(setting, await _agent(setting))


short_chat = long_chat


async def long_chat_promised(setting: Setting) -> Job | None:
    """The program promises to change nothing in place. Only aiograph has that option."""
    from benchmarks.agent import later_turns

    if setting.engine != "aiograph":
        return None
    return await later_turns(setting, await _agent(setting, in_place="never"))


short_chat_promised = long_chat_promised


async def create_agent(setting: Setting) -> Job:
    """LangChain's own agent, which imports `langgraph`. With `compat`, that gives it aiograph."""
    from benchmarks.agent import ScriptedModel, double, many_chats

    if setting.engine == "aiograph":
        import_module("aiograph.compat").install()
    create = import_module("langchain.agents").create_agent
    graph = create(ScriptedModel(), [double], checkpointer=await saver_of(setting))
    assert isinstance(graph, module(setting, "graph.state").CompiledStateGraph)
    return many_chats(setting, _turn(setting, graph))


async def messages(setting: Setting) -> Job:
    """A LangChain model streams single characters. Most of the cost is LangChain's own."""
    from langchain_core.language_models import FakeListChatModel

    model = FakeListChatModel(responses=["x" * setting.size])

    async def talk(state: Any) -> Any:
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = (
        builder_of(setting, module(setting, "graph").MessagesState)
        .add_node(talk)
        .add_edge(START, "talk")
        .compile()
    )

    async def job() -> int:
        stream = graph.astream({"messages": ["Hello"]}, stream_mode="messages")
        return [token.content async for token, _ in stream].count("x")

    return job
