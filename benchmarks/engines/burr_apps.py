"""The programs for Burr. An application holds its own state, so each run builds one."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable
from typing import Any

from burr.core import ApplicationBuilder, Condition, Result, State, action, default
from burr.core.action import streaming_action
from burr.core.parallelism import MapStates, RunnableGraph
from burr.integrations.persisters.b_aiosqlite import AsyncSQLitePersister

from benchmarks.catalog import BURST, message
from benchmarks.setting import Job, Setting, many


def _action(fn: Any, *keys: str) -> Any:
    return action(reads=[*keys], writes=[*keys])(fn)


async def _add(state: Any) -> Any:
    return state.update(n=state["n"] + 1)


def _builder() -> Any:
    return ApplicationBuilder()  # type: ignore[no-untyped-call]


async def _result(app: Any, last: str, key: str) -> Any:
    return (await app.arun(halt_after=[last]))[2][key]


def _loop(size: int) -> Any:
    builder = _builder().with_actions(add=_action(_add, "n"), end=Result("n"))
    again = Condition.lmda(lambda state: state["n"] < size, ["n"])
    return (
        builder.with_transitions(("add", "add", again), ("add", "end", default))
        .with_state(n=0)
        .with_entrypoint("add")
    )


async def loop(setting: Setting) -> Job:
    app = await _loop(setting.size).abuild()
    return lambda: _result(app, "end", "n")


async def chain(setting: Setting) -> Job:
    names = [f"n{n}" for n in range(setting.size)]
    builder = _builder().with_actions(**{name: _action(_add, "n") for name in names})
    builder.with_transitions(*itertools.pairwise(names)).with_state(n=0).with_entrypoint("n0")
    app = await builder.abuild()
    return lambda: _result(app, names[-1], "n")


async def _log_item(state: Any) -> Any:
    await asyncio.sleep(0)
    return state.update(item=state["item"])


class Spread(MapStates):
    """Runs an action, or the graph `work`, for each of `items`, and appends what each leaves in `key`."""

    reads, writes = ["log"], ["log"]

    def __init__(self, items: Any, work: RunnableGraph | None = None, key: str = "item") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.items, self.work, self.key = items, work, key

    def is_async(self) -> bool:
        return True

    def action(self, state: Any, inputs: Any) -> Any:
        return self.work or _action(_log_item, "item")

    async def states(self, state: Any, context: Any, inputs: Any) -> AsyncGenerator[Any, None]:
        for item in self.items:
            yield state.update(item=item)

    async def reduce(self, state: Any, states: Any) -> Any:  # type: ignore[override]
        return state.extend(log=[each[self.key] async for each in states])


async def _spreading(spread: Spread) -> Job:
    builder = _builder().with_actions(spread=spread).with_transitions()
    app = await builder.with_state(log=[]).with_entrypoint("spread").abuild()
    return lambda: _result(app, "spread", "log")


async def fan_out(setting: Setting) -> Job:
    return await _spreading(Spread(range(setting.size)))


def _diamond() -> Any:
    def logs(name: str) -> Any:
        async def run(state: Any) -> Any:
            await asyncio.sleep(0)
            return state.append(log=name)

        return _action(run, "log")

    builder = _builder().with_actions(a=logs("a"), middle=Spread("bcd"), e=logs("e"))
    return builder.with_transitions(("a", "middle"), ("middle", "e")).graph_builder.build()


def _requests(setting: Setting, equip: Callable[[Any, int], Any]) -> Job:
    graph = _diamond()

    async def request(number: int) -> Any:
        builder = _builder().with_graph(graph).with_state(log=[]).with_entrypoint("a")
        return await _result(await equip(builder, number).abuild(), "e", "log")

    return lambda: many(setting.size, request)


async def requests(setting: Setting) -> Job:
    return _requests(setting, lambda builder, _: builder)


async def nested(setting: Setting) -> Job:
    inner = RunnableGraph(_diamond(), entrypoint="a", halt_after=["e"])
    return await _spreading(Spread(range(setting.size), inner, "log"))


async def tokens(setting: Setting) -> Job:
    async def talk(state: State[Any]) -> Any:
        for number in range(setting.size):
            yield {"n": number}, None
            if number % BURST == BURST - 1:
                await asyncio.sleep(0)
        yield {"n": 0}, state

    builder = _builder().with_actions(talk=streaming_action(reads=[], writes=[])(talk)).with_transitions()
    app = await builder.with_entrypoint("talk").abuild()

    async def job() -> Any:
        _, stream = await app.astream_result(halt_after=["talk"])
        return sum([chunk["n"] async for chunk in stream])

    return job


async def waiting(setting: Setting) -> Job:
    async def wait(state: Any) -> Any:
        await setting.park()
        return state.update(n=1)

    graph = _builder().with_actions(wait=_action(wait, "n")).with_transitions().graph_builder.build()

    async def run(_number: int) -> Any:
        app = await _builder().with_graph(graph).with_state(n=0).with_entrypoint("wait").abuild()
        return await _result(app, "wait", "n")

    async def job() -> Any:
        return sum(await many(setting.size, run))

    return job


async def _persisting(setting: Setting) -> Callable[[Any, object], Any]:
    """What puts a builder's application on the file, under an id."""
    persister: Any = await AsyncSQLitePersister.from_values(db_path=str(setting.path))
    setting.stack.push_async_callback(persister.cleanup)
    await persister.initialize()
    return lambda builder, id: builder.with_state_persister(persister).with_identifiers(app_id=str(id))


async def _persisted(setting: Setting, builder: Any) -> Any:
    return await (await _persisting(setting))(builder, "t").abuild()


async def sqlite_loop_durable(setting: Setting) -> Job:
    app = await _persisted(setting, _loop(setting.size))
    return lambda: _result(app, "end", "n")


sqlite_loop = sqlite_loop_durable


async def sqlite_threads(setting: Setting) -> Job:
    """The persister cascades, so b, c and d are stored too, each as an application of its own."""
    return _requests(setting, await _persisting(setting))


async def sqlite_chat(setting: Setting) -> Job:
    """The application stays in memory between turns, where the graph engines load the thread."""

    async def reply(state: Any, said: str) -> Any:
        answer = {"role": "assistant", "content": message(len(state["log"]) + 1, 1000)}
        return state.extend(log=[{"role": "user", "content": said}, answer])

    builder = _builder().with_actions(reply=_action(reply, "log")).with_transitions(("reply", "reply"))
    app = await _persisted(setting, builder.with_state(log=[]).with_entrypoint("reply"))

    async def job() -> Any:
        for turn in range(setting.size):
            log = (await app.arun(halt_after=["reply"], inputs={"said": message(2 * turn, 1000)}))[2]["log"]
        return len(log), log[-1]["content"][:20]

    return job


chat_on_disk = sqlite_chat
