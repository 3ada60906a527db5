"""Limits on how fast calls are made, and budgets for how much they spend. Any runs can share one."""

from __future__ import annotations

import asyncio
import heapq
import math
import os
import threading
import time
import warnings
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from itertools import count, islice
from typing import Any

from aiograph._pace import Pace
from aiograph._suggest import suggest
from aiograph._waits import running_loop, wake

__all__ = ["Budget", "Limit"]

_Rank = tuple[int, ...]
"""Of one owner's waiters, the lowest goes first."""
_Refusal = Callable[[], Exception | None]
"""Why a waiter should give up, if it should. It is asked under the limit's lock."""
_tickets = count()


class _Clock:
    """Time, and alarms that belong to no event loop: any one loop may be paused or closed."""

    def now(self) -> float:
        return time.monotonic()

    def call_at(self, when: float, fn: Callable[[], None]) -> Callable[[], None]:
        """Call `fn` at `when`, unless the function that this returns is called first."""
        timer = threading.Timer(max(when - self.now(), 0.0), fn)
        timer.name, timer.daemon = "aiograph-limit", True
        timer.start()
        return timer.cancel


class _Charge:
    __slots__ = ("entry", "until", "weight")

    def __init__(self, until: float, weight: float, entry: int = 0) -> None:
        self.entry = entry
        """Its row, where the window is in a database."""
        self.until = until
        self.weight = weight


class _Window:
    """The weight that was spent in the last `per` seconds.

    A sliding window, because a token bucket lets through up to twice the rate in its first period.
    Its methods are called under the limit's lock and must not block. `_SharedWindow` has the same ones.
    """

    def __init__(self, rate: float, per: float) -> None:
        self._rate = rate
        self._per = per
        self._charges: deque[_Charge] = deque()
        self._spent = 0.0

    def blocked_until(self, weight: float, now: float) -> float | None:
        """None if `weight` fits now, and otherwise when to ask again."""
        charges = self._charges
        while charges and charges[0].until <= now:
            charge = charges.popleft()
            self._spent -= charge.weight
            charge.weight = 0.0  # Nothing is left to refund.
        if not charges:
            self._spent = 0.0  # Drops the rounding errors.
            return None
        return None if self._spent + weight <= self._rate * (1 + 1e-12) else charges[0].until

    def charge(self, weight: float, now: float) -> _Charge:
        charge = _Charge(now + self._per, weight)
        self._charges.append(charge)
        self._spent += weight
        return charge

    def correct(self, charge: _Charge, excess: float, now: float) -> None:
        """Add `excess`, which is negative for a refund, to what `charge` estimated."""
        if excess > 0:
            self.charge(excess, now)
        else:
            refund = min(-excess, charge.weight)
            charge.weight -= refund
            self._spent -= refund


_LEAST_SLACK = 0.02
_LONGEST_WAIT = 1.0
"""Another process may get a refund at any time."""


class _SharedWindow:
    """The window of a `Limit` whose quota is in a database.

    A thread takes an allowance for those that wait, lets them in, and gives back what is left, so no process
    sits on quota. The table holds an allowance for `per` seconds plus the time within which it must be spent,
    so however late an attempt starts, no period of `per` seconds sees more than the rate.
    The limit's lock guards all of it.
    """

    def __init__(self, limit: Limit, database: str, name: str, rate: float) -> None:
        from aiograph._quota import Quota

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


class _Grant:
    """One attempt's place: first in the queue, then among the running."""

    __slots__ = ("charge", "error", "future", "held", "limit", "refusal", "started_at", "waited", "weight")

    def __init__(self, limit: Limit, weight: float, refusal: _Refusal | None) -> None:
        self.refusal = refusal
        self.started_at = self.waited = 0.0
        self.limit = limit
        self.weight = weight
        self.held = False
        self.error: Exception | None = None
        self.charge: _Charge | None = None
        self.future: asyncio.Future[None] | None = None
        """`None` again once its wait is cancelled. It leaves the queue when it comes to the front."""

    def slow_down(self, pause: float) -> bool:
        """The provider has refused this attempt as one too many. True if it has been taking others."""
        limit = self.limit
        with limit._lock:
            return limit._pace.refused(self.started_at, pause, limit._clock.now())

    def release(self, usage: Mapping[str, float] | None = None) -> None:
        """Give the place back, from any thread. A second call does nothing."""
        key = self.limit.usage
        self.limit._release(self, usage.get(key) if usage and key else None)


