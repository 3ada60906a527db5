"""A FastAPI app that streams a graph, asks for approval, and lets a client rejoin.

    pip install ".[server]" fastapi
    uvicorn examples.web_app:app

    curl -N localhost:8000/chats/1/messages --json '{"text": "the quarterly report"}'
    curl -N localhost:8000/chats/1/answer --json '{"approve": true}'
    curl -N localhost:8000/chats/1/events

The API of the langgraph-sdk clients is mounted at /api, on the same threads.
"""

import asyncio
import operator
from typing import Annotated, Any, TypedDict

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from aiograph.config import get_stream_writer
from aiograph.graph import START, StateGraph
from aiograph.server import Server
from aiograph.types import Command, interrupt


class Mail(TypedDict, total=False):
    topic: str
    draft: str
    sent: Annotated[list[str], operator.add]


async def write(state: Mail) -> Mail:
    """Stands in for a model, so that the example needs no key."""
    draft, emit = f"Dear team, please have a look at {state['topic']}.", get_stream_writer()
    for word in draft.split():
        await asyncio.sleep(0.02)
        emit({"token": f"{word} "})
    return {"draft": draft}


async def send(state: Mail) -> Mail:
    approved = interrupt({"question": "Send this?", "draft": state["draft"]})
    return {"sent": [state["draft"]] if approved else []}


graph = StateGraph(Mail).add_sequence([write, send]).add_edge(START, "write").compile()
server = Server({"mail": graph}, db="web_app.db")
app = FastAPI(lifespan=server.lifespan)
app.mount("/api", server)


class Message(BaseModel):
    text: str


class Answer(BaseModel):
    approve: bool


async def run(request: Request, chat: str, input: Any) -> Response:
    return await server.stream(
        request,
        "mail",
        input,
        thread_id=chat,
        stream_mode=["custom", "updates"],
        on_disconnect="continue",
        multitask_strategy="reject",
        location="/chats/{thread_id}/events?run={run_id}",
    )


@app.post("/chats/{chat}/messages")
async def post_message(request: Request, chat: str, message: Message) -> Response:
    return await run(request, chat, {"topic": message.text})


@app.post("/chats/{chat}/answer")
async def post_answer(request: Request, chat: str, answer: Answer) -> Response:
    return await run(request, chat, Command(resume=answer.approve))


@app.get("/chats/{chat}/events")
async def rejoin(request: Request, chat: str, run: str | None = None) -> Response:
    return await server.join(request, chat, run)


@app.post("/chats/{chat}/stop", status_code=204)
async def stop(request: Request, chat: str) -> None:
    await server.cancel(request, chat)
