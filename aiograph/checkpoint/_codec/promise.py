"""What `in_place="check"` does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aiograph.checkpoint._codec.encode import Encoder
from aiograph.checkpoint._codec.objects import lacks_id
from aiograph.errors import UnstorableValueError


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
    """Checks that a state's values are not changed in place, by encoding each again."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._unnamed: dict[int, Any] = {}
        self._codes = [(name, value, self._encode(name, value)) for name, value in values.items()]

    def _encode(self, name: str, value: object) -> bytes:
        return _IgnoringNewIds(self._unnamed).encode(value, "state", name)

    def check(self, who: str) -> None:
        for name, value, code in self._codes:
            if self._encode(name, value) != code:
                raise UnstorableValueError(
                    f'state[{name!r}] was changed in place {who}, which in_place="never" would lose or '
                    'misplace. Change a copy of it, or use in_place="store".'
                )
