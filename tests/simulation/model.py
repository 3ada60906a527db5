"""What an undisturbed run does, worked out one task at a time and without aiograph.

The state is a log. An input, a `Send` or a call of a subgraph opens a *scope*, such as `>t1`. Each task adds
its *label*, such as `t1/a.0` for the first run of node `a` in that scope.
"""

from typing import NamedTuple
from zlib import crc32

from tests.simulation.scenario import Node

START = Node("__start__")


def label_of(name, log):
    scope = next(entry for entry in reversed(log) if entry[0] == ">")
    stem = f"{scope[1:]}/{name}."
    return stem + str(sum(entry.startswith(stem) and entry[len(stem) :].isdigit() for entry in log))


def turn_of(entry):
    return entry.lstrip(">").partition("/")[0]


def sources(nodes, node):
    """The nodes that lead to `node`, and how."""
    found = [each for each in nodes if each.name in node.after]
    if not found:
        return [START], "send" if node.by == "send" else "edge"
    return found, "router" if node.by == "goto" and any(each.is_graph for each in found) else node.by


def choose(node, by, last):
    """What a task that wrote `last` sends to `node`: scopes for `Send`s, or `None` for the state."""
    luck = crc32(f"{last} {node.name}".encode())
    if by == "send":
        return [f">{last.lstrip('>')}/{index}" for index in range(1 + luck % 2)]
    return [None] if by == "edge" or luck % 4 else []


class Task(NamedTuple):
    node: Node
    writes: tuple[str, ...]
    folded: bool = False
    """Whether an edit has moved its writes into the step's log."""


class Step(NamedTuple):
    """A checkpoint. The run has ended if there are no `tasks`."""

    log: tuple[str, ...] = ()
    tasks: tuple[Task, ...] = ()
    arrived: frozenset[tuple[str, str]] = frozenset()
    """The target and source of each edge of a join that has been taken."""

    def log_with(self, finished):
        """The log with the writes of the tasks for which `finished` is true."""
        tasks = (task for task, done in zip(self.tasks, finished, strict=True) if done and not task.folded)
        return self.log + tuple(entry for task in tasks for entry in task.writes)

    def with_input(self, scope, finished=()):
        return Step(self.log_with(finished), (Task(START, (scope,)),), self.arrived)

    def edited(self, finished):
        tasks = tuple(task._replace(folded=done) for task, done in zip(self.tasks, finished, strict=True))
        return Step(self.log_with(finished), tasks, self.arrived)


def steps_from(nodes, step):
    """`step` and all that follow it."""
    steps = [step]
    while steps[-1].tasks:
        steps.append(_advance(nodes, steps[-1]))
    return steps


def result_of(nodes, log):
    """The log of a graph that is called with `log`."""
    return steps_from(nodes, Step(log[:-1]).with_input(log[-1]))[-1].log


def _advance(nodes, step):
    log = step.log_with([True] * len(step.tasks))
    due, sent, arrived = set(), [], set(step.arrived)
    links = [(node, *sources(nodes, node)) for node in nodes]
    for task in step.tasks:
        for node, before, by in links:
            if task.node not in before or task.node.is_handled:
                continue
            if by == "join":
                arrived.add((node.name, task.node.name))
                continue
            for scope in choose(node, by, task.writes[-1]):
                sent.append(_task(node, (scope,))) if scope else due.add(node.name)
    for node, before, by in links:
        if by == "join" and (edges := {(node.name, source.name) for source in before}) <= arrived:
            due.add(node.name)
            arrived -= edges
    return Step(log, (*(_task(node, log) for node in nodes if node.name in due), *sent), frozenset(arrived))


def _task(node, log):
    return Task(
        node, result_of(node.child, log)[len(log) :] if node.is_graph else (label_of(node.name, log),)
    )
