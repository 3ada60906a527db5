"""A supervisor hands work to two workers, each a graph of its own that drafts and then revises.

python -m examples.supervisor "Explain why the sky is blue."
"""

import asyncio
import operator
import sys
from typing import Annotated, Any, Literal, TypedDict

from aiograph.graph import START, StateGraph
from aiograph.graph.state import CompiledStateGraph
from aiograph.types import Command, RetryPolicy
from examples.model import ask

MOST_REPORTS = 4
ROLES = {"researcher": "List the facts that the task needs.", "writer": "Write the answer to the task."}


class Team(TypedDict, total=False):
    task: str
    reports: Annotated[list[str], operator.add]


class Desk(Team, total=False):
    draft: str
    """Private to a worker: the team's state has no such key."""


def brief(state: Team) -> str:
    return "\n\n".join([f"Task: {state['task']}", *state["reports"]])


def worker(name: str) -> CompiledStateGraph[Desk, None, Desk, Desk]:
    async def draft(state: Desk) -> Desk:
        return {"draft": await ask(ROLES[name], brief(state))}

    async def revise(state: Desk) -> Desk:
        return {"reports": [f"{name}: {await ask('Correct and shorten this draft.', state['draft'])}"]}

    desk = StateGraph(Desk).set_node_defaults(retry_policy=RetryPolicy()).add_sequence([draft, revise])
    return desk.add_edge(START, "draft").compile(name=name)


async def supervise(state: Team) -> Command[Literal["researcher", "writer", "__end__"]]:
    choice = "done"
    if len(state["reports"]) < MOST_REPORTS:
        choice = await ask(f"Who works next? Answer {', '.join(ROLES)} or done.", brief(state), 10)
    goto: Any = next((name for name in ROLES if name in choice.lower()), "__end__")
    return Command(goto=goto)


builder = StateGraph(Team).add_node(supervise, retry_policy=RetryPolicy()).add_edge(START, "supervise")
for role in ROLES:
    builder.add_node(role, worker(role), echo=False).add_edge(role, "supervise")
graph = builder.compile()


async def main(task: str) -> None:
    async for update in graph.astream({"task": task}):
        for role in ROLES.keys() & update.keys():
            print(*update[role]["reports"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
