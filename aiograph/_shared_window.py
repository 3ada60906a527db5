"""The window of a `Limit` whose quota is in a database.

A thread takes an allowance for those that wait, lets them in, and gives back what is left, so no process
sits on quota. The ledger holds an allowance for `per` seconds plus the time within which it must be spent,
so however late an attempt starts, no period of `per` seconds sees more than the rate.
"""

from __future__ import annotations

import math
import os
import threading
from typing import Any

from aiograph.checkpoint.postgres._quota import Quota
from aiograph.limits import Limit, _Charge

_LEAST_SLACK = 0.02
_LONGEST_WAIT = 1.0
"""Another process may get a refund at any time."""


class SharedWindow:
    """The limit's lock guards all of it."""

    def __init__(self, limit: Limit, database: Any, name: str, rate: float) -> None:
        self._limit = limit
        self._quota = Quota(database, name, rate, limit.per)
        self._credit = self._wanted = self._excess = self._ask_at = 0.0
        self._entry = 0
        self._refunds: dict[int, float] = {}
        self._slack = _LEAST_SLACK
        self._working_in: int | None = None
        """The process in which the thread runs: a forked child has none."""

    def blocked_until(self, weight: float, now: float) -> float | None:
        if weight <= self._credit * (1 + 1e-9):
            return None
        if now < self._ask_at:
            return self._ask_at
        self._wanted = weight
        self._work()
        return math.inf

    def charge(self, weight: float, now: float) -> _Charge:
        self._credit = max(0.0, self._credit - weight)
        return _Charge(now + self._limit.per, weight, self._entry)

    def correct(self, charge: _Charge, excess: float, now: float) -> None:
        if excess > 0:
            self._excess += excess
        elif refund := min(-excess, charge.weight):
            self._refunds[charge.entry] = self._refunds.get(charge.entry, 0.0) + refund
            self._ask_at = 0.0
        self._work()

    def _work(self) -> None:
        if self._working_in != os.getpid() and (self._wanted or self._excess or self._refunds):
            threading.Thread(target=self._run, name="aiograph-limit", daemon=True).start()
            self._working_in = os.getpid()

    def _run(self) -> None:
        limit = self._limit
        while True:
            with limit._lock:
                least, refunds, excess = self._wanted, self._refunds, self._excess
                self._wanted, self._refunds, self._excess = 0.0, {}, 0.0
                most = limit._demand() if least else 0.0
                if not (most or refunds or excess):
                    self._working_in = None
                    return
            asked_at = limit._clock.now()
            try:
                allowance = self._quota.settle(
                    refunds, excess, least, max(most, least) if most else 0, self._slack
                )
            except Exception as error:
                limit._fail(error)
                continue
            with limit._lock:
                now = limit._clock.now()
                in_time, self._slack = now - asked_at <= self._slack, max(_LEAST_SLACK, 2 * (now - asked_at))
                if most and not allowance.weight and not self._refunds:
                    self._ask_at = now + min(allowance.wait, _LONGEST_WAIT)
                self._entry, self._credit = allowance.entry, allowance.weight if in_time else 0.0
                limit._serve()
                left, self._credit = self._credit if in_time else allowance.weight, 0.0
                if left > 1e-6 * allowance.weight:
                    self._refunds[allowance.entry] = self._refunds.get(allowance.entry, 0.0) + left
