import asyncio
import operator
import threading
from typing import Annotated, Any, TypedDict

import langgraph.graph
import langgraph.prebuilt
import langgraph.types
import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolArg, tool
from pydantic import ValidationError

import aiograph.graph
import aiograph.prebuilt
import aiograph.types
from aiograph._marks import finish_on_cancel
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.config import get_idempotency_key
from aiograph.errors import InvalidUpdateError, UnstorableValueError
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.prebuilt import InjectedStore, ToolNode, ToolRuntime, tools_condition
from aiograph.store.memory import InMemoryStore
from aiograph.types import Command, Send, interrupt

THREAD = {"configurable": {"thread_id": "1"}}


def asking(*calls):
    made = [{"name": name, "args": args, "id": str(n)} for n, (name, args) in enumerate(calls)]
    return {"messages": [AIMessage("", tool_calls=made)]}


def around(node, **options):
    return StateGraph(MessagesState).add_node(node).add_edge(START, "tools").compile(**options)


def answers(state):
    return [message.content for message in state["messages"][1:]]


def program(engine, markers, **options):
    """A graph on `engine`, whose tools are written with the classes of `markers`."""

    class State(engine.graph.MessagesState):
        user: str

    def add(a: int, b: int):
        """Add."""
        return {"sum": a + b}

    def fail():
        """Fail."""
        raise ValueError("broken")

    def who(
        user: Annotated[str, markers.prebuilt.InjectedState("user")], x: Annotated[int, InjectedToolArg] = 0
    ):
        """Read the state."""
        return [user, x]

    def rename(to: str, runtime: markers.prebuilt.ToolRuntime):
        """Write the state."""
        runtime.emit_output_delta("half")
        said = ToolMessage(f"was {runtime.state['user']}", tool_call_id=runtime.tool_call_id)
        return markers.types.Command(update={"user": to, "messages": [said]})

    node = engine.prebuilt.ToolNode([add, fail, who, rename], **options)
    return engine.graph.StateGraph(State).add_node(node).add_edge(START, "tools").compile()


def outcome(graph, calls):
    try:
        state = graph.invoke({**asking(*calls), "user": "ann"})
    except Exception as error:
        return type(error).__name__, str(error)
    return state["user"], [(m.name, m.tool_call_id, m.status, m.content) for m in state["messages"][1:]]


def only_key_errors(error: KeyError):
    return "missing"


@pytest.mark.parametrize("markers", [aiograph, langgraph])
def test_calls_as_in_langgraph(markers):
    calls = [("add", {"a": 1, "b": 2}), ("add", {"a": "x"}), ("nope", {}), ("rename", {"to": "bo"})]
    calls.append(("who", {"user": "forged", "x": 5}))
    assert outcome(program(aiograph, markers), calls) == outcome(program(langgraph, langgraph), calls)


@pytest.mark.parametrize("handle", [..., True, False, "no", ValueError, (KeyError,), repr, only_key_errors])
@pytest.mark.parametrize("call", [("fail", {}), ("add", {})])
def test_errors_as_in_langgraph(handle, call):
    options = (
        {} if handle is ... else {"handle_tool_errors": (lambda e: repr(e)) if handle is repr else handle}
    )
    ours, theirs = (outcome(program(engine, engine, **options), [call]) for engine in (aiograph, langgraph))
    assert ours == theirs


def test_tools_stream_as_in_langgraph():
    def events(engine, call):
        graph = program(engine, engine, handle_tool_errors=True)
        chunks = graph.stream({**asking(call), "user": "ann"}, stream_mode="tools")
        return [{**chunk, "output": type(chunk.get("output")).__name__} for chunk in chunks]

    for call in [("rename", {"to": "bo"}), ("fail", {})]:
        assert events(aiograph, call) == events(langgraph, call)


async def test_sync_calls_overlap_in_and_out_of_a_graph():
    barrier = threading.Barrier(40, timeout=30)

    def meet():
        """Wait for the others."""
        barrier.wait()
        return "met"

    node, state = ToolNode([meet]), asking(*[("meet", {})] * 40)
    assert answers(around(node).invoke(state)) == answers(await around(node).ainvoke(state)) == ["met"] * 40
    assert [message.content for message in node.invoke(state["messages"])] == ["met"] * 40


