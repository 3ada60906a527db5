"""Overlap, checked against the same graph without it.

The other operations' nodes all read the log, so none could start early. This one brings a graph of its own,
whose nodes declare a few keys each, and takes it to its end on a thread of its own.
"""

import operator
import random
from dataclasses import replace
from functools import partial
from typing import Annotated, NamedTuple, TypedDict
from zlib import crc32

from aiograph import START, Budget, Command, InMemorySaver, Limit, RetryPolicy, Send, StateGraph, interrupt
from aiograph.channels import EphemeralValue
from aiograph.config import get_config, record_usage
from aiograph.errors import BudgetExceededError
from tests.simulation.clients import Call, Process
from tests.simulation.operations import operation
from tests.simulation.program import TASKS, Async, Sync, collect, dawdle
from tests.simulation.world import Flaky, here, world

_LAST_LOOP = 6


def _extend(left, right):
    world.in_reducer()
    left.extend(right)
    return left


KEYS = {
    "added": Annotated[list, operator.add],
    "extended": Annotated[list, _extend],
    "brief": Annotated[list, EphemeralValue],
    **{f"k{number}": Annotated[list, lambda _, new: new] for number in range(6)},
}
State = TypedDict("State", KEYS, total=False)
CHILD = StateGraph(State).add_node("inner", lambda _: {"k0": ["inner"]}).add_edge(START, "inner").compile()


class Spec(NamedTuple):
    name: str
    reads: list | None
    writes: list | None
    commands: list
    act: str
    style: type


class Program:
    """A random graph. What a task writes, and where it leads, follows from all that it was shown."""

    def __init__(self, luck, thread_id):
        self._luck, self._id = luck, thread_id
        self.shown = {}
        """What each task was shown in the run without overlap."""
        self.stops_at = None
        """The next step before which the call must pause."""
        self._children = {"hidden": iter(lambda: CHILD, None)}  # Where no look at the code finds it.
        self.builder = builder = StateGraph(State)
        names, limit = [f"n{number}" for number in range(luck.randint(3, 9))], Limit(luck.randint(1, 3))
        acts = [
            "",
            "",
            *luck.sample(["ask", "task", "asking task", "flaky", "handled", "child", "hidden"], 3),
        ]
        choosy, sync = luck.choice((0, 0.15, 0.4)), luck.choice((0, 0, 0.3, 1))
        for index, name in enumerate(names):
            earlier, later = names[:index], names[index + 1 :]
            spec = Spec(
                name,
                self._some(KEYS, 2) if self._chance(0.95) else None,
                self._some(KEYS, 2) if self._chance(0.95) else None,
                self._some(later, 2) if self._chance(choosy) else [],
                luck.choice(acts) if self._chance(0.5) else "",
                Sync if self._chance(sync) else Async,
            )
            self._add(spec, limit if self._chance(0.2) else None)
            if self._chance(choosy) and (ends := self._some(names, 2)):
                router = spec.style.function(partial(self._route, ends))
                builder.add_conditional_edges(name, router, ends if self._chance(0.9) else None)
            sources = self._some(earlier[-4:], 2)
            if len(sources) > 1 and self._chance(0.7):
                builder.add_edge(sources, name, wait=luck.choice(("all", "all", "taken")))
            else:
                for source in sources or [START]:
                    builder.add_edge(source, name)
        self.pauses = {
            when: self._some(names, 1) if self._chance(0.2) else []
            for when in ("interrupt_before", "interrupt_after")
        }

    def _chance(self, probability):
        return self._luck.random() < probability

    def _some(self, pool, most):
        return self._luck.sample([*pool], min(len(pool), self._luck.choice((0, *[1, most] * 2))))

    def _add(self, spec, limit):
        self.builder.add_node(
            spec.name,
            spec.style.function(partial(self._run, spec, CHILD if spec.act == "child" else None)),
            reads=spec.reads,
            writes=spec.writes,
            destinations=spec.commands,
            defer=self._chance(0.07),
            limit=limit,
            retry_policy=RetryPolicy(0.01, retry_on=Flaky) if spec.act == "flaky" else None,
            error_handler=partial(self._result, spec) if spec.act == "handled" else None,
        )

    def _label(self):
        metadata = get_config()["metadata"]
        step, path = metadata["langgraph_step"], metadata["langgraph_path"]
        return step, f"{self._id}/{step}/{metadata['langgraph_node']}/{path[1]}"

    def _pick(self, names, state):
        step, label = self._label()
        luck = random.Random(f"{label} {sorted(state.items())}")
        chosen = [name for name in names if step < _LAST_LOOP and luck.random() < 0.6]
        return [Send(name, {"sent": [label]}) if luck.random() < 0.3 else name for name in chosen]

    async def _route(self, ends, _style, state):
        return self._pick(ends, state)

    def _result(self, spec, state):
        entry = f"{self._label()[1]}:{crc32(repr(sorted(state.items())).encode()):x}"
        keys = ["added", "k0"] if spec.writes is None else spec.writes
        update = {key: [entry] for key in keys if crc32(f"{entry}{key}".encode()) % 5}
        return Command(update=update, goto=self._pick(spec.commands, state))

    async def _run(self, spec, child, style, state):
        (step, label), visit, shown = self._label(), here(), repr(sorted(state.items()))
        result = self._result(spec, state)
        if visit is None:
            self.shown[label] = shown
        else:
            expected = self.shown.get(label)
            world.expect(shown == expected, "overlap", f"{label} is shown {shown}, not {expected}.")
            world.expect(step < self.stops_at, "overlap", f"{label} runs past a breakpoint.")
            visit.begin(label)
            await self._act(spec, child, style, label, visit)
            record_usage(calls=1)
            visit.end(label)
        if spec.reads is not None or spec.writes is not None:
            for value in state.values():
                value.append("changed in place")
        if spec.act == "handled":
            raise LookupError(label)
        return result

    async def _act(self, spec, child, style, label, visit):
        await dawdle(style)
        visit.hazard()
        if "task" in spec.act or spec.act in ("flaky", "hidden"):
            call = f"{label}/t" + "?" * (spec.act == "asking task")
            await collect(style, call, TASKS[style](call))
        if spec.act == "ask":
            visit.got_answer(f"{label}?", interrupt(f"{label}?"))
        if spec.act == "flaky":
            visit.fail_once(label)
        if spec.act in ("child", "hidden"):
            await style.invoke(child or next(self._children["hidden"]), {})
        await dawdle(style)


