"""The refund agent made with LangChain's `create_agent`, running on aiograph.

python -m examples.refund_create_agent [--db support.db] [--thread NAME]
"""

# ruff: noqa: E402

import aiograph.compat

aiograph.compat.install()

from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI

from examples.model import model_name
from examples.refunds import PROMPT, Payments, converse, refund


def build(saver: Any) -> Any:
    approval: Any = HumanInTheLoopMiddleware({"refund": {"allowed_decisions": ["approve", "reject"]}})
    return create_agent(
        ChatOpenAI(model=model_name()),
        [refund],
        system_prompt=PROMPT,
        middleware=[approval],
        context_schema=Payments,
        checkpointer=saver,
        name="support",
    )


def answer(question: Any, approved: bool) -> Any:
    return {"decisions": [{"type": "approve" if approved else "reject"} for _ in question["action_requests"]]}


if __name__ == "__main__":
    converse(build, answer)
