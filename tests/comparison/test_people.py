import pytest

from tests.comparison.programs import chain, on_both
from tests.support import Log, thread

T = thread()


def asks(e, *questions):
    return lambda state: {"log": [e.interrupt(question) for question in questions]}


@pytest.mark.parametrize("version", ["v1", "v2"])
@on_both
def test_two_questions_in_one_node(e, version):
    graph = chain(e, "a", ("ask", asks(e, "first?", "second?")), "z").compile(e.InMemorySaver())
    result = graph.invoke({"log": []}, T, version=version)
    yield result
    yield graph.get_state(T)
    result = graph.invoke(e.Command(resume="one"), T)
    yield [question.value for question in result["__interrupt__"]]
    yield [*graph.stream(e.Command(resume="two"), T, version=version)]


@on_both
async def test_parallel_questions_by_id(e):
    async def ask(item):
        return {"log": [e.interrupt(item)]}

    builder = e.StateGraph(Log).add_node(ask)
    builder.add_conditional_edges(e.START, lambda _: [e.Send("ask", item) for item in ("tea", "car")])
    graph = builder.compile(e.InMemorySaver())
    questions = sorted((await graph.ainvoke({"log": []}, T))["__interrupt__"], key=lambda q: q.value)
    yield questions
    yield (await graph.aget_state(T)).tasks
    yield await graph.ainvoke(e.Command(resume={q.id: f"ok {q.value}" for q in questions}), T)


def nested(e, **inner):
    grandchild = chain(e, "g1", ("g2", asks(e, "deep?")), "g3").compile(**inner)
    child = chain(e, ("c1", lambda _: {"value": 1}), ("c2", lambda state: grandchild.invoke({"log": []})))
    return chain(e, ("p", child.compile())).compile(e.InMemorySaver())


@on_both
def test_reading_and_editing_a_grandchild(e):
    graph = nested(e)
    yield [*graph.stream({"log": []}, T, subgraphs=True)]
    state = graph.get_state(T, subgraphs=True)
    yield state
    deepest = state.tasks[0].state.tasks[0].state
    yield [(past.values, past.next) for past in graph.get_state_history(deepest.config)]
    graph.update_state(deepest.config, {"log": ["edit"]}, as_node="g2")
    yield graph.invoke(None, T)


@pytest.mark.parametrize("checkpointer", [None, True, False])
@on_both
def test_what_a_subgraph_remembers(e, checkpointer):
    child = chain(e, "inner").compile(checkpointer=checkpointer)
    graph = chain(e, ("outer", lambda _: {"value": child.invoke({"log": ["in"]})})).compile(e.InMemorySaver())
    yield graph.invoke({"log": []}, T)
    yield graph.invoke({"log": []}, T)


@on_both
def test_breakpoints_edits_and_rewinds(e):
    graph = chain(e, "a", "b", "c").compile(e.InMemorySaver(), interrupt_before=["c"])
    yield [*graph.stream({"log": []}, T)]
    yield graph.update_state(T, {"log": ["edit"]})
    yield graph.invoke(None, T)
    past = next(state for state in graph.get_state_history(T) if state.next == ("b",))
    yield past
    yield graph.invoke(None, past.config)
    yield [(state.values, state.next, state.metadata) for state in graph.get_state_history(T)]


@on_both
def test_lifecycle_callbacks(e):
    heard = []

    class Handler(e.GraphCallbackHandler):
        def on_interrupt(self, event):
            heard.append(("pause", event.status, event.checkpoint_id, event.interrupts))

        def on_resume(self, event):
            heard.append(("resume", event.status, event.checkpoint_id, event.checkpoint_ns))

    builder = chain(e, ("child", chain(e, ("ask", asks(e, "?"))).compile()), "b", "c")
    graph = builder.compile(e.InMemorySaver(), interrupt_before=["b"], interrupt_after=["b"])
    for input in ({"log": []}, e.Command(resume=1), None, None):
        graph.invoke(input, thread(callbacks=[Handler()]))
    yield heard