def _history(graph, config):
    return [
        (each.metadata["step"], each.metadata["nodes"], each.values, [(t.name, t.path) for t in each.tasks])
        for each in graph.get_state_history(config)
    ]


@operation(3)
def overlap(life, op, _thread):
    """It meets faults, questions, breakpoints and budgets, and leaves the history that the barrier does."""
    thread = world.thread(f"o{len(world.calls)}")
    luck, config = random.Random(f"{life.scenario.seed} {thread.id}"), {"thread_id": thread.id}
    program, input = Program(luck, thread.id), {"added": ["input"]}
    plain, stops = program.builder.compile(InMemorySaver(), **program.pauses), []
    while (state := plain.get_state(config)).next or not state.created_at:
        stops += [state.metadata["step"] + 2] if state.next else []
        plain.invoke(None if state.next else input, config)
    overlaps = luck.random() < 0.8  # The others take limits and budgets through the ordinary launcher.
    graph = program.builder.compile(overlap=overlaps, **program.pauses)
    op = replace(op, via=op.via.replace("server", "ainvoke"))
    faults, process, concurrency = life.faults(op), None, luck.choice((None, None, 2))
    for _ in range(300):
        if process is None or process.link.cut:
            process = Process(life, life.scenario.latency)
            process.graph = graph.copy({"checkpointer": process.saver})
        state = process.graph.get_state(config)
        if state.created_at and not state.next:
            break
        at = state.metadata["step"] + 2 if state.created_at else 0
        program.stops_at = min((step for step in stops if step > at), default=1000) - 1
        thread.answered.update(question.value for question in state.interrupts)
        answers = {question.id: ["yes", question.value] for question in state.interrupts}
        if not state.created_at:
            thread.keys.clear()  # The input was lost, so this is a new one.
        request = Command(resume=answers) if answers else None if state.created_at else input
        budget = {"budget": Budget(calls=luck.randint(1, 5))} if luck.random() < 0.2 else {}
        call = Call(life, op, thread, request, next(faults), process=process, **budget)
        call.config["max_concurrency"] = concurrency
        life.wait(call.start(), (BudgetExceededError,) * len(budget))
        world.raise_violation()
    else:
        world.expect(False, "progress", f"Thread {thread.id} does not come to an end: {state}.")
    got, expected = _history(process.graph, config), _history(plain, config)
    if op.durability == "exit":
        expected = expected[:1] + [each for each in expected[1:] if each in got]
    world.expect(got == expected, "overlap", f"The history is {got}, not {expected}.")
    process.saver.delete_thread(thread.id)
    del world.threads[thread.id]
