"""From a seed to a scenario."""

import itertools
import random

from tests.simulation import overlap  # noqa: F401  It adds an operation.
from tests.simulation.faults import FAULTS
from tests.simulation.operations import OPERATIONS
from tests.simulation.program import ACTS
from tests.simulation.scenario import Fault, Node, Operation, Scenario
from tests.simulation.waiting import WAITING_ACTS


def generate(seed):
    return _Generator(seed).scenario()


class _Generator(random.Random):
    """Each seed leaves out most acts, faults and operations, so that the rest meet each other often."""

    def __init__(self, seed):
        super().__init__(f"scenario {seed}")
        self._seed = seed
        self._sync = self.choice((0, 0, 0, 0.3, 1, 1))
        self._acts = self.sample([*ACTS], self.choice((0, 1, 1, 2, 3)))
        self._faults = self._some(FAULTS, 3)
        self._operations = [*self._some(OPERATIONS, 4), "go_on"]
        self._served = self._chance(0.06)
        self._faults += ["restart"] * self._served
        for name in self._operations:
            self._acts += self.sample(OPERATIONS[name].acts, min(1, len(OPERATIONS[name].acts)))
        if self._served:  # A server wakes threads by itself, so they would never be at rest.
            self._acts = [name for name in self._acts if name not in WAITING_ACTS]
        # Long namespaces are stored in another way. Events are named after their nodes, and cannot be long.
        padding = "_" * 150 * (seed % 7 == 0 and not any(name in WAITING_ACTS for name in self._acts))
        self._names = (f"n{padding}{number}" for number in itertools.count())
        self._durabilities = self.choices(("async", "async", "sync", "exit"), k=2)

    def _some(self, kinds, count):
        return self.choices([*kinds], [kind.weight for kind in kinds.values()], k=count)

    def _chance(self, probability):
        return self.random() < probability

    def _weighted(self, **weights):
        return self.choices([*weights], [*weights.values()])[0]

    def scenario(self):
        life = [self._operation(self.choice(self._operations)) for _ in range(self.randint(1, 6))]
        return Scenario(
            self._seed,
            self._nodes(self.randint(1, 4), depth=0),
            (self._operation("new_input"), *life),
            database=self._weighted(memory=1, sqlite=2)
            if self._served
            else self._weighted(remote=48, brittle=30, memory=18, sqlite=4),
            served=self._served,
            latency=self.choice((0.0, 0.001, 0.01)),
            preemption=self.choice((0.0, 0.0, 0.2)),
            in_place=self._chance(0.4),
            large=self._chance(0.05),
            promised=self._chance(0.15),
        )

    def _nodes(self, count, depth, plain=False, chain=False, overlaps=False):
        """`plain` nodes never pause or fail. Under `overlaps`, the graph may run twice at once."""
        nodes = []
        for _ in range(count):
            names = [node.name for node in nodes]
            after = names[-1:] if chain else self.sample(names, min(len(names), self.choice((0, 1, 1, 2))))
            by = self._weighted(edge=4, join=4 * (len(after) > 1), router=1, goto=1, send=1.5)
            if chain or (not nodes and by != "send"):
                by = "edge"
            node = Node(next(self._names), tuple(sorted(after)), by, self._chance(self._sync))
            nodes.append(node if plain else self._filled(node, depth, overlaps or by == "send"))
        return tuple(nodes)

    def _filled(self, node, depth, overlaps):
        acts = self.choices(self._acts, k=self.choice((0, 0, 1, 1, 2))) if self._acts else ()
        trouble = self._weighted(**{"": 8}, flaky=1, handled=0.7)
        child, child_is = (), "called"
        if depth < 2 and self._chance(0.15):
            child_is = self._weighted(called=3, node=3, remembering=2 * (not overlaps), unsaved=1)
            child = self._nodes(
                self.randint(1, 3 - depth),
                depth + 1,
                child_is == "unsaved",
                child_is == "remembering",
                overlaps,
            )
        return Node(node.name, node.after, node.by, node.sync, tuple(acts), trouble, child, child_is)

    def _client(self):
        if self._served and self._chance(0.7):
            return "server"
        return self.choice(
            ("invoke", "stream") if self._chance(self._sync or 0.1) else ("ainvoke", "astream")
        )

    def _operation(self, name):
        kinds = self.choices(self._faults, k=self.choice((0, 0, 1, 1, 2, 3)))
        return Operation(
            name,
            thread=self._weighted(a=5, b=1),
            process=self.randrange(2),
            via=self._client(),
            durability=self.choice(self._durabilities),
            keyed=self._chance(0.4),
            faults=tuple(Fault(kind, int(self.expovariate(1) * FAULTS[kind].usual_at)) for kind in kinds),
            pick=self.randrange(60),
        )
