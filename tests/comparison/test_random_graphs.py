"""Random graphs whose nodes are added in name order run the same on LangGraph."""

import pytest

from tests.engines import OURS, THEIRS
from tests.random_graphs import answer_to, build, shape_of
from tests.support import thread


async def observe(engine, shape, *, pauses):
    """The state and the questions at each stop, and the whole history."""
    graph, config = build(shape, engine, engine.InMemorySaver(), pauses=pauses), thread()
    stops, input = [], {"log": ["in"]}
    while True:
        await graph.ainvoke(input, config)
        state = await graph.aget_state(config)
        stops.append((state.values, sorted(q.value for q in state.interrupts)))
        if not state.tasks:
            break
        answers = {q.id: answer_to(q.value) for q in state.interrupts}
        input = engine.Command(resume=answers) if answers else None
    history = [(s.metadata["step"], s.values, sorted(s.next)) async for s in graph.aget_state_history(config)]
    return stops, history


def without_defer_beside_send(shape):
    """LangGraph starts a deferred node while `Send` tasks are still due. Here it waits for them."""
    for node in shape.nodes.values():
        node.defer = node.defer and not any(other.sends for other in shape.nodes.values())
        if node.child:
            without_defer_beside_send(node.child)


@pytest.mark.parametrize(("control", "pauses"), [(False, False), (False, True), (True, False)])
async def test_the_same_stops_and_history(control, pauses):
    for seed in range(50):
        shape = shape_of(seed, control=control, in_name_order=True)
        without_defer_beside_send(shape)
        assert await observe(OURS, shape, pauses=pauses) == await observe(THEIRS, shape, pauses=pauses), seed
