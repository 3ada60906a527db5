"""Threads that LangGraph wrote go on here as they would have there."""

import operator
import shutil
import sqlite3
from contextlib import closing
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver as TheirSaver

from aiograph.checkpoint import InMemorySaver, SqliteSaver
from aiograph.errors import FormatVersionError
from tests.support import Log, says, thread


def library(name):
    wanted = {
        "types": "Command Overwrite Send interrupt",
        "func": "entrypoint task",
        "graph": "MessagesState StateGraph",
        "prebuilt": "ToolNode",
    }
    found = {
        key: getattr(import_module(f"{name}.{module}"), key)
        for module in wanted
        for key in wanted[module].split()
    }
    return SimpleNamespace(**found)


class Kit:
    """Builds graphs with either library, and notes which nodes ran."""

    def __init__(self, name, broken=False):
        self.lib, self.calls, self.broken = library(name), [], broken

    def node(self, name):
        def act(state):
            self.calls.append(name)
            if name == "flaky" and self.broken:
                raise ConnectionError("down")
            asked = [self.lib.interrupt(f"{name} {n}") for n in range(name.count("?"))]
            return says(name)(state) if not asked else {"log": asked}

        return act

    def graph(self, *paths, **special):
        builder = self.lib.StateGraph(Log)
        for path in paths:
            for name in path:
                if name not in builder.nodes:
                    builder.add_node(name, special.get(name) or self.node(name), defer=name == "late")
            for source, target in zip(["__start__", *path], path, strict=False):
                if (source, target) not in builder.edges:
                    builder.add_edge(source, target)
        return builder


def joined(kit):
    builder = kit.graph(["a"], ["b", "c?"]).add_node("z", kit.node("z"))
    return builder.add_edge(["a", "c?"], "z")


def sent(kit, action=None):
    def work(item):
        kit.calls.append(item["log"][0])
        return {"log": [kit.lib.interrupt(item["log"][0]) if item["log"] != ["0"] else "0"]}

    builder = kit.graph(["a"]).add_node("work", action or work)
    return builder.add_conditional_edges(
        "a", lambda _: [kit.lib.Send("work", {"log": [str(n)]}) for n in range(12)]
    )


def sent_subgraphs(kit):
    inner = kit.graph(["x", "y"], y=lambda state: {"log": [kit.lib.interrupt(state["log"][0])]})
    return sent(kit, inner.compile())


def tools(kit, *actions):
    """One node that calls a tool for each action."""

    def work(number: int) -> str:
        """Do one of the actions."""
        return str(actions[number]({"log": []})["log"])

    calls = [
        {"type": "tool_call", "name": "work", "id": str(n), "args": {"number": n}}
        for n in range(len(actions))
    ]

    def node(state):
        return {"log": [message.content for message in kit.lib.ToolNode([work]).invoke(calls)["messages"]]}

    return kit.graph(["tools", "z"], tools=node)


SCENES = {
    "finished": lambda kit: kit.graph(["a", "b"]),
    "question": lambda kit: kit.graph(["a", "b?", "c"]),
    "second question": lambda kit: kit.graph(["a", "b??", "c"]),
    "finished sibling": lambda kit: kit.graph(["a", "c"], ["b?"]),
    "failure": lambda kit: kit.graph(["a", "c"], ["flaky"]),
    "breakpoint": lambda kit: kit.graph(["a", "stop", "c"]),
    "join": joined,
    "deferred": lambda kit: kit.graph(["a", "late"], ["b", "c?", "d"]),
    "sends": sent,
    "subgraph": lambda kit: kit.graph(["a", "sub", "c"], sub=kit.graph(["x", "y?", "z"]).compile()),
    "subgraph's second question": lambda kit: kit.graph(["sub"], sub=kit.graph(["x", "y??"]).compile()),
    "subgraph's breakpoint": lambda k: k.graph(
        ["sub"], sub=k.graph(["x", "y"]).compile(interrupt_before=["y"])
    ),
    "subgraph's memory": lambda kit: kit.graph(
        ["sub"], sub=kit.graph(["x", "y?"]).compile(checkpointer=True)
    ),
    "two levels": lambda k: k.graph(["s"], s=k.graph(["m", "t"], t=k.graph(["x", "y?"]).compile()).compile()),
    "sent subgraphs": sent_subgraphs,
    "tool's question": lambda kit: tools(kit, kit.node("t?")),
    "tool's second question": lambda kit: tools(kit, kit.node("t??")),
    "one of two tools' question": lambda kit: tools(kit, kit.node("plain"), kit.node("t?")),
    "tool's graph": lambda kit: tools(kit, kit.graph(["x", "y?", "z"]).compile().invoke),
    "one of two tools' graph": lambda k: tools(k, k.node("plain"), k.graph(["x", "y?"]).compile().invoke),
}


