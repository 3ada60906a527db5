"""What `in_place="check"` does."""

from __future__ import annotations

from collections.abc import Mapping

from aiograph.checkpoint._codec.encode import dumps
from aiograph.errors import UnstorableValueError


class Promise:
    """Checks that a state's values are not changed in place, by encoding each again."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._codes = [(name, value, dumps(value, f"state[{name!r}]")) for name, value in values.items()]

    def check(self, who: str) -> None:
        for name, value, code in self._codes:
            if dumps(value, f"state[{name!r}]") != code:
                raise UnstorableValueError(
                    f'state[{name!r}] was changed in place {who}, which in_place="never" would lose or '
                    'misplace. Change a copy of it, or use in_place="store".'
                )