class Limit:
    """A cap on concurrent calls, on a rate, or on both, shared by the nodes that name it.

    Name it with `add_node(..., limit=...)`. It holds across runs, graphs, threads and event loops, and runs
    that wait take turns. Within one run or batch, older items go first. When a call gets a 429 or a
    `Retry-After`, all calls slow down, and then recover. Each process has its own, unless it has a `db`.

    Args:
        concurrency: The most attempts that run at once.
        rate: The most weight that starts in any `per` seconds.
        per: The period of `rate`, in seconds.
        weight: What one attempt counts toward `rate`: a number, or a function of the node's input.
        usage: The key of the attempt's reported usage, such as `"total_tokens"`, that replaces `weight`
            once the attempt has ended.
        name: What errors call this limit.
        db: A `postgresql://` URL. All limits with this `name` there share one `rate`, in any process.
            `concurrency` is still counted in each process.

    Raises:
        ValueError: There is neither `concurrency` nor `rate`, or the arguments do not fit together.

    Example:
        quota = Limit(concurrency=20, rate=90_000, per=60, weight=500, usage="total_tokens")
        builder.add_node(summarize, limit=quota)
    """

    def __init__(
        self,
        concurrency: int | None = None,
        *,
        rate: float | None = None,
        per: float = 60.0,
        weight: float | Callable[[Any], float] = 1,
        usage: str | None = None,
        name: str | None = None,
        db: str | None = None,
    ) -> None:
        if concurrency is None and rate is None:
            raise ValueError("A Limit needs concurrency=, rate= or both.")
        if concurrency is not None and not (isinstance(concurrency, int) and concurrency > 0):
            raise ValueError(f"concurrency must be a whole number of 1 or more, not {concurrency!r}.")
        for label, value in (("rate", 1 if rate is None else rate), ("per", per)):
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"{label} must be a number greater than 0, not {value!r}.")
        if rate is None and (weight != 1 or usage is not None):
            raise ValueError("weight= and usage= count toward a rate. Give this Limit a rate= as well.")
        self.concurrency = concurrency
        self.rate = rate
        self.per = per
        self.weight = weight
        self.usage = usage
        self.name = name
        if not callable(weight):
            self._check(weight)
        self._clock = _Clock()
        self._window: _Window | _SharedWindow | None = None if rate is None else _Window(rate, per)
        if db is not None:
            if rate is None or not name:
                raise ValueError("A Limit with a db= shares a rate by its name. Give it rate= and name=.")
            self._window = _SharedWindow(self, db, name, rate)
        self._lock = threading.Lock()
        self._running = 0
        # The first owner is next, and goes to the back once it is served.
        self._queues: OrderedDict[Hashable, list[tuple[_Rank, int, _Grant]]] = OrderedDict()
        self._pace = Pace()
        self._alarm: tuple[float, Callable[[], None]] | None = None

    def __repr__(self) -> str:
        fields = {"name": self.name, "concurrency": self.concurrency, "rate": self.rate}
        fields["per"] = self.rate and self.per
        return f"Limit({', '.join(f'{key}={value!r}' for key, value in fields.items() if value)})"

    def _check(self, weight: Any) -> float:
        try:
            number = float(weight)
        except (TypeError, ValueError):
            number = math.nan
        if not number >= 0:
            raise ValueError(f"The weight for {self!r} must be a number of 0 or more, not {weight!r}.")
        if self.rate is not None and number > self.rate:
            raise ValueError(
                f"A weight of {weight} can never fit {self!r}. "
                "Split the input, lower the weight, or raise rate= and per= together."
            )
        return number

    async def _acquire(
        self, owner: Hashable, node_input: Any, rank: _Rank = (), refusal: _Refusal | None = None
    ) -> _Grant:
        """Wait for `owner`'s turn. A cancelled wait holds nothing and is charged nothing."""
        weight = self.weight
        grant = _Grant(self, self._check(weight(node_input)) if callable(weight) else weight, refusal)
        with self._lock:
            if not self._queues and self._admit(grant):
                return grant
            grant.future = future = running_loop().create_future()
            heapq.heappush(self._queues.setdefault(owner, []), (rank, next(_tickets), grant))
            asked_at = self._clock.now()
        try:
            await future
        except asyncio.CancelledError:
            with self._lock:
                grant.future = None
            self._release(grant, 0.0)  # Its turn may have come just as it was cancelled.
            raise
        if grant.error is not None:
            raise grant.error
        grant.waited = grant.started_at - asked_at
        return grant

    def _release(self, grant: _Grant, actual: float | None) -> None:
        with self._lock:
            if grant.held:
                grant.held = False
                self._running -= 1
                if actual is not None and self._window is not None and grant.charge is not None:
                    self._window.correct(grant.charge, actual - grant.weight, self._clock.now())
            self._serve()

    def _poll(self) -> None:
        with self._lock:
            self._silence()
            self._serve()

    def _demand(self) -> float:
        """With the lock held: the weight of the waiters that only the rate holds back."""
        room = None if self.concurrency is None else self.concurrency - self._running
        return sum(grant.weight for grant in islice(self._waiters(), room))

    def _waiters(self) -> Iterator[_Grant]:
        return (grant for queue in self._queues.values() for _, _, grant in queue if grant.future is not None)

    def _fail(self, error: Exception) -> None:
        """The quota cannot be read, so no waiter may start."""
        with self._lock:
            for grant in self._waiters():
                assert grant.future is not None
                grant.error = error
                wake(grant.future)
            self._queues.clear()

    def _serve(self) -> None:
        queues = self._queues
        while queues:
            owner, queue = next(iter(queues.items()))
            grant = queue[0][2]
            if grant.future is not None and not grant.future.get_loop().is_closed():
                grant.error = None if grant.refusal is None else grant.refusal()
                # Lighter waiters do not overtake, or a heavy one would never get its turn.
                if grant.error is None and not self._admit(grant):
                    return
                wake(grant.future)
            heapq.heappop(queue)
            if not queue:
                del queues[owner]
            elif grant.held:
                queues.move_to_end(owner)
        self._silence()

    def _admit(self, grant: _Grant) -> bool:
        if self._running == self.concurrency:
            return False
        now, window = self._clock.now(), self._window
        when = self._pace.blocked_until(now)
        if when is None and window is not None:
            when = window.blocked_until(grant.weight, now)
        if when is not None:
            if when < (math.inf if self._alarm is None else self._alarm[0]):
                self._silence()
                self._alarm = when, self._clock.call_at(when, self._poll)
            return False
        if window is not None:
            grant.charge = window.charge(grant.weight, now)
        self._pace.started(now)
        self._running += 1
        grant.held, grant.started_at = True, now
        return True

    def _silence(self) -> None:
        if self._alarm is not None:
            self._alarm[1]()
            self._alarm = None


