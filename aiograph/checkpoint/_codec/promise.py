"""What `in_place="check"` does."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from itertools import chain
from typing import Any

from aiograph.checkpoint._codec.encode import Encoder
from aiograph.checkpoint._codec.objects import lacks_id
from aiograph.checkpoint._codec.watch import Watch
from aiograph.errors import UnstorableValueError

_CALLS = 10


class _IgnoringNewIds(Encoder):
    """Giving a message its first id breaks no promise, since aiograph does that itself."""

    def __init__(self, unnamed: dict[int, Any]) -> None:
        super().__init__()
        self._unnamed = unnamed

    def _object(self, value: Any, depth: int) -> bytes:
        if lacks_id(value) or id(value) in self._unnamed:
            value = self._unnamed.setdefault(id(value), value).model_copy(update={"id": None})
        return super()._object(value, depth)


class Promise:
    """Checks that a state's values are not changed in place."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._unnamed: dict[int, Any] = {}
        watch = Watch()
        self._watch = watch if watch.add([*values.values()]) else None
        self._codes = [(name, value, self._encode(name, value)) for name, value in values.items()]

    def _encode(self, name: str, value: object) -> bytes:
        return _IgnoringNewIds(self._unnamed).encode(value, "state", name)

    def check(self, who: str) -> None:
        if self._watch is not None and self._watch.is_quiet():
            return
        for name, value, code in self._codes:
            if self._encode(name, value) != code:
                raise UnstorableValueError(
                    f'state[{name!r}] was changed in place {who}, which in_place="never" would lose or '
                    'misplace. Change a copy of it, or use in_place="store".'
                )


class Promises:
    """Every state of a thread's last calls, also those of subgraphs. A broken promise is reported once."""

    def __init__(self) -> None:
        self._calls: deque[list[Promise]] = deque(maxlen=_CALLS)

    def begin_call(self) -> None:
        self._check(
            [*chain(*self._calls)], "in the result of an earlier call, or in a step that paused or failed"
        )
        self._calls.append([])

    def add(self, values: Mapping[str, object]) -> Promise:
        self._calls[-1].append(promise := Promise(values))
        return promise

    def check_step(self, before: Promise) -> None:
        self._check([before], "by a node, a router or a reducer")

    def check_call(self) -> None:
        self._check(self._calls[-1], "after it was in the state")

    def _check(self, promises: list[Promise], who: str) -> None:
        try:
            for promise in promises:
                promise.check(who)
        except UnstorableValueError:
            self._calls = deque([[]], _CALLS)
            raise
