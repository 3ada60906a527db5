"""What the stores on a database share: encoding, closing, and the sync and async forms of `setup`."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Self

from aiograph._threads import in_thread
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.store._rows import RowStore


class DurableStore(RowStore):
    @abstractmethod
    def close(self) -> None:
        """Close the store's own connections. Every write was committed when its call returned."""

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await in_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _prepare(self) -> None:
        self._transact(False, lambda table: None)

    def _dump(self, value: Any) -> bytes:
        return dumps(value, "value")

    def _load(self, data: bytes) -> Any:
        return loads(data)


class SyncSetup(DurableStore):
    def setup(self) -> None:
        """Create the tables now, rather than on first use."""
        self._prepare()


class AsyncSetup(DurableStore):
    async def setup(self) -> None:
        """Create the tables now, rather than on first use."""
        await in_thread(self._prepare)

    async def sweep_ttl(self) -> int:  # type: ignore[override]
        """Delete the items that have expired, and return how many there were."""
        return await self.asweep_ttl()
