"""Responses: plain JSON, and those that stay open while a run goes on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from aiograph._json import encode
from aiograph.server._following import ShuttingDownError


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


class OpenResponse(Response):
    """Sends `parts` as they come, with keep-alives, until they end or the client goes."""

    filler: bytes
    """What a keep-alive is."""

    def __init__(
        self,
        parts: AsyncGenerator[bytes, None],
        headers: Mapping[str, str],
        keepalive: float,
        on_disconnect: Callable[[], None] | None,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**headers, "Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._parts = parts
        self._keepalive = keepalive
        self._on_disconnect = on_disconnect
        self._timer: asyncio.TimerHandle | None = None
        self._filling: asyncio.Future[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client_left = True
        try:
            async with asyncio.timeout(None) as connection:
                listener = asyncio.ensure_future(_listen(receive, connection))
                try:
                    await self._send_all(send)
                    client_left = False
                finally:
                    listener.cancel()
        except ShuttingDownError:
            client_left = False  # The body is left unfinished, which is what makes a client reconnect.
        except OSError:  # The listener's TimeoutError is one, and so is a send to a closed connection.
            pass
        finally:
            if client_left and self._on_disconnect is not None:
                self._on_disconnect()
        if self.background is not None:
            await self.background()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        self._timer = asyncio.get_running_loop().call_later(self._keepalive, self._keep_alive, send)
        try:
            async with aclosing(self._parts) as parts:
                async for part in parts:
                    if part:
                        await send({"type": "http.response.body", "body": part, "more_body": True})
        finally:
            self._timer.cancel()
            if self._filling is not None:
                self._filling.cancel()
        await send({"type": "http.response.body", "body": b""})

    def _keep_alive(self, send: Send) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._keepalive, self._keep_alive, send)
        if self._filling is None or self._filling.done():
            self._filling = asyncio.ensure_future(self._fill(send))

    async def _fill(self, send: Send) -> None:
        with suppress(OSError):
            await send({"type": "http.response.body", "body": self.filler, "more_body": True})


async def _listen(receive: Receive, connection: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    connection.reschedule(0)


class EventStream(OpenResponse):
    media_type = "text/event-stream"
    filler = b": keep-alive\n\n"


class LateJson(OpenResponse):
    media_type = "application/json"
    filler = b"\n"
