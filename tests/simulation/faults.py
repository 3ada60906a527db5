"""What can go wrong during a call. Each function arms one fault, to strike after `at` chances."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from aiograph.errors import GraphDrained, StorageError
from aiograph.runtime import RunControl
from tests.simulation.databases import LEASE
from tests.simulation.machine import machine
from tests.simulation.world import Boom, world


class Kind(NamedTuple):
    arm: Callable
    weight: int
    usual_at: int
    raises: tuple
    """What a call that was struck may raise."""
    needs: set
    """"disk" for a database outside the process, "server" or "python" for that kind of call."""


FAULTS = {}


def fault(weight, usual_at, raises=(), needs=""):
    def register(arm):
        FAULTS[arm.__name__] = Kind(arm, weight, usual_at, raises, {*needs.split()})
        return arm

    return register


def _at_tick(call, at, action):
    machine.after_ticks(at, lambda: call.is_over or action())


def _on_chance(call, at, action):
    """A function that calls `action` when it has itself been called `at` times."""
    chances = itertools.count()
    return lambda: action() if next(chances) == at and not call.is_over else None


def _boom(call):
    call.strike()
    raise Boom


@fault(5, 30, (asyncio.CancelledError, KeyboardInterrupt))
def cancel(call, at):
    _at_tick(call, at, lambda: (call.strike(), call.cancel()))


@fault(1, 30, (asyncio.CancelledError, KeyboardInterrupt))
def cancel_twice(call, at):
    """The second one lands in the clean-up."""
    cancel(call, at)
    if not call.is_sync:  # A second Ctrl-C means "do not clean up".
        cancel(call, at + 1 + at % 7)


@fault(6, 30, (BaseException,), needs="disk")
def crash(call, at):
    _at_tick(call, at, lambda: (call.strike(loses_work=True), call.process.crash()))


@fault(3, 1, (BaseException,), needs="disk")
def crash_after_result(call, at):
    """It strikes just as a node has got the result of a subgraph or a task."""
    call.on_result = _on_chance(call, at, lambda: (call.strike(loses_work=True), call.process.crash()))


@fault(2, 2, (StorageError,), needs="disk")
def lose_commit(call, at):
    call.process.link.mishap = _on_chance(call, at, lambda: call.strike(loses_work=True) or "lose_commit")


@fault(2, 2, (StorageError,), needs="disk")
def lose_reply(call, at):
    call.process.link.mishap = _on_chance(call, at, lambda: call.strike(loses_work=True) or "lose_reply")


@fault(1, 30, needs="disk")
def stall(call, at):
    """The process freezes for longer than its lease, but nobody takes its thread."""
    awake = call.process.link.awake

    def freeze():
        call.strike(harmless=True)
        awake.clear()
        call.life.in_background(lambda: (time.sleep(2 * LEASE), awake.set()))

    _at_tick(call, at, freeze)


@fault(0, 40, needs="disk server")
def restart(call, at):
    """The server is shut down and started again, and then once more while it continues the run."""

    def shut_down():
        call.strike(loses_work=True)
        call.process.shut_down()

    _at_tick(call, at, shut_down)
    call.on_hazard = lambda: call.struck and next(again, False) and shut_down()
    again = iter([False] * (at % 3) + [True])


@fault(0, 0)
def freeze(call, at):
    """The process freezes in the program's code. Only the operation that wakes it again uses this."""

    def stop():
        call.strike(loses_work=True)
        call.is_frozen = True
        call.process.link.awake.clear()
        call.process.link.awake.wait()

    call.on_hazard = _on_chance(call, at, stop)


@fault(3, 2, (Boom,))
def fail(call, at):
    """A node, task, tool, router or handler raises."""
    call.on_hazard = _on_chance(call, at, lambda: _boom(call))


@fault(1, 3, (Boom,))
def fail_in_reducer(call, at):
    def strike():
        call.thread.finished.clear()  # The tasks whose writes are refused run again.
        call.strike(loses_work=True)
        raise Boom

    world.in_reducer = _on_chance(call, at, strike)


@fault(2, 3, needs="python")
def leave(call, at):
    """The consumer of a stream stops reading it."""
    call.streams = True
    call.has_read_enough = _on_chance(call, at, lambda: call.strike() or True)


@fault(2, 20, (GraphDrained,), needs="python")
def drain(call, at):
    control = call.options["control"] = RunControl()
    _at_tick(call, at, lambda: (call.strike(harmless=True), control.request_drain()))
