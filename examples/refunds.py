"""What the two refund agents share: the payment service, the tool and the terminal loop."""

import argparse
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from langchain_core.tools import tool

from aiograph import finish_on_cancel
from aiograph.checkpoint.sqlite import SqliteSaver
from aiograph.config import get_idempotency_key
from aiograph.runtime import get_runtime
from aiograph.types import Command

PROMPT = "You are a support agent. Use the refund tool when a customer asks for their money back."


@dataclass
class Payments:
    """Stands for a payment service, which pays once for each idempotency key."""

    path: str

    def refund(self, key: str, dollars: int) -> None:
        with closing(sqlite3.connect(self.path)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, dollars INTEGER)")
            db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?)", (key, dollars))


@tool
@finish_on_cancel
def refund(dollars: int) -> str:
    """Pay an amount back to the customer."""
    get_runtime(Payments).context.refund(get_idempotency_key(), dollars)
    return f"Refunded ${dollars}."


def converse(build: Callable[[Any], Any], answer: Callable[[Any, bool], Any]) -> None:
    """Chat on the terminal. "yes" or "no" answers a pending question; other text is a new message."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--db", default="support.db")
    parser.add_argument("--thread", default="default")
    arguments = parser.parse_args()
    thread, payments = {"configurable": {"thread_id": arguments.thread}}, Payments(f"{arguments.db}.payments")
    with SqliteSaver.from_conn_string(arguments.db) as saver:
        agent = build(saver)
        agent.resume_orphans(context=payments)
        pending = agent.get_state(thread).interrupts
        while True:
            if pending:
                print(f"Approve {pending[0].value}? [yes/no]", flush=True)
            if not (line := sys.stdin.readline()):
                return
            input: Any = {"messages": [("user", line.strip())]}
            if pending and (word := line.strip().lower()) in ("yes", "no"):
                # By id, so that this answer can never approve a later question.
                input = Command(resume={pending[0].id: answer(pending[0].value, word == "yes")})
            result = agent.invoke(input, thread, context=payments)
            if not (pending := result.get("__interrupt__", ())):
                print(result["messages"][-1].content, flush=True)
