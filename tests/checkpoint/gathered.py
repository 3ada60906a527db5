"""The program that the first release paused in `formats/1-gathered.sqlite`."""

import asyncio

from aiograph.func import entrypoint, task
from aiograph.types import interrupt


def workflow(saver, paid):
    @task
    async def pay(name):
        paid.append(name)
        return f"receipt {name}"

    async def later(name):
        await asyncio.sleep(0)
        return await pay(name)

    @entrypoint(checkpointer=saver)
    async def pay_all(_):
        receipts = await asyncio.gather(later("fee"), later("tax"))
        receipts += [await pay("ann"), await asyncio.create_task(later("bob")), await pay("cy")]
        return [*receipts, interrupt("Done?")]

    return pay_all
