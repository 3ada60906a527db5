"""An order is checked in parallel, pauses for approval, and is finished by a second process.

python -m examples.approval               both halves, on a temporary file
python -m examples.approval start FILE    run until the question
python -m examples.approval resume FILE   answer it
"""

import asyncio
import operator
import os
import subprocess
import sys
import tempfile
from typing import Annotated, Any, TypedDict

from aiograph.checkpoint.sqlite.aio import AsyncSqliteSaver
from aiograph.graph import START, StateGraph
from aiograph.types import Command, interrupt


class Order(TypedDict, total=False):
    items: dict[str, int]
    total: int
    notes: Annotated[list[str], operator.add]


async def price(order: Order) -> Order:
    return {"total": sum(order["items"].values())}


async def check_stock(order: Order) -> Order:
    return {"notes": [f"{len(order['items'])} items in stock"]}


async def check_fraud(order: Order) -> Order:
    return {"notes": ["large order" if order["total"] > 500 else "small order"]}


async def approve(order: Order) -> Order:
    answer = interrupt(f"Ship this order for ${order['total']}?")
    return {"notes": ["shipped" if answer == "yes" else "cancelled"]}


builder = StateGraph(Order).add_node(price).add_node(check_stock).add_node(check_fraud).add_node(approve)
builder.add_edge(START, "price").add_edge("price", "check_stock").add_edge("price", "check_fraud")
builder.add_edge(["check_stock", "check_fraud"], "approve")


async def run(half: str, path: str) -> None:
    thread = {"configurable": {"thread_id": "order-1"}}
    input: Any = {"items": {"desk": 450, "lamp": 80}} if half == "start" else Command(resume="yes")
    print(f"Process {os.getpid()}: {half}")
    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        graph = builder.compile(checkpointer=saver)
        async for update in graph.astream(input, thread):
            for node, written in update.items():
                print(f"  paused: {written[0].value}" if node == "__interrupt__" else f"  {node}: {written}")
        if half == "resume":
            print("History:")
            async for past in graph.aget_state_history(thread, oldest_first=True):
                step = (past.metadata or {})["step"]
                print(f"  step {step:2}  next: {', '.join(past.next) or '-':24}  {past.values['notes']}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as folder:
            for half in ("start", "resume"):
                subprocess.run([sys.executable, __file__, half, f"{folder}/orders.db"], check=True)
    elif len(sys.argv) == 3 and sys.argv[1] in ("start", "resume"):
        asyncio.run(run(*sys.argv[1:]))
    else:
        sys.exit(__doc__)