@pytest.mark.parametrize("use_async", [False, True])
async def test_each_call_has_its_own_question_and_runs_to_its_end_once(use_async):
    keys, paid = [], []

    def buy(item: str):
        """Buy."""
        keys.append((item, get_idempotency_key()))
        return interrupt(item)

    async def pay():
        """Pay."""
        paid.append(1)
        return "paid"

    graph = around(ToolNode([buy, pay], handle_tool_errors=True), checkpointer=InMemorySaver())

    async def run(input):
        return await graph.ainvoke(input, THREAD) if use_async else graph.invoke(input, THREAD)

    state = await run(asking(("buy", {"item": "tea"}), ("pay", {}), ("buy", {"item": "car"})))
    for question in reversed(state["__interrupt__"]):
        state = await run(Command(resume={question.id: f"ok {question.value}"}))
    assert answers(state) == ["ok tea", "paid", "ok car"]
    assert paid == [1]
    assert len(set(keys)) == len({key for _, key in keys}) == 2


async def test_a_marked_tool_finishes_and_is_kept_when_its_run_is_cancelled():
    started, proceed, paid = asyncio.Event(), asyncio.Event(), []

    @tool
    @finish_on_cancel
    async def pay():
        """Pay."""
        started.set()
        await proceed.wait()
        paid.append(1)
        return "paid"

    graph = around(ToolNode([pay]), checkpointer=InMemorySaver())
    run = asyncio.create_task(graph.ainvoke(asking(("pay", {})), THREAD))
    await started.wait()
    run.cancel()
    for _ in range(20):
        await asyncio.sleep(0)
    proceed.set()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert paid == [1]
    assert answers(await graph.ainvoke(None, THREAD)) == ["paid"]
    assert paid == [1]


def test_store_and_context_are_injected():
    def recall(store: Annotated[Any, InjectedStore], runtime: ToolRuntime):
        """Recall."""
        return store.get(("a",), runtime.context["key"]).value

    store = InMemoryStore()
    store.put(("a",), "k", {"n": 1})
    state = around(ToolNode([recall]), store=store).invoke(asking(("recall", {})), context={"key": "k"})
    assert answers(state) == ['{"n": 1}']
    with pytest.raises(ValueError, match=r"compile\(store="):
        around(ToolNode([recall])).invoke(asking(("recall", {})))


async def test_wrappers():
    async def echo(text: str):
        """Echo."""
        return text

    def saying(request, text):
        return request.override(tool_call={**request.tool_call, "args": {"text": text}})

    def wrap(request, execute):
        return execute(saying(request, "sync"))

    async def awrap(request, execute):
        return await execute(saying(request, "async"))

    for options, expected in [
        ({"wrap_tool_call": wrap}, ["sync", "sync"]),
        ({"awrap_tool_call": awrap}, ["async", "async"]),
        ({"wrap_tool_call": wrap, "awrap_tool_call": awrap}, ["sync", "async"]),
    ]:
        graph, state = around(ToolNode([echo], **options)), asking(("echo", {}))
        assert answers(graph.invoke(state)) + answers(await graph.ainvoke(state)) == expected


def test_parallel_commands_all_reach_the_parent():
    def hand_off(to: str):
        """Hand off."""
        return Command(graph=Command.PARENT, goto=to, update={"messages": [("ai", f"to {to}")]})

    graph = StateGraph(MessagesState).add_node("child", around(ToolNode([hand_off]))).add_edge(START, "child")
    for name in "ab":
        graph.add_node(name, lambda _, name=name: {"messages": [("ai", name)]})
    state = graph.compile().invoke(asking(("hand_off", {"to": "a"}), ("hand_off", {"to": "b"})))
    assert answers(state) == ["to a", "to b", "a", "b"]


class Noting(MessagesState):
    notes: Annotated[list, operator.add]
    topic: str


class NotingPrivately(Noting):
    private: str


def note(runtime: ToolRuntime):
    """Write the state."""
    said = ToolMessage("noted", tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [said], "notes": ["note"], "topic": "new"})


def approved():
    """Ask."""
    return interrupt("sure?")


