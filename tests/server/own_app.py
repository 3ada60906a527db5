"""An app with handlers of its own, and without the ready API."""

import threading

from fastapi import FastAPI, Request

from aiograph.server import Server
from tests.server import graphs

server = Server({"steps": graphs.steps, "chat": graphs.chat, "memory": graphs.memory}, auth=graphs.caller)
app = FastAPI(lifespan=server.lifespan)


@app.middleware("http")
async def pass_through(request, call_next):
    """Many apps have one, and it changes how a disconnect arrives."""
    return await call_next(request)


@app.post("/{thread}/{graph}")
async def start(request: Request, thread: str, graph: str, on_disconnect: str = "cancel", lock: bool = False):
    return await server.stream(
        request,
        graph,
        await request.json(),
        thread_id=thread,
        stream_mode=["custom", "values", "messages"],
        on_disconnect=on_disconnect,
        context=graphs.Style(threading.Lock() if lock else "dry"),
    )


@app.get("/{thread}")
async def rejoin(request: Request, thread: str):
    return await server.join(request, thread)


@app.delete("/{thread}")
async def stop(request: Request, thread: str):
    await server.cancel(request, thread)
