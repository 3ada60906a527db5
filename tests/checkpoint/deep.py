"""Nested graphs with long namespaces. Nine of them are paused in each `formats/*-deep.sqlite`."""

from aiograph.types import interrupt
from tests.support import line


def nest(depth, saver, remembers=None):
    """The innermost graph asks two questions. The one at the depth `remembers` has `checkpointer=True`."""

    def ask(state):
        return {"value": [*state["value"], interrupt(len(state["value"]))]}

    builder = line(("first", ask), ("second", ask))
    for level in range(depth, 0, -1):
        builder = line(("inner", builder.compile(checkpointer=level == remembers or None)))
    return builder.compile(checkpointer=saver)


def innermost(graph, config):
    """The newest snapshot of the graph that asks."""
    snapshot = graph.get_state(config, subgraphs=True)
    while snapshot.tasks[0].state is not None:
        snapshot = snapshot.tasks[0].state
    return snapshot