@pytest.mark.parametrize("called", ["as a node", "invoke", "ainvoke", "stream"])
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("passes_on_the_calls", [False, True])
async def test_a_handoff_takes_along_the_results_that_its_conversation_needs(
    passes_on_the_calls, apart, called
):
    def hand_off(runtime: ToolRuntime):
        """Hand off."""
        said = [*runtime.state["messages"], ToolMessage("handed", tool_call_id=runtime.tool_call_id)]
        return Command(graph=Command.PARENT, goto="next", update={"messages": said * passes_on_the_calls})

    def hide(runtime: ToolRuntime):
        """Write a key that the parent lacks."""
        said = ToolMessage("hidden", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [said], "private": "x"})

    def route(state):
        return [Send("tools", [call]) for call in state["messages"][-1].tool_calls] if apart else "tools"

    calls = asking(("note", {}), ("hand_off", {}), ("approved", {}), ("hide", {}))
    child = StateGraph(NotingPrivately).add_node("model", lambda _: calls).add_edge(START, "model")
    child.add_node(ToolNode([note, hand_off, approved, hide])).add_conditional_edges("model", route)
    child = child.compile()

    async def call_async(state):
        return await child.ainvoke(state)

    node = {
        "as a node": child,
        "invoke": lambda state: child.invoke(state),
        "ainvoke": call_async,
        "stream": lambda state: [*child.stream(state, stream_mode="values")][-1],
    }[called]
    graph = StateGraph(Noting).add_node("child", node).add_edge(START, "child")
    graph = graph.add_node("next", lambda _: {"notes": ["next"]}).compile(InMemorySaver(), strict=True)
    await graph.ainvoke({"topic": "old"}, THREAD)
    state = await graph.ainvoke(Command(resume="yes"), THREAD)
    assert (answers(state), state["notes"], state["topic"]) == (
        (["handed", "noted", "yes", "hidden"], ["note", "next"], "new")
        if passes_on_the_calls
        else ([], ["next"], "old")
    )


def test_a_command_from_a_tools_subgraph_keeps_the_other_tools_results():
    def leave(state):
        return Command(graph=Command.PARENT, goto="next", update={"notes": ["deep"]})

    def delegate():
        """Run a graph."""
        return StateGraph(Noting).add_node(leave).add_edge(START, "leave").compile().invoke({})

    graph = StateGraph(Noting).add_node(ToolNode([note, delegate, approved])).add_edge(START, "tools")
    graph = graph.add_node("next", lambda _: {"notes": ["next"]}).compile(InMemorySaver())
    graph.invoke(asking(("note", {}), ("delegate", {}), ("approved", {})), THREAD)
    state = graph.invoke(Command(resume="yes"), THREAD)
    assert (answers(state), state["notes"]) == (["noted", "yes"], ["note", "deep", "next"])


def test_a_command_must_answer_its_call():
    def silent():
        """Say nothing."""
        return Command(update={"messages": []})

    with pytest.raises(ValueError, match="without a ToolMessage"):
        ToolNode([silent]).invoke(asking(("silent", {})))


def test_a_command_without_an_update_only_steers():
    def hang_up():
        """End the call."""
        return Command(goto="bye")

    graph = StateGraph(Noting).add_node(ToolNode([note, hang_up])).add_edge(START, "tools")
    graph = graph.add_node("bye", lambda _: {"notes": ["bye"]}).compile()
    state = graph.invoke(asking(("note", {}), ("hang_up", {})))
    assert (answers(state), state["notes"]) == (["noted"], ["note", "bye"])


def test_langgraphs_interrupt_is_refused_even_when_errors_are_handled():
    def ask():
        """Ask."""
        return langgraph.types.interrupt("sure?")

    with pytest.raises(Exception, match="Import it from aiograph"):
        around(ToolNode([ask], handle_tool_errors=True)).invoke(asking(("ask", {})))


def test_tools_condition():
    assert tools_condition(asking(("a", {}))) == "tools"
    assert tools_condition([{"role": "assistant", "content": "hi"}]) == "__end__"
    with pytest.raises(ValueError, match="messages_key"):
        tools_condition({"chat": ["hi"]})


@tool
def approve(amount: int) -> str:
    """Ask for a number."""
    return f"paid {interrupt(amount, response_schema=int)}"


