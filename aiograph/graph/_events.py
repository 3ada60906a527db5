"""A compiled graph's side of timers and events: sending one, and continuing the threads that are due."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from typing_extensions import TypedDict

from aiograph._engine.adopting import NOT_RUN, adopt, each_thread
from aiograph._engine.options import merge_configs, thread_of
from aiograph._engine.plan import HasPlan, Plan
from aiograph._suggest import suggest
from aiograph._waiting import check_name
from aiograph._waits import run_blocking
from aiograph.runtime import RunControl

if TYPE_CHECKING:
    from aiograph._engine.waking import Wake


class WakeOptions(TypedDict, total=False):
    """The keyword arguments of `resume_due` and `keep_resuming`."""

    context: Any
    context_for: Callable[[str], Any] | None
    max_concurrency: int
    control: RunControl | None


class _Waker:
    def __init__(self, plan: Plan, what: str, config: Any, given: WakeOptions) -> None:
        plan.saver_for(what)
        for name in given.keys() - (known := WakeOptions.__annotations__):
            raise TypeError(f"{what} does not take the argument {name!r}. {suggest(name, known)}")
        self.limit = given.get("max_concurrency", 100)
        merge_configs(config, {"max_concurrency": self.limit})
        self.control = given.get("control") or RunControl()
        self._plan, self._config, self._given = plan, config, given

    async def resume(self, thread_id: str, wake: Wake) -> Any:
        context_for = self._given.get("context_for")
        context = self._given.get("context") if context_for is None else context_for(thread_id)
        return await adopt(
            self._plan, thread_id, self._config, {"context": context, "control": self.control}, wake
        )


class Sending(HasPlan):
    async def asend_event(
        self, config: Mapping[str, Any], name: str, value: Any = None, *, key: str | None = None
    ) -> bool:
        """Store an event for a thread. `wait_for_event` or `take_events` in one of its nodes takes it.

        The thread may be waiting, running or not yet begun: the event is kept until it is taken. This call
        runs no node. A thread that waits for the event goes on at the next `resume_due`.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            name: What the node waits for.
            value: What the node gets: anything that can be stored.
            key: Events with the same thread, name and key count once, so a sender can safely try again.

        Returns:
            False if the key was used before. Nothing is stored then.

        Raises:
            UnstorableValueError: The value cannot be stored.

        Example:
            await graph.asend_event(config, "paid", {"amount": 40}, key="payment-17")
        """
        from aiograph.checkpoint._due import sending
        from aiograph.checkpoint._stored import check_text

        plan = self._plan
        plan.saver_for("send_event")
        check_text(thread_id := thread_of(merge_configs(plan.config, config)), "thread_id")
        if not isinstance(key, str | None):
            raise TypeError(f"An event's key must be a string, not {key!r}. Pass str(key).")
        job = sending(plan.threads.envelope, thread_id, plan.name, check_name(name), value, key)
        return await plan.threads.write(job)

    def send_event(
        self, config: Mapping[str, Any], name: str, value: Any = None, *, key: str | None = None
    ) -> bool:
        """Store an event for a thread. `wait_for_event` or `take_events` in one of its nodes takes it.

        The thread may be waiting, running or not yet begun: the event is kept until it is taken. This call
        runs no node. A thread that waits for the event goes on at the next `resume_due`.

        Args:
            config: Names the thread, as `{"configurable": {"thread_id": "1"}}`.
            name: What the node waits for.
            value: What the node gets: anything that can be stored.
            key: Events with the same thread, name and key count once, so a sender can safely try again.

        Returns:
            False if the key was used before. Nothing is stored then.

        Raises:
            UnstorableValueError: The value cannot be stored.

        Example:
            graph.send_event(config, "paid", {"amount": 40}, key="payment-17")
        """
        return run_blocking(self.asend_event(config, name, value, key=key))


class Waking(HasPlan):
    async def aresume_due(
        self, config: Mapping[str, Any] | None = None, **options: Unpack[WakeOptions]
    ) -> dict[str, Any]:
        """Continue the threads of this graph's `name` whose deadline has passed or whose event has come.

        Any number of processes may call this at once: each thread is continued by one. If that one dies or is
        cancelled on the way, a later call finishes the run. No breakpoint is passed.

        Args:
            config: The config for each run. It needs no `thread_id`.
            context: The context for each run, since that is never stored.
            context_for: A function from a thread's id to its context, in place of `context`.
            max_concurrency: How many threads run at once. The default is 100.
            control: After its `request_drain()`, the runs stop at their next step.

        Returns:
            For each thread that was continued here, its state, or the error that its run raised.

        Example:
            results = await graph.aresume_due()
        """
        from aiograph._engine.waking import look, ringing

        plan = self._plan
        waker = _Waker(plan, "resume_due", config, options)
        alarms = await ringing(plan.threads, [plan.name])

        async def resume(thread_id: str) -> Any:
            wake = None if waker.control.drain_requested else await look(plan.threads, alarms[thread_id])
            return NOT_RUN if wake is None else await waker.resume(thread_id, wake)

        return await each_thread([*alarms], resume, waker.limit)

    def resume_due(
        self, config: Mapping[str, Any] | None = None, **options: Unpack[WakeOptions]
    ) -> dict[str, Any]:
        """Continue the threads of this graph's `name` whose deadline has passed or whose event has come.

        Any number of processes may call this at once: each thread is continued by one. If that one dies or is
        cancelled on the way, a later call finishes the run. No breakpoint is passed.

        Args:
            config: The config for each run. It needs no `thread_id`.
            context: The context for each run, since that is never stored.
            context_for: A function from a thread's id to its context, in place of `context`.
            max_concurrency: How many threads run at once. The default is 100.
            control: After its `request_drain()`, the runs stop at their next step.

        Returns:
            For each thread that was continued here, its state, or the error that its run raised.

        Example:
            results = graph.resume_due()
        """
        return run_blocking(self.aresume_due(config, **options))

    async def akeep_resuming(
        self, config: Mapping[str, Any] | None = None, *, every: float = 1.0, **options: Unpack[WakeOptions]
    ) -> None:
        """Do what `aresume_due` does, again and again, until it is cancelled or its `control` is drained.

        A slow thread holds up no other. Errors go to the `aiograph` logger, and the loop goes on.

        Args:
            config: The config for each run. It needs no `thread_id`.
            context: The context for each run, since that is never stored.
            context_for: A function from a thread's id to its context, in place of `context`.
            max_concurrency: How many threads run at once. The default is 100.
            control: After its `request_drain()`, the runs stop at their next step.
            every: The seconds between two looks at the database.

        Example:
            control = RunControl()
            waker = asyncio.create_task(graph.akeep_resuming(control=control))
            control.request_drain()  # At shutdown.
        """
        from aiograph._engine.keeping import keep_resuming

        if not every > 0:
            raise ValueError(f"every must be more than 0 seconds, not {every!r}.")
        waker = _Waker(self._plan, "keep_resuming", config, options)
        await keep_resuming(self._plan, waker.resume, every, waker.limit, waker.control)

    def keep_resuming(
        self, config: Mapping[str, Any] | None = None, *, every: float = 1.0, **options: Unpack[WakeOptions]
    ) -> None:
        """Do what `resume_due` does, again and again, until its `control` is drained. It blocks.

        A slow thread holds up no other. Errors go to the `aiograph` logger, and the loop goes on.

        Args:
            config: The config for each run. It needs no `thread_id`.
            context: The context for each run, since that is never stored.
            context_for: A function from a thread's id to its context, in place of `context`.
            max_concurrency: How many threads run at once. The default is 100.
            control: After its `request_drain()`, the runs stop at their next step.
            every: The seconds between two looks at the database.

        Example:
            control = RunControl()
            threading.Thread(target=graph.keep_resuming, kwargs={"control": control}).start()
            control.request_drain()  # At shutdown.
        """
        run_blocking(self.akeep_resuming(config, every=every, **options))
