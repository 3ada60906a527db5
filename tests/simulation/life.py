"""Plays one scenario."""

import threading
import time

from aiograph.checkpoint import _slices
from aiograph.checkpoint._codec import encode
from aiograph.testing import Clock
from tests.simulation import program
from tests.simulation.checks import CHECKS, config_of
from tests.simulation.clients import Process, Refused
from tests.simulation.databases import DATABASES, LEASE
from tests.simulation.faults import FAULTS
from tests.simulation.machine import Stuck, machine
from tests.simulation.operations import OPERATIONS, finish
from tests.simulation.scenario import Operation
from tests.simulation.server import Served
from tests.simulation.world import View, Violation, world

# A scenario's large value is then encoded in slices, although it is small and the clock stands still.
encode._LARGE, _slices._SECONDS = 2**16, 0


class Life:
    def __init__(self, scenario, folder):
        self.scenario, self.nodes = scenario, scenario.nodes
        self.database = DATABASES[scenario.database](folder, "never" if scenario.promised else "store")
        self.graph = program.build(scenario).compile()
        self.backup = None
        self.may_redo = False
        self._processes = {}
        self.is_served = scenario.database in ("memory", "sqlite") and scenario.served
        machine.preemption = 0.0 if scenario.database == "sqlite" else scenario.preemption

    def play(self):
        with Clock() as self.clock:
            self._play()

    def _play(self):
        for operation in self.scenario.life:
            if operation.via == "server" and not self.is_served:
                continue
            world.say(operation)
            OPERATIONS[operation.name].play(self, operation, world.thread(operation.thread))
            world.raise_violation()
        last = self.scenario.life[-1] if self.scenario.life else Operation("finish")
        for thread in [*world.threads.values()]:
            world.say("finally", thread.id)
            self.look(thread)
            finish(self, Operation("finish", thread.id, via=last.via.replace("server", "ainvoke")), thread)

    def in_background(self, function):
        thread = threading.Thread(target=function)
        thread.start()
        return thread

    def process(self, number):
        """One of the processes. If it has crashed, it is started again."""
        if number not in self._processes or self._processes[number].link.cut:
            self._processes[number] = Process(self, self.scenario.latency)
        return self._processes[number]

    @property
    def server(self):
        if "server" not in self._processes or self._processes["server"].link.cut:
            self._processes["server"] = Served(self)
        return self._processes["server"]

    @property
    def reader(self):
        return self.process(world.random.randrange(2))

    def faults(self, operation):
        """The fault of each call that the operation makes, and then `None` for ever."""
        given = {"server" if operation.via == "server" else "python"}
        given.add("memory" if self.scenario.database == "memory" else "disk")
        yield from (fault for fault in operation.faults if FAULTS[fault.kind].needs <= given)
        while True:
            yield None

    def wait(self, call, refusals=()):
        """Wait for a call and for the dust to settle. It may raise only what its fault explains."""
        call.wait()
        allowed = (*refusals, *(FAULTS[call.fault.kind].raises if call.struck else ()))
        if refusals or call.struck or str(call.error) == "repeat":
            allowed += (Refused,)
        if call.error is not None and not isinstance(call.error, allowed):
            world.raise_violation()
            raise Violation("errors", f"The call raised {call.error!r}.") from call.error
        if call.struck:
            time.sleep(LEASE + 1 if call.loses_work else 0.2)
        self.may_redo = call.loses_work
        call.process.link.mishap = world.in_reducer = lambda: None
        return call

    def read(self, thread):
        return View.of(self.reader.graph.get_state(config_of(thread)))

    def look(self, thread, view=None):
        """Read a thread that is at rest, and run every check on it."""
        view = view or self.read(thread)
        world.say("   ", thread.id, "shows", view)
        for check in CHECKS:
            world.raise_violation()
            check(self, thread, view)
        world.raise_violation()
        thread.view = view
        return view


def play(scenario, folder, ignored=(), trace=None):
    """The first violation in a scenario, or `None`."""
    if not scenario.nodes:
        return None
    world.reset(scenario.seed, ignored, trace)
    try:
        machine.run(scenario.seed, lambda: Life(scenario, folder).play())
    except Stuck as stuck:
        return world.violations[0] if world.violations else Violation("progress", str(stuck))
    if world.violations:
        return world.violations[0]
    for error in machine.uncaught:
        if isinstance(error, Violation):
            return error
        violation = Violation("errors", f"{error!r} was raised.")
        violation.__cause__ = error
        return violation
    return None