def test_an_answer_that_fails_its_schema_is_refused_as_in_a_node():
    graph = around(ToolNode([approve], handle_tool_errors=True), checkpointer=InMemorySaver())
    graph.invoke(asking(("approve", {"amount": 5})), THREAD)
    with pytest.raises(ValidationError):
        graph.invoke(Command(resume="many"), THREAD)
    assert answers(graph.invoke(Command(resume=4), THREAD)) == ["paid 4"]


def test_two_tools_cannot_write_one_key_without_a_reducer():
    class State(MessagesState):
        x: int

    @tool
    def set_x(n: int, runtime: ToolRuntime) -> Command:
        """Set x."""
        return Command(update={"x": n, "messages": [ToolMessage("", tool_call_id=runtime.tool_call_id)]})

    graph = StateGraph(State).add_node(ToolNode([set_x])).add_edge(START, "tools").compile()
    assert graph.invoke(asking(("set_x", {"n": 1})))["x"] == 1
    with pytest.raises(InvalidUpdateError, match="'x' was written by the tool 'set_x'"):
        graph.invoke(asking(("set_x", {"n": 1}), ("set_x", {"n": 2})))


@pytest.mark.parametrize("call", ["invoke", "ainvoke"])
@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
async def test_a_subclass_that_overrides_either_call_is_obeyed(method, call):
    def refuse(self, input, config=None):
        raise PermissionError

    graph = around(type("Guarded", (ToolNode,), {method: refuse})([approve]))
    with pytest.raises(PermissionError):
        await getattr(graph, call)(asking(("approve", {"amount": 5})))


def test_a_subclass_that_overrides_langgraphs_internals_is_refused():
    with pytest.raises(TypeError, match="overrides _run_one"):
        type("Guarded", (ToolNode,), {"_run_one": lambda *_: None})


@pytest.mark.parametrize("fault", ["reducer", "router", "sibling", "cancel"])
async def test_a_lone_call_that_finished_does_not_run_again(fault):
    def strike(name):
        if faults == [name]:
            raise ConnectionError(faults.pop())

    @tool
    async def work():
        """Work."""
        calls.append(None)
        if fault == "cancel":
            asyncio.get_running_loop().call_soon(running.cancel)
        done.set()
        return "done"

    async def sibling(state):
        await done.wait()
        strike("sibling")

    def add(old, new):
        if isinstance(new[0], ToolMessage):
            new[0].content += "!"
            strike("reducer")
        return old + new

    class State(TypedDict):
        messages: Annotated[list, add]

    calls, faults, done = [], [fault], asyncio.Event()
    builder = StateGraph(State if fault == "reducer" else MessagesState)
    builder.add_node(ToolNode([work])).add_edge(START, "tools")
    if fault == "router":
        builder.add_conditional_edges("tools", aiograph.inline(lambda _: strike("router") or []))
    if fault == "sibling":
        builder.add_node(sibling).add_edge(START, "sibling")
    graph = builder.compile(checkpointer=InMemorySaver())
    running = asyncio.ensure_future(graph.ainvoke(asking(("work", {})), THREAD))
    with pytest.raises((ConnectionError, asyncio.CancelledError)):
        await running
    assert answers(await graph.ainvoke(None, THREAD)) == ["done!" if fault == "reducer" else "done"]
    assert len(calls) == 1


async def test_a_lone_call_whose_result_cannot_be_stored_fails_its_node():
    @tool
    async def work():
        """Work."""
        return ToolMessage("done", tool_call_id="0", artifact=threading.Lock())

    graph = around(ToolNode([work]), checkpointer=InMemorySaver())
    with pytest.raises(UnstorableValueError, match="artifact"):
        await graph.ainvoke(asking(("work", {})), THREAD)
    [task] = graph.get_state(THREAD).tasks
    assert (task.name, "artifact" in task.error) == ("tools", True)


def test_a_command_with_the_whole_conversation_renames_no_older_answer_with_the_same_call_id():
    def again(runtime: ToolRuntime):
        """Answer."""
        return Command(
            update={"messages": [*runtime.state["messages"], ToolMessage("new", tool_call_id="0")]}
        )

    older = [*asking(("first", {}))["messages"], ToolMessage("old", tool_call_id="0", name="first")]
    state = around(ToolNode([again])).invoke({"messages": [*older, *asking(("again", {}))["messages"]]})
    assert [message.name for message in state["messages"] if message.type == "tool"] == ["first", "again"]
