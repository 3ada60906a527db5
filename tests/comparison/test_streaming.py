from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage

from tests.comparison.programs import chain, on_both
from tests.support import thread

T = thread()
MODES = ["values", "updates", "custom", "tasks", "checkpoints", "debug", ["custom", "updates", "values"]]


def talks(state, writer):
    writer("working")
    return {"log": ["talks"]}


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("mode", MODES, ids=str)
@on_both
async def test_every_mode_and_shape(e, mode, subgraphs, version):
    child = chain(e, ("inner", talks)).compile()
    graph = chain(e, ("a", talks), ("child", child), ("ask", lambda _: {"value": e.interrupt("?")}))
    graph = graph.compile(e.InMemorySaver())
    options = {"stream_mode": mode, "subgraphs": subgraphs, "version": version}
    async for chunk in graph.astream({"log": ["in"]}, T, **options):
        yield chunk
    yield [*graph.stream(e.Command(resume="yes"), T, **options)]


@on_both
def test_ui_messages(e):
    class State(TypedDict):
        ui: Annotated[list, e.ui_message_reducer]

    def show(state):
        card = e.push_ui_message("card", {"a": 1}, metadata={"m": 1}, message=AIMessage("", id="1"))
        e.push_ui_message("card", {"b": 2}, id=card["id"], merge=True)
        e.delete_ui_message(e.push_ui_message("spinner", {})["id"])

    yield [
        *chain(e, ("show", show), schema=State).compile().stream({"ui": []}, stream_mode=["custom", "values"])
    ]