def advance(kit, graph):
    """Answer what is asked, or go on."""
    questions = [q for task in graph.get_state(thread()).tasks if not task.result for q in task.interrupts]
    answers = {question.id: f"yes to {question.value}" for question in questions}
    return graph.invoke(kit.lib.Command(resume=answers) if answers else None, thread())


def outline(graph):
    past = [
        (s.values, sorted(s.next), s.metadata["step"], s.config) for s in graph.get_state_history(thread())
    ]
    return past[1:], graph.checkpointer.get(thread())["channel_values"]["log"]


@pytest.fixture(params=["current", "without task paths"])
def age(request):
    """Makes a file look as older releases of LangGraph's saver wrote it."""

    def apply(path):
        if request.param != "current":
            with closing(sqlite3.connect(path)) as connection:
                connection.execute("ALTER TABLE writes DROP COLUMN task_path")

    return apply


@pytest.mark.parametrize("scene", SCENES)
def test_a_thread_goes_on_as_it_would_have(scene, path, age, tmp_path_factory):
    def compiled(kit, saver):
        stops = {"interrupt_before": ["stop"]} if scene == "breakpoint" else {}
        return SCENES[scene](kit).compile(checkpointer=saver, **stops)

    theirs, ours = Kit("langgraph", broken=True), Kit("aiograph")
    with TheirSaver.from_conn_string(path) as saver:
        graph = compiled(theirs, saver)
        try:
            graph.invoke({"log": ["in"]}, thread(metadata={"user": "ann"}), durability="sync")
        except ConnectionError:
            assert scene == "failure"
        if "second" in scene:
            advance(theirs, graph)
    intact = shutil.copy(path, tmp_path_factory.mktemp("intact"))
    age(path)
    before = Path(path).read_bytes()
    moved = InMemorySaver()
    assert moved.import_langgraph(path) == ["1"] and moved.import_langgraph(path) == []
    assert Path(path).read_bytes() == before and len([*Path(path).parent.iterdir()]) == 1
    status = {"finished": "done", "failure": "failed"}.get(scene, "paused")
    assert ids(moved.list_threads(status=status, metadata={"user": "ann"})) == ["1"]
    theirs.calls, theirs.broken = [], False
    with TheirSaver.from_conn_string(intact) as saver:
        there, here = compiled(theirs, saver), compiled(ours, moved)
        assert outline(here) == outline(there)
        assert advance(ours, here) == advance(theirs, there)
        assert sorted(ours.calls) == sorted(theirs.calls)
        assert (
            here.invoke({"log": ["more"]}, thread())["log"][:9]
            == there.invoke({"log": ["more"]}, thread())["log"][:9]
        )


def ids(infos):
    return [info.thread_id for info in infos]


def test_a_chat_moves_in_and_can_be_rewound(path, tmp_path):
    def chat(lib, saver):
        builder = lib.StateGraph(lib.MessagesState).add_edge("__start__", "reply")
        builder.add_node("reply", lambda state: {"messages": [AIMessage(str(len(state["messages"])))]})
        return builder.compile(checkpointer=saver)

    with TheirSaver.from_conn_string(path) as saver:
        for name in "1112":
            said = chat(library("langgraph"), saver).invoke({"messages": ["hi"]}, thread(name))
    with pytest.raises(FormatVersionError, match=r"LangGraph's checkpoints.*import_langgraph"):
        chat(library("aiograph"), SqliteSaver(path)).get_state(thread())
    with SqliteSaver(tmp_path / "new.db") as saver:
        assert saver.import_langgraph(path, thread_ids=[2]) == ["2"] and saver.import_langgraph(path) == ["1"]
        graph = chat(library("aiograph"), saver)
        assert graph.get_state(thread("2")).values == said
        second_turn = [*graph.get_state_history(thread())][4]
        assert [m.content for m in graph.invoke(None, second_turn.config)["messages"]] == [
            "hi",
            "1",
            "hi",
            "3",
        ]
        with pytest.raises(ValueError, match="no thread '3'"):
            saver.import_langgraph(path, thread_ids=[3])
        with pytest.raises(FormatVersionError, match="no checkpoints of LangGraph"):
            InMemorySaver().import_langgraph(tmp_path / "new.db")


