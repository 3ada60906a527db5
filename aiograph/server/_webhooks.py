"""Telling a URL that a run has ended.

The promise is stored before the run is accepted, and looks at the run until that has ended. So it holds
whichever process ends the run, and however that process fares afterwards.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import cache
from ssl import SSLContext
from typing import TYPE_CHECKING

import anyio
import msgspec

from aiograph import _clock
from aiograph._due import Due, Item
from aiograph.server._ledger import runs
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._problems import Problem, logger
from aiograph.server._site import Site

if TYPE_CHECKING:  # It is imported on use, as most servers send no webhook.
    import httpx

KIND = "webhook"
_PAUSES = (1, 4, 15, 60, 240, 900, 3600, 3600, 3600)
"""The seconds before each new try."""
_TRY_SECONDS = 10.0
_LOOK_SECONDS = 5.0
_PORTS = {"http": 80, "https": 443}


class AllowedHosts:
    def __init__(self, hosts: Sequence[str]) -> None:
        if isinstance(hosts, str):
            raise TypeError(f"webhook_hosts takes a list, such as [{hosts!r}].")
        self._places: set[tuple[str, int]] = set()
        for host in hosts:
            urls = [_parsed(f"{scheme}://{host}") for scheme in _PORTS if not {*host} & {*"/@?#* "}]
            if not urls or None in urls:
                raise ValueError(f"{host!r} is not a host. Write one like 'hooks.example.com' or 'app:8000'.")
            self._places.update(_place(url) for url in urls if url is not None)

    def check(self, webhook: str) -> httpx.URL:
        """It is read by the parser that later makes the request, so the two cannot disagree on its host."""
        if (url := _parsed(webhook)) is None:
            raise Problem(422, "webhook must be a whole http:// or https:// URL.")
        if _place(url) not in self._places:
            host = url.netloc.decode()
            raise Problem(
                422, f"webhook: this server may not call {host}. Start it with --webhook-host {host}."
            )
        return url


def _parsed(text: str) -> httpx.URL | None:
    import httpx

    try:
        url = httpx.URL(text)
        return url if url.scheme in _PORTS and url.host else None
    except (httpx.InvalidURL, ValueError):
        return None


def _place(url: httpx.URL) -> tuple[str, int]:
    return url.host, _PORTS[url.scheme] if url.port is None else url.port


class _Promise(msgspec.Struct):
    run_id: str
    url: str
    made_at: float
    tries: int = 0

    def item(self, at: float) -> Item:
        """It belongs to no thread, since a run without one deletes its thread as it ends."""
        return Item("", f"{KIND}:{self.run_id}", KIND, at, msgspec.json.encode(self))


class Webhooks:
    def __init__(
        self, site: Site, due: Due, allowed: AllowedHosts, report: Callable[[ServedRun], Awaitable[bytes]]
    ) -> None:
        self.allowed = allowed
        self._site, self._due, self._report = site, due, report
        due.handlers[KIND] = self._see_to

    async def promise(self, run_id: str, url: str, delay: float) -> None:
        await self._due.put(_Promise(run_id, url, _clock.now()).item(_clock.now() + delay + _LOOK_SECONDS))

    async def hurry(self, run_id: str, url: str) -> None:
        """The run has ended in this process."""
        await self._due.put(_Promise(run_id, url, 0.0).item(_clock.now()))

    async def withdraw(self, run_ids: Collection[str]) -> None:
        """These runs are gone, and a URL may hold a secret."""
        keys = {f"{KIND}:{run_id}" for run_id in run_ids}
        for item in await self._due.of_kind(KIND) if keys else ():
            if item.key in keys:
                await self._due.remove(item.thread_id, item.key)

    async def _see_to(self, item: Item) -> Item | None:
        promise, now = msgspec.json.decode(item.payload, type=_Promise), _clock.now()
        row = await self._site.ledger.aread(runs.get, promise.run_id)
        if row is None and now > promise.made_at + runs.ACCEPTING_SECONDS:
            return None
        if row is None or row.place:
            return promise.item(now + _LOOK_SECONDS)
        if (problem := await self._post(promise, row)) is None:
            return None
        text, may_pass = problem
        again = may_pass and promise.tries < len(_PAUSES)
        then = "It is tried again." if again else "It is given up."
        logger.warning("The webhook of run %s failed: %s. %s", row.run_id, text, then)
        promise.tries += 1
        return promise.item(_clock.now() + _PAUSES[promise.tries - 1]) if again else None

    async def _post(self, promise: _Promise, row: ServedRun) -> tuple[str, bool] | None:
        """What went wrong, and whether that may pass. It leaves out the URL, which may hold a secret."""
        import httpx

        try:
            url = self.allowed.check(promise.url)
        except Problem:
            return "its host is no longer allowed", False
        content, headers = (
            await self._report(row),
            {"Content-Type": "application/json", "Idempotency-Key": row.run_id},
        )
        trusted = await anyio.to_thread.run_sync(_trusted)
        try:
            with anyio.fail_after(_TRY_SECONDS):
                async with (
                    httpx.AsyncClient(
                        verify=trusted, trust_env=False, follow_redirects=False, timeout=None
                    ) as client,
                    client.stream("POST", url, content=content, headers=headers) as response,
                ):
                    status = response.status_code
        except (httpx.HTTPError, TimeoutError) as error:
            return type(error).__name__, True
        return (
            None if 200 <= status < 300 else (f"status {status}", status >= 500 or status in (408, 425, 429))
        )


@cache
def _trusted() -> SSLContext:
    import httpx

    return httpx.create_ssl_context()
