"""A virtual machine under the standard library: its clock, its threads and its randomness follow from a seed.

`install()` must run before aiograph is imported. From then on a thread is a greenlet, and only one runs at
a time. When it waits, the seed picks the next. When all wait, the clock jumps to the first timer. Event
loops are asyncio's own, with a selector that waits in the same way.
"""

import _threading_local
import asyncio
import gc
import heapq
import itertools
import os
import queue
import random
import selectors
import sys
import threading
import time
import types

from greenlet import GreenletExit, getcurrent, greenlet

TICK = 1e-6
"""The seconds that a wait or a turn of an event loop takes."""
_EPOCH = 1_800_000_000
_MOST_TICKS, _MOST_SECONDS = 100_000, 1000


class Stuck(BaseException):
    """Every thread waits for another, or they spin without end."""


class Fiber(greenlet):
    """What runs a thread."""

    def __init__(self, thread):
        super().__init__(parent=machine.home)
        self.thread = thread
        self.ident = next(machine.serials)
        self.sleep = None  # Names the current wait, so that the timer of an earlier one is ignored.
        self.signal = None
        self.joiners = []

    def run(self):
        try:
            self.thread.run()
        except Exception as error:
            machine.uncaught.append(error)
        finally:
            machine.fibers.remove(self)
            for joiner in self.joiners:
                joiner.wake()

    def wake(self):
        if self.sleep is not None:
            self.sleep = None
            machine.ready.append(self)

    def interrupt(self):
        """Press Ctrl-C. It is raised where the thread waits, now or next."""
        self.signal = KeyboardInterrupt()
        self.wake()


class Machine:
    def __init__(self):
        self.home = getcurrent()
        self.pid = 5_000_000  # Above any real one.
        self.fork_hooks = []
        self.reset(0)

    def reset(self, seed):
        self.random, self.entropy = random.Random(f"order {seed}"), random.Random(f"bytes {seed}")
        self.now, self.ticks = 0.0, 0
        self.fibers, self.ready, self.timers, self.alarms, self.uncaught = [], [], [], {}, []
        self.serials = itertools.count(1)
        self.preemption = 0.0
        """How likely a thread is to lose its turn at one of aiograph's locks."""
        self.stopping = False

    def run(self, seed, main):
        """Call `main` in a thread. To the program it looks like a process that has just been forked."""
        gc.collect(0 if self.pid % 100 else 2)  # What the last seed left.
        self.reset(seed)
        self.pid += 1
        random.seed(seed)
        for when in ("before", "after_in_child"):
            for hooks in self.fork_hooks:
                if hooks.get(when):
                    hooks[when]()
        thread = threading.Thread(target=main)
        thread.start()
        try:
            while not thread.fiber.dead:
                self._enter(self._next())
        finally:
            self.stopping = True
            while self.fibers:
                fiber = self.fibers[-1]
                self._enter(fiber) if fiber else self.fibers.pop()
            self.ready, self.timers, self.alarms = [], [], {}

    def _enter(self, fiber):
        asyncio._set_running_loop(None)
        fiber.switch()

    def _next(self):
        while not self.ready:
            if not self.timers:
                raise Stuck("Every thread waits, and no timer is set.")
            when, sleep, fiber = heapq.heappop(self.timers)
            if fiber.sleep == sleep:
                self.now = max(self.now, when)
                fiber.wake()
        if self.ticks > _MOST_TICKS or self.now > _MOST_SECONDS:
            raise Stuck(f"It still runs after {self.now:.0f} s.")
        return self.ready.pop(int(self.random.random() * len(self.ready)))

    def after_ticks(self, count, action):
        """Call `action` when `count` more waits and turns of a loop have begun."""
        self.alarms.setdefault(self.ticks + 1 + count, []).append(action)

    def tick(self):
        self.ticks += 1
        self.now += TICK
        for action in self.alarms.pop(self.ticks, ()):
            action()

    def wait(self, timeout=None, interruptible=True):
        """Let others run until this thread is woken or `timeout` has passed. With 0 it stays ready."""
        fiber = getcurrent()
        if self.stopping or fiber is self.home:
            raise GreenletExit
        fiber.sleep = next(self.serials)
        if (timeout is not None and timeout <= 0) or (interruptible and fiber.signal):
            fiber.wake()
        elif timeout is not None:
            heapq.heappush(self.timers, (self.now + timeout, fiber.sleep, fiber))
        self.tick()
        loop, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()  # Each thread has its own.
        self.home.switch()
        asyncio._set_running_loop(loop)
        sys.set_asyncgen_hooks(*hooks)
        if self.stopping:
            raise GreenletExit
        if interruptible and fiber.signal:
            signal, fiber.signal = fiber.signal, None
            raise signal

    def wait_until(self, is_so, waiters, timeout=None, interruptible=True):
        """Whether `is_so()` came true in time. Whoever makes it true wakes the `waiters`."""
        fiber, deadline = getcurrent(), None if timeout is None else self.now + timeout
        while not is_so():
            if deadline is not None and self.now >= deadline:
                return False
            waiters.append(fiber)
            try:
                self.wait(None if deadline is None else deadline - self.now, interruptible)
            finally:
                waiters.remove(fiber)
        return True