def test_a_thread_that_cannot_be_read_leaves_nothing_behind(path):
    with TheirSaver.from_conn_string(path) as saver:
        SCENES["finished"](Kit("langgraph")).compile(checkpointer=saver).invoke({"log": []}, thread())
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(
            "UPDATE checkpoints SET type = 'pickle' WHERE rowid = (SELECT max(rowid) FROM checkpoints)"
        )
    saver = InMemorySaver()
    with pytest.raises(FormatVersionError, match="Pickled"):
        saver.import_langgraph(path)
    assert saver.list_threads() == []


@pytest.mark.parametrize("kind", ["finished entrypoint", "paused entrypoint"])
def test_a_thread_that_would_lose_something_is_refused(path, kind, age):
    lib = library("langgraph")

    def flow(input):
        return lib.task(says("a"))(input).result(), "paused" in kind and lib.interrupt("?")

    with TheirSaver.from_conn_string(path) as saver:
        lib.entrypoint(checkpointer=saver)(flow).invoke({"log": ["in"]}, thread())
    age(path)
    with pytest.raises(FormatVersionError, match=f"{kind.split()[-1]}.*thread_ids="):
        InMemorySaver().import_langgraph(path)


def with_deltas(name, saver, annotation):
    lib = library(name)

    def ask(state):
        return {"log": [lib.interrupt(len(state["log"]))]}

    builder = lib.StateGraph(TypedDict("State", {"log": Annotated[list, annotation]}))
    builder.add_node("a", says("a")).add_node("ask", ask).add_edge("__start__", "a").add_edge("b", "ask")
    builder.add_node("b", lambda item: item)
    builder.add_conditional_edges("a", lambda _: [lib.Send("b", {"log": [n]}) for n in range(3)])
    return lib, builder.compile(checkpointer=saver)


@pytest.mark.parametrize("imported", [True, False])
@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("snapshot_frequency", [3, 100])
def test_a_delta_channel_has_its_value_at_every_snapshot(path, snapshot_frequency, durability, imported):
    channel = DeltaChannel(lambda old, writes: [*old, *chain(*writes)], snapshot_frequency=snapshot_frequency)

    def logs(graph):
        return [state.values.get("log", []) for state in graph.get_state_history(thread())]

    with TheirSaver.from_conn_string(path) as saver:
        lib, theirs = with_deltas("langgraph", saver, channel)
        for turn in ({"log": ["one"]}, {"log": lib.Overwrite(["two"])}, {"log": ["three"]}):
            theirs.invoke(turn, thread(), durability=durability)
            theirs.invoke(lib.Command(resume="yes"), thread(), durability=durability)
        past = next(state for state in theirs.get_state_history(thread()) if state.next == ("ask",))
        theirs.update_state(past.config, {"log": ["fork"]})
        theirs.invoke({"log": ["four"]}, thread(), durability=durability)
        expected = logs(theirs)
        if imported:
            (saver := InMemorySaver()).import_langgraph(path)
        lib, ours = with_deltas("aiograph", saver, operator.add)
        assert logs(ours) == expected and "fork" in expected[0]
        assert ours.invoke(lib.Command(resume="last"), thread())["log"] == [*expected[0], "last"]
        assert ours.get_state(thread()).values["log"] == [*expected[0], "last"]


def test_graphs_of_several_tools_are_not_guessed_at(path):
    def graph(kit, saver):
        return tools(kit, *[kit.graph(["x", "y?"]).compile().invoke] * 2).compile(checkpointer=saver)

    with TheirSaver.from_conn_string(path) as saver:
        graph(Kit("langgraph"), saver).invoke({}, thread())
        with pytest.raises(FormatVersionError, match="Finish this step in LangGraph"):
            advance(kit := Kit("aiograph"), graph(kit, saver))
    assert kit.calls == []
