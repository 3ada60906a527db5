"""The agent streaming protocol over a WebSocket, where subscriptions are commands too."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from itertools import count

from starlette.requests import Request
from starlette.websockets import WebSocket, WebSocketDisconnect

from aiograph._json import encode
from aiograph.errors import StorageError
from aiograph.server._api import commands
from aiograph.server._api.parsing import Object, checked, parse_body
from aiograph.server._api.routing import ApiCall
from aiograph.server._api.streams import Subscribe
from aiograph.server._following import ShuttingDownError
from aiograph.server._problems import Problem, explained
from aiograph.server._thread_streams import Subscription, ThreadStream

_MOST_SUBSCRIPTIONS = 256
_RESTARTING = 1012
_WATCHER_SECONDS = 0.1
"""A client subscribes to a run's end just before it does to the rest, and reads nothing after that end."""


async def converse(socket: WebSocket, admit: Callable[[Request], Awaitable[ApiCall]]) -> None:
    """A refusal closes the socket with 4000 plus its status, which is how clients learn of it."""
    scheme = socket.scope.get("scheme", "ws").replace("ws", "http")
    request = Request({**socket.scope, "type": "http", "method": "GET", "scheme": scheme}, _no_body)
    await socket.accept()
    with suppress(WebSocketDisconnect):
        try:
            call = await admit(request)
        except Exception as error:
            await socket.close(4000 + explained(error, request).status_code)
        else:
            await _Conversation(socket, call).run()


async def _no_body() -> Object:
    return {"type": "http.request", "body": b""}


class _Conversation:
    """Its subscriptions share one stream, so events keep their order. A new one starts that stream again."""

    def __init__(self, socket: WebSocket, call: ApiCall) -> None:
        self._socket, self._call = socket, call
        self._thread_id: str = socket.path_params["thread_id"]
        self._subscriptions: dict[str, Subscription] = {}
        self._forwarding: asyncio.Task[None] | None = None
        self._numbers = count(1)

    async def run(self) -> None:
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                await self._handle(message.get("bytes") or message.get("text", "").encode())
        finally:
            await self._stop_forwarding()

    async def _stop_forwarding(self) -> None:
        if (task := self._forwarding) is not None:
            self._forwarding = None
            task.cancel()
            await asyncio.wait([task])

    async def _send(self, message: Object) -> None:
        with suppress(RuntimeError):  # Its stream has ended and closed the socket.
            await self._socket.send_text(encode(message).decode())

    async def _handle(self, data: bytes) -> None:
        id = None
        try:
            command = parse_body(data, commands.ProtocolCommand, self._call.service.site.limits)
            id = command.id
            if command.method == "subscription.subscribe":
                await self._subscribe(id, checked(command.params, Subscribe, "params").subscription())
            elif command.method == "subscription.unsubscribe":
                await self._unsubscribe(id, str(command.params.get("subscription_id")))
            elif command.method == "subscription.reconnect":  # The client has to subscribe again.
                await self._send({"type": "success", "id": id, "result": {"restored": False}})
            else:
                await self._send(await commands.perform(self._call, self._thread_id, command))
        except WebSocketDisconnect:
            raise
        except Exception as error:
            await self._send(commands.failure(id, explained(error, self._call.request)))

    async def _subscribe(self, id: int, wanted: Subscription) -> None:
        if len(self._subscriptions) >= _MOST_SUBSCRIPTIONS:
            raise Problem(422, f"A socket has at most {_MOST_SUBSCRIPTIONS} subscriptions. End one first.")
        stream = ThreadStream(self._call.service, self._call.caller, self._thread_id)
        await stream.open(may_be_new=True)
        await self._stop_forwarding()
        name, shared = str(next(self._numbers)), wanted._replace(also=[*self._subscriptions.values()])
        self._subscriptions[name] = wanted
        await self._send({"type": "success", "id": id, "result": {"subscription_id": name}})
        self._forwarding = asyncio.create_task(self._forward(stream, shared))

    async def _unsubscribe(self, id: int, name: str) -> None:
        """While others remain, its events still come, and the client drops them."""
        if self._subscriptions.pop(name, None) is None:
            message = f"This socket has no subscription {name!r:.80}."
            await self._send({"type": "error", "id": id, "error": "no_such_subscription", "message": message})
        else:
            if not self._subscriptions:
                await self._stop_forwarding()
            await self._send({"type": "success", "id": id, "result": {}})

    async def _forward(self, stream: ThreadStream, wanted: Subscription) -> None:
        code = _RESTARTING
        await asyncio.sleep(_WATCHER_SECONDS if wanted.only_watches else 0)
        with suppress(WebSocketDisconnect):
            try:
                async with aclosing(stream.protocol(wanted)) as parts:
                    async for part in parts:
                        for line in part.split(b"\n"):
                            if line.startswith(b"data: "):
                                await self._socket.send_text(line[len(b"data: ") :].decode())
                code = 4404
            except (ShuttingDownError, RuntimeError):
                pass
            except StorageError as error:
                code = 4000 + explained(error, self._call.request).status_code
            with suppress(RuntimeError):  # It is closed already.
                await self._socket.close(code)
