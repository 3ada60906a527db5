"""A chatbot that streams its replies and remembers the conversation across restarts.

python -m examples.chatbot [--db chat.db] [--thread NAME]
"""

import argparse
import asyncio
import sys
from typing import Any

from aiograph.checkpoint.sqlite.aio import AsyncSqliteSaver
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.types import RetryPolicy
from examples.model import chat, model_name

REMEMBERED = 41
"""How many of the latest messages the model sees. The thread keeps them all."""


async def reply(state: MessagesState) -> dict[str, Any]:
    return {"messages": await chat(state["messages"][-REMEMBERED:])}


builder = StateGraph(MessagesState).add_node(reply, retry_policy=RetryPolicy()).add_edge(START, "reply")


async def main(db: str, name: str) -> None:
    thread = {"configurable": {"thread_id": name}}
    async with AsyncSqliteSaver.from_conn_string(db) as saver:
        graph = builder.compile(checkpointer=saver)
        while line := sys.stdin.readline():
            if line.strip():
                message: Any = {"messages": [("user", line.strip())]}
                async for token, _ in graph.astream(message, thread, stream_mode="messages"):
                    print(token["content"] if isinstance(token, dict) else "", end="", flush=True)
                print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", default="chat.db")
    parser.add_argument("--thread", default="default")
    arguments = parser.parse_args()
    print(f"Talking to {model_name()}. End with Ctrl-D.", file=sys.stderr)
    asyncio.run(main(arguments.db, arguments.thread))