machine = Machine()


class Lock:
    def __init__(self):
        self._held, self._waiters = False, []
        self._preempts = sys._getframe(1).f_globals["__name__"].startswith("aiograph")

    def acquire(self, blocking=True, timeout=-1, interruptible=True):
        if self._preempts and machine.ready and machine.random.random() < machine.preemption:
            machine.wait(0, interruptible=False)
        if self._held:
            patience = 0 if not blocking else None if timeout < 0 else timeout
            if not machine.wait_until(lambda: not self._held, self._waiters, patience, interruptible):
                return False
        self._held = True
        return True

    def release(self, *_):
        if not self._held:
            raise RuntimeError("release unlocked lock")
        self._held = False
        for waiter in self._waiters:
            waiter.wake()

    def __enter__(self):
        return self.acquire(interruptible=False)

    __exit__ = release

    def locked(self):
        return self._held

    def _at_fork_reinit(self):
        self._held = False


class _Selector(selectors.SelectSelector):
    """There are no sockets, so a loop waits only for its timers and for other threads."""

    def __init__(self):
        super().__init__()
        self._poked, self._waiters = False, []

    def select(self, timeout=None):
        if timeout != 0 and not self._poked:
            machine.wait_until(lambda: self._poked, self._waiters, timeout)
        elif getcurrent().signal or machine.random.random() < 0.3:
            machine.wait(0)
        else:
            machine.tick()
        self._poked = False
        return []

    def poke(self):
        self._poked = True
        for waiter in self._waiters:
            waiter.wake()


def _serial(self):
    """A hash that does not depend on an address, so that a set of them has the same order in a replay."""
    try:
        return self.serial
    except AttributeError:
        self.serial = next(machine.serials)
        return self.serial


def _sleep(seconds):
    machine.wait_until(lambda: False, [], seconds) if seconds > 0 else machine.wait(0)


def _start(thread):
    thread.fiber = Fiber(thread)
    thread._ident = thread.fiber.ident
    thread._started._flag = True
    machine.fibers.append(thread.fiber)
    machine.ready.append(thread.fiber)


def _is_alive(thread):
    return getattr(thread, "fiber", None) in machine.fibers


def _join(thread, timeout=None):
    machine.wait_until(lambda: not _is_alive(thread), thread.fiber.joiners, timeout)


def install():
    """Put the machine under the standard library, for the rest of this process."""
    assert "aiograph" not in sys.modules
    gc.disable()  # It runs between seeds, so that no finalizer runs at a time that a replay cannot repeat.

    time.monotonic = threading._time = queue.time = lambda: machine.now
    time.monotonic_ns = lambda: int(machine.now * 1e9)
    time.time = lambda: _EPOCH + machine.now
    time.time_ns = lambda: _EPOCH * 10**9 + int(machine.now * 1e9)
    time.sleep = _sleep

    os.urandom = random._urandom = lambda size: machine.entropy.randbytes(size)
    os.getpid = lambda: machine.pid
    os.register_at_fork = lambda **hooks: machine.fork_hooks.append(hooks)

    main = threading.main_thread()
    threading.Lock = threading._allocate_lock = Lock
    threading.RLock = threading._PyRLock
    threading.get_ident = lambda: getattr(getcurrent(), "ident", main.ident)
    threading.current_thread = lambda: getattr(getcurrent(), "thread", main)
    threading.Thread.start, threading.Thread.join, threading.Thread.is_alive = _start, _join, _is_alive
    threading.Thread.__hash__ = _serial
    threading.local, _threading_local.current_thread = _threading_local.local, threading.current_thread
    queue.SimpleQueue = queue._PySimpleQueue

    selectors.DefaultSelector = _Selector
    loop = asyncio.SelectorEventLoop
    loop._make_self_pipe = loop._close_self_pipe = lambda self: None
    loop._write_to_self = lambda self: self._selector and self._selector.poke()
    asyncio.futures.Future = type("Future", (asyncio.Future,), {"__hash__": _serial})
    asyncio.tasks.Task = type("Task", (asyncio.Task,), {"__hash__": _serial})
    sys.modules["uvloop"] = uvloop = types.ModuleType("uvloop")  # It would wait on the real clock.
    uvloop.Loop = uvloop.new_event_loop = loop
