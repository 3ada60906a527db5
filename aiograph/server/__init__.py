"""Serving graphs over HTTP: from your own handlers, or through the API of the `langgraph-sdk` clients."""

from aiograph._lazy import import_extra

import_extra("starlette", "server")
import_extra("prometheus_client", "server")

from aiograph.server._access import User  # noqa: E402
from aiograph.server._limits import Limits  # noqa: E402
from aiograph.server._server import Server  # noqa: E402

__all__ = ["Limits", "Server", "User"]