def acquire(
    limit: Limit, owner: Hashable, node_input: Any, rank: _Rank, refusal: _Refusal | None
) -> Awaitable[_Grant]:
    """How the engine waits for a place under `limit`."""
    return limit._acquire(owner, node_input, rank, refusal)


_REPORTS_BEFORE_DOUBT = 20


class Budget:
    """The most that a call or a batch may spend. Pass it as `budget=`.

    It counts what nodes report through `record_usage`, `aiograph.llm` or a LangChain model. Once any amount
    is reached, nothing new starts. Calls that are running finish and are stored, so the budget is passed by
    at most what they use. Then `BudgetExceededError` is raised, unless no work is left.

    All calls that are given the same `Budget` share it, in one process. To go on, pass a new one.

    Args:
        **amounts: For each usage key, the most to spend.

    Raises:
        ValueError: There is no amount, or one is not a number of 0 or more.

    Example:
        budget = Budget(total_tokens=30_000, cost=2.5)
        graph.batch([{"text": "Hello"}, {"text": "Goodbye"}], name="march", budget=budget)
        print(budget.spent)
    """

    def __init__(self, **amounts: float) -> None:
        if not amounts:
            raise ValueError("A Budget needs an amount, as in Budget(total_tokens=30_000).")
        for key, amount in amounts.items():
            if isinstance(amount, bool) or not (isinstance(amount, int | float) and amount >= 0):
                raise ValueError(f"The budget for {key} must be a number of 0 or more, not {amount!r}.")
        self._amounts = amounts
        self._spent: dict[str, float] = {}
        self._reports = 0
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{key}={amount!r}' for key, amount in self._amounts.items())})"

    @property
    def amounts(self) -> dict[str, float]:
        """What it allows, by usage key."""
        return {**self._amounts}

    @property
    def spent(self) -> dict[str, float]:
        """All usage that was reported under it so far, also under keys that it does not limit."""
        with self._lock:
            return {**self._spent}

    @property
    def exceeded(self) -> str | None:
        """The first key whose amount is spent, or `None` while work may start."""
        for key, amount in self._amounts.items():
            if self._spent.get(key, 0) >= amount * (1 - 1e-12):  # Ten times 0.1 is less than 1.
                return key
        return None

    def spend(self, usage: Mapping[str, float]) -> None:
        """Count `usage`, such as `{"cost": 0.02}`. The engine does this for all that nodes report.

        It warns with a `RuntimeWarning` if many reports have come, and none had one of the budget's keys.
        """
        with self._lock:
            for key, amount in usage.items():
                self._spent[key] = self._spent.get(key, 0) + amount
            self._reports += 1
            reported = [*self._spent] if self._reports == _REPORTS_BEFORE_DOUBT else None
        for key in () if reported is None else self._amounts.keys() - reported:
            warnings.warn(
                f"No node has reported {key!r}, so that part of {self!r} stops nothing. "
                + suggest(key, reported or ()),
                RuntimeWarning,
                stacklevel=1,
            )
