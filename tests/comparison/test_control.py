import operator
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from tests.comparison.programs import chain, on_both, outcome
from tests.support import Log, add, thread

T = thread()


@on_both
def test_commands_and_sends(e):
    def start(state):
        return e.Command(update={"log": ["start"]}, goto=["b", e.Send("work", 1), e.Send("work", 2)])

    builder = chain(e, ("a", start))
    add(builder, ["b", ("work", lambda n: {"log": [n]})]).add_node(
        "z", lambda s: {"value": len(s["log"])}, defer=True
    )
    graph = builder.add_edge("b", "z").add_edge("work", "z").compile()
    yield graph.invoke({"log": []})
    yield graph.invoke({"log": []}, stream_mode="values")
    yield graph.invoke({"log": []}, output_keys="value")


@on_both
def test_a_command_to_the_parent(e):
    leave = e.Command(update={"log": ["left"]}, goto="z", graph=e.Command.PARENT)
    child = chain(e, "inner", ("leave", lambda _: leave), "never").compile()
    graph = add(chain(e, ("child", child)), ["z"]).compile()
    yield graph.invoke({"log": ["in"]})
    yield [*graph.stream({"log": ["in"]}, subgraphs=True)]


@on_both
def test_overwrite(e):
    graph = chain(e, "a", ("b", lambda _: {"log": e.Overwrite(["b"])}), "c").compile()
    yield graph.invoke({"log": ["in"]})
    yield [*graph.stream({"log": ["in"]})]


class Question(TypedDict):
    question: str


class Answer(TypedDict):
    answer: str


class Private(TypedDict):
    scratch: str


class Whole(Question, Answer):
    pass


@on_both
def test_input_output_and_private_schemas(e):
    def think(state: Question) -> Private:
        return {"scratch": f"{sorted(state)}"}

    def reply(state: Private) -> Answer:
        return {"answer": f"{state}"}

    builder = e.StateGraph(Whole, input_schema=Question, output_schema=Answer).add_sequence([think, reply])
    graph = builder.add_edge(e.START, "think").compile(e.InMemorySaver())
    yield [*graph.stream({"question": "?"}, T, stream_mode=["values", "updates"])]
    yield graph.invoke({"question": "?"}, T)
    yield graph.get_state(T).values
    yield graph.get_input_jsonschema()["properties"], graph.get_output_jsonschema()["properties"]


class Model(BaseModel):
    count: int = 0
    log: Annotated[list, operator.add] = []


@dataclass
class Data:
    count: int = 0


@pytest.mark.parametrize("schema", [Model, Data])
@on_both
def test_classes_as_state(e, schema):
    graph = chain(
        e, ("a", lambda s: {"count": s.count + 1}), ("b", lambda s: schema(count=s.count * 3)), schema=schema
    )
    yield graph.compile().invoke({"count": 2})
    yield graph.compile().invoke(schema(count=4))
    yield outcome(graph.compile().invoke, {"count": "many"})


@dataclass
class Context:
    user: str


@on_both
def test_what_a_node_is_given(e):
    def node(state, config, *, writer, store, runtime):
        writer(config["configurable"]["colour"])
        e.get_stream_writer()(e.get_runtime().context)
        store.put(("a",), "k", {"by": runtime.context.user})
        info, metadata = runtime.execution_info, e.get_config()["metadata"]
        seen = {
            key: value for key, value in metadata.items() if key.startswith("langgraph_") or key == "team"
        }
        return {
            "log": [
                e.get_store().get(("a",), "k").value,
                seen,
                config["tags"][:1],
                info.thread_id,
                info.task_id,
            ]
        }

    builder = e.StateGraph(Log, context_schema=Context).add_node(node).add_edge(e.START, "node")
    graph = builder.compile(e.InMemorySaver(), store=e.InMemoryStore())
    graph = graph.with_config(configurable={"colour": "red"}, metadata={"team": "a"}, tags=["x"])
    yield [*graph.stream({}, T, context={"user": "Ada"}, stream_mode=["custom", "updates"])]


@pytest.mark.parametrize("stop_at", [2, -1])
@on_both
def test_remaining_steps_and_the_limit(e, stop_at):
    class State(TypedDict):
        log: Annotated[list, operator.add]
        left: e.RemainingSteps

    builder = chain(e, ("a", lambda state: {"log": [state["left"]]}), schema=State)
    builder.add_conditional_edges("a", lambda state: e.END if state["left"] <= stop_at else "a")
    graph = builder.compile(e.InMemorySaver())
    yield outcome(graph.invoke, {"log": []}, thread(recursion_limit=5))
    yield graph.get_state(T).values, graph.get_state(T).next


@on_both
def test_bulk_update_state(e):
    graph = chain(e, "a", "b", "c").compile(e.InMemorySaver())
    steps = [[e.StateUpdate({"log": ["A"]}, "a")], [e.StateUpdate({"log": ["B"]}, "b")]]
    graph.bulk_update_state(T, steps)
    yield [(s.values, s.next, s.metadata["source"], s.metadata["step"]) for s in graph.get_state_history(T)]
    yield graph.invoke(None, T)


@on_both
def test_draining(e):
    control = e.RunControl()
    graph = chain(e, ("a", lambda _: control.request_drain("deploy")), "b").compile(e.InMemorySaver())
    drained = outcome(graph.invoke, {"log": []}, T, control=control)
    yield drained, drained.reason, graph.get_state(T).next
    yield graph.invoke(None, T)
