import asyncio
import threading

import pytest

from aiograph._waits import (
    Signal,
    all_ended,
    blocks,
    in_thread,
    iterate,
    on_asyncio,
    run_blocking,
    running_loop,
    sleep,
)


async def mixed():
    signal = Signal()
    assert not await signal.wait(0.001)
    threading.Thread(target=signal.set).start()
    assert await signal.wait()
    await sleep(0)
    return blocks(), await in_thread(threading.get_ident), await on_asyncio(lambda: asyncio.sleep(0, "real"))


def test_a_sync_call_waits_on_the_callers_thread():
    assert run_blocking(mixed()) == (True, threading.get_ident(), "real")


async def test_the_same_coroutine_runs_on_asyncio_and_inside_it():
    is_blocking, thread, _ = await mixed()
    assert not is_blocking and thread != threading.get_ident()
    assert run_blocking(mixed()) == (True, threading.get_ident(), "real")


def test_a_cancel_reaches_an_async_function_and_waits_for_it():
    started, seen = Signal(), []

    async def stuck():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            seen.append("cleaned")

    async def child():
        await on_asyncio(stuck)

    async def main():
        task = running_loop().create_task(child())
        await started.wait()
        task.cancel()
        await all_ended([task])
        with pytest.raises(asyncio.CancelledError):
            task.result()

    run_blocking(main())
    assert seen == ["cleaned"]


def test_a_generator_that_needs_asyncio_stays_on_one_loop():
    async def loops():
        for _ in range(3):
            yield asyncio.get_running_loop()

    assert len(set(iterate(loops(), needs_asyncio=True))) == 1
