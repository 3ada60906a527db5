"""Responses: plain JSON, and those that stay open while a run goes on."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import anyio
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client_left, failure = True, None
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._listen, receive, send, group.cancel_scope)
                try:
                    await self._send_all(send)
                    client_left = False
                except ShuttingDownError:
                    client_left = (
                        False  # The body is left unfinished, which is what makes a client reconnect.
                    )
                except Exception as error:
                    failure = error  # Raised below, since the group would wrap it.
                group.cancel_scope.cancel()
        finally:
            if client_left and self._on_disconnect is not None:
                self._on_disconnect()
        if failure is not None and not isinstance(failure, OSError):  # That is a closed connection.
            raise failure
        if self.background is not None:
            await self.background()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with aclosing(self._parts) as parts:
            async for part in parts:
                if part:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
        self._keepalive = 0
        await send({"type": "http.response.body", "body": b""})

    async def _listen(self, receive: Receive, send: Send, response: anyio.CancelScope) -> None:
        """Send keep-alives until the client goes, and then end the response."""
        with suppress(OSError):
            while True:
                with anyio.move_on_after(self._keepalive or None):
                    while (await receive())["type"] != "http.disconnect":
                        pass
                    break
                if self._keepalive:  # It is 0 once the body is complete.
                    await send({"type": "http.response.body", "body": self.filler, "more_body": True})
        response.cancel()


class EventStream(OpenResponse):
    media_type = "text/event-stream"
    filler = b": keep-alive\n\n"


class LateJson(OpenResponse):
    media_type = "application/json"
    filler = b"\n"
