"""A program for type checkers, never run. A line with `# wrong` must be reported, and no other line."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypedDict, assert_type

from aiograph import (
    Budget,
    CachePolicy,
    Command,
    CompiledStateGraph,
    InMemorySaver,
    Limit,
    RetryPolicy,
    Runtime,
    SqliteSaver,
    StateGraph,
    interrupt,
    pause_for,
    pause_until,
    take_events,
    wait_for_event,
)
from aiograph.checkpoint.base import ThreadInfo
from aiograph.func import entrypoint, task
from aiograph.types import GraphOutput, Interrupt, StateSnapshot, StreamMode, StreamPart, ValuesStreamPart


class State(TypedDict):
    text: str


class Sparse(TypedDict, total=False):
    text: str


@dataclass
class Report:
    pages: int


def node(state: State) -> State:
    return state


def with_context(state: State, runtime: Runtime[Report]) -> None:
    assert_type(runtime.context.pages, int)


builder = StateGraph(State).add_node(node, reads=["text"], writes=["text"], limit=Limit(2))
graph = builder.compile(InMemorySaver(), overlap=True)
reports = StateGraph(Report).compile()
narrowed = StateGraph(State, Report, input_schema=Sparse, output_schema=Report).compile()
config = {"configurable": {"thread_id": "1"}}


async def results() -> None:
    assert_type(graph, CompiledStateGraph[State, Any, Any, State])
    assert_type(graph.invoke({}), Any)
    assert_type(graph.invoke({}, version="v2"), GraphOutput[State])
    assert_type((await reports.ainvoke({}, config, version="v2", durability="sync")).value, Report)
    assert_type(narrowed.invoke({}, version="v2", context=Report(1)).value, Report)
    assert_type(graph.invoke({}, version="v2", output_keys="text"), GraphOutput[Any])
    assert_type(await graph.abatch([{}], version="v2", name="march"), list[GraphOutput[State]])
    assert_type(graph.batch([{}], version="v2", return_exceptions=True), list[Any])
    assert_type(next(reports.batch_as_completed([{}], version="v2")), tuple[int, GraphOutput[Report]])
    print(graph.invoke({}, version="v2").value["txet"])  # wrong


async def chunks() -> None:
    async for chunk in reports.astream({}, stream_mode=["values", "updates", "messages"], version="v2"):
        assert_type(chunk["ns"], tuple[str, ...])
        if chunk["type"] == "values":
            assert_type(chunk["data"], Report)
            assert_type(chunk["interrupts"], tuple[Interrupt[Any], ...])
        elif chunk["type"] == "updates":
            assert_type(chunk["data"], dict[str, Any])
        elif chunk["type"] == "messages":
            assert_type(chunk["data"], tuple[Any, dict[str, Any]])
    assert_type(next(graph.stream({}, version="v2"))["data"], dict[str, Any])
    assert_type(next(graph.stream({}, stream_mode="values", version="v2"))["data"], State)
    assert_type(next(graph.stream({}, stream_mode="values", version="v2", subgraphs=True))["data"], Any)
    assert_type(next(graph.stream({}, stream_mode="tasks", version="v2"))["data"], dict[str, Any])
    assert_type(next(graph.stream({})), Any)
    print(next(graph.stream({}, version="v2"))["date"])  # wrong


async def snapshots() -> None:
    assert_type((await graph.aget_state(config)).metadata["step"], int | Any)
    assert_type(next(graph.get_state_history(config)).metadata["nodes"], list[str] | Any)
    graph.get_state(config).values.keys().append("text")  # wrong
    own_type(graph.get_state(config))
    async for past in reports.aget_state_history(config, limit=2):
        assert_type(past.metadata["source"], str | Any)
        print(past.metadata["step"].upper())  # wrong


def own_type(snapshot: StateSnapshot[State]) -> None:
    assert_type(snapshot.values["text"], str)


def questions() -> None:
    assert_type(interrupt("?"), Any)
    assert_type(interrupt("?", response_schema={"type": "string"}), Any)
    assert_type(interrupt("?", response_schema=Report), Report)
    assert_type(interrupt("?", response_schema=Report, timeout=5, default=None), Report | None)


async def waits_and_savers() -> None:
    pause_for(timedelta(days=1))
    assert_type(take_events("steer"), list[Any])
    assert_type(await graph.asend_event(config, "paid", 1, key="a"), bool)
    assert_type(graph.resume_due(max_concurrency=5), dict[str, Any])
    assert_type(Budget(cost=1).spent, dict[str, float])
    assert_type(InMemorySaver().list_threads(status="done"), list[ThreadInfo])


async def mistakes() -> None:
    StateGraph(State, output_shema=State)  # wrong
    builder.add_node("a", node, retry_polcy=RetryPolicy())  # wrong
    builder.add_node("a", node, reads=1)  # wrong
    builder.set_node_defaults(timout=1)  # wrong
    builder.compile(overlaps=True)  # wrong
    graph.invoke({}, durabilty="sync")  # wrong
    graph.invoke({}, budget=5)  # wrong
    await graph.ainvoke({}, version="v3")  # wrong
    graph.stream({}, stream_mode="value")  # wrong
    graph.astream({}, subgraph=True)  # wrong
    await graph.abatch([{}], max_concurency=2)  # wrong
    graph.batch([{}], durabilty="sync")  # wrong
    graph.batch_as_completed([{}], return_exception=True)  # wrong
    graph.abatch_as_completed([{}], contxt={})  # wrong
    narrowed.invoke({}, context=1)  # wrong
    graph.get_state(config, subgraph=True)  # wrong
    graph.update_state(config, {}, asnode="a")  # wrong
    graph.send_event(config, "paid", keys="a")  # wrong
    graph.resume_due(contxt=1)  # wrong
    interrupt("?", schema=Report)  # wrong
    wait_for_event("paid", timout=1)  # wrong
    pause_for("1h")  # wrong
    pause_until(5)  # wrong
    Budget(cost="5")  # wrong
    CachePolicy(versions=1)  # wrong
    Command(go_to="a")  # wrong
    SqliteSaver("threads.db", leese=1)  # wrong
    InMemorySaver().prune(keep=1)  # wrong
    task(retry_polcy=None)  # wrong
    entrypoint(checkpoint=None)  # wrong


# What follows passed when results were `Any`, and must go on passing.


def show(part: StreamPart, values: dict[str, Any], snapshot: StateSnapshot) -> None:
    print(snapshot.values.anything, StateSnapshot({}, (), config, None, None, None, (), ()))


def show_values(part: ValuesStreamPart[State]) -> None: ...


def annotated() -> CompiledStateGraph[State]:
    wider: StateGraph[State] = StateGraph(State, output_schema=Report)
    StateGraph(State, input=State, output=Sparse, config_schema=Report)
    StateGraph(dict).add_node("double", lambda state: {"n": 2 * state["n"]})
    print(2 * StateGraph(dict).compile().invoke({}, version="v2").value["n"])
    return wider.compile()


class Builder(StateGraph[State]):
    def __init__(self) -> None:
        super().__init__(State)


class Plain(StateGraph):
    pass


def untyped_uses(any_graph: CompiledStateGraph, modes: list[StreamMode], **options: Any) -> None:
    snapshot = StateGraph(Sparse).compile().get_state(config)
    print(snapshot.values["text"], snapshot.values["private"], snapshot.metadata["mine"])
    print((snapshot.values or {})["text"], (snapshot.metadata or {}).get("step"))
    print(reports.get_state(config).values["pages"], reports.invoke({}, version="v2")["pages"])
    print(any_graph.get_state(config).values[-1], Plain(State).compile().invoke({}))
    node(graph.get_state(config).values)
    node(any_graph.get_state(config).values)
    node(graph.invoke({}, config, **options))
    node(graph.batch([{}], **options)[0])
    node(next(graph.stream({}, **options)))
    graph.batch([{}], [config], stream_mode="updates", checkpoint_during=False, output_keys=["text"])
    for part in graph.stream({}, stream_mode=modes, version="v2", subgraphs=True):
        show(part, snapshot.values, snapshot)
        print(part["data"], [*part.get("interrupts", ())])
    for whole in graph.stream({}, stream_mode="values", version="v2"):
        show_values(whole)
        show(whole, snapshot.metadata, snapshot)
    for either in graph.stream({}, stream_mode=["messages", "updates"], version="v2"):
        print(either["data"][0].content if either["type"] == "messages" else either["data"].items())
    for mine in graph.stream({}, stream_mode=["updates", "custom"], version="v2"):
        print(mine["data"].keys() if mine["type"] == "updates" else mine["data"].upper())


def plain_strings(text: str, options: dict[str, str]) -> None:
    print(
        graph.batch([{}], durability=text, stream_mode=text, version=text), graph.batch([{}], None, **options)
    )
    print(graph.batch_as_completed([{}], on_busy=text), graph.abatch_as_completed([{}], print_mode=text))


def extend(any_builder: StateGraph[State]) -> None:
    with_output = StateGraph(State, output_schema=Report)
    extend(with_output)
    extend(builder)


def either_version(version: Literal["v1", "v2"]) -> None:
    print(graph.invoke({}, version=version)["text"], [*graph.stream({}, version=version)])
