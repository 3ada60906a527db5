"""Random graphs do what the sequential model does, however they are paused, edited and rewound."""

import asyncio
import random
from types import NoneType

import pytest

from tests.engines import OURS
from tests.random_graphs import Model, answer_to, build, shape_of
from tests.support import thread

INPUT = {"log": ["in"]}


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_pauses_change_nothing_and_repeat_nothing(saver, control, durability):
    paused = 0
    for seed in range(80):
        shape, calls, expected_calls = shape_of(seed, control=control), [], []
        expected = Model.start(shape, ["in"]).finish(expected_calls)
        graph, config = build(shape, OURS, saver, pauses=True, calls=calls), thread(seed)
        rng, input = random.Random(seed), INPUT
        while True:
            result = await graph.ainvoke(input, config, durability=durability)
            state = await graph.aget_state(config)
            assert result["log"] == state.values["log"], seed
            if not state.next:
                break
            paused += 1
            some = (
                rng.sample(state.interrupts, rng.randint(1, len(state.interrupts)))
                if state.interrupts
                else ()
            )
            input = OURS.Command(resume={q.id: answer_to(q.value) for q in some}) if some else None
        assert result == {"log": expected.log}, seed
        assert sorted(calls) == sorted(expected_calls), seed
    assert paused > 80


@pytest.mark.parametrize("call", ["invoke", "ainvoke"])
async def test_a_run_without_a_saver(call):
    for seed in range(200):
        shape = shape_of(seed)
        result = getattr(build(shape, OURS), call)(INPUT)
        result = await result if call == "ainvoke" else result
        assert result == {"log": Model.start(shape, ["in"]).finish().log}, seed


async def test_edits_and_rewinds(saver):
    for seed in range(80):
        shape, rng, config = shape_of(seed), random.Random(seed), thread(seed)
        graph = build(shape, OURS, saver)
        await graph.ainvoke(INPUT, config, interrupt_before="*")
        seen = [(Model.start(shape, ["in"]), await graph.aget_state(config))]
        for number in range(10):
            model, snapshot = rng.choice(seen) if rng.random() < 0.3 else seen[-1]
            write, node = [f"edit{number}"], rng.choice([*shape.nodes.values()])
            action = rng.choice(["step", "step", "edit", "as node"])
            if action == "step" and model.next:
                await graph.ainvoke(None, snapshot.config, interrupt_after="*")
                model = model.step()
            elif action == "as node" and (node.name not in model.due or len(model.due) == 1):
                await graph.aupdate_state(snapshot.config, {"log": write}, as_node=node.name)
                model = model.after([(node, write)])
            else:
                await graph.aupdate_state(snapshot.config, {"log": write})
                model = model.edit(write)
            snapshot = await graph.aget_state(config)
            assert (snapshot.values, snapshot.next) == ({"log": model.log}, model.next), (seed, number)
            seen.append((model, snapshot))
        assert await graph.ainvoke(None, config) == {"log": model.finish().log}, seed
        for model, snapshot in seen:
            again = await graph.aget_state(snapshot.config)
            assert (again.values, again.next) == ({"log": model.log}, model.next), seed


class Trouble(list):
    """Stands in for the list of calls, and now and then fails the node or cancels the run."""

    def __init__(self, seed):
        self.rng, self.loop = random.Random(seed), asyncio.get_running_loop()
        self.call, self.left = None, 8

    def append(self, entry):
        roll = self.rng.random()
        if roll < 0.3 and self.left:
            self.left -= 1
            if roll < 0.15:
                raise ConnectionError(entry)
            self.loop.call_soon_threadsafe(self.call.cancel)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_failures_and_cancels_change_nothing(saver, durability, streaming):
    async def call(graph, input, config):
        modes = {"stream_mode": "updates", "subgraphs": True} if streaming else {}
        await graph.ainvoke(input, config, durability=durability, **modes)

    troubles = 0
    for seed in range(60):
        shape, trouble, config = shape_of(seed, control=True), Trouble(seed), thread(seed)
        graph, input = build(shape, OURS, saver, pauses=True, calls=trouble), INPUT
        while True:
            trouble.call = asyncio.create_task(call(graph, input, config))
            (outcome,) = await asyncio.gather(trouble.call, return_exceptions=True)
            assert isinstance(outcome, NoneType | ConnectionError | asyncio.CancelledError), (seed, outcome)
            troubles += outcome is not None
            state = await graph.aget_state(config)
            if not state.next:
                break
            answers = {question.id: answer_to(question.value) for question in state.interrupts}
            input = OURS.Command(resume=answers) if answers else None
        assert state.values == {"log": Model.start(shape, ["in"]).finish().log}, seed
    assert troubles > 60
