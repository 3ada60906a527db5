"""Removing all that one caller has stored."""

from __future__ import annotations

from aiograph.server._access import Caller
from aiograph.server._crons import crons_with, remove_cron
from aiograph.server._ledger import assistants, runs, threads
from aiograph.server._orders import Order
from aiograph.server._problems import Problem
from aiograph.server._service import Service
from aiograph.store._private import store_for
from aiograph.store.base import BaseStore, Item

_PAGE = 500


async def erase(service: Service, name: str, asking: Caller | None = None) -> dict[str, int]:
    """If a caller is `asking`, nothing goes unless an `Auth` lets them delete all of it."""
    ledger = service.site.ledger
    made = [row.assistant_id for row, _ in await ledger.aread(assistants.in_use, name)]
    crons = await crons_with(service.due, "owner", name)
    if asking is not None and asking.rules is not None:
        for cron in crons:
            scope = await asking.scope("crons", "delete", {"cron_id": cron.cron_id})
            if not scope.admits(name, cron.metadata.copy):
                raise Problem(403, f"This caller may not delete the cron {cron.cron_id}.")
        for assistant_id in made:
            await service.catalog.get(asking, assistant_id, "delete")
        for row in await ledger.aread(threads.made_by, name):
            if not row.transient and await service.threads.lookup(row.thread_id):
                await service.threads.get(asking, row.thread_id, "delete")
        for _, item in await _items(service, name):
            await asking.scope("store", "delete", {"namespace": item.namespace, "key": item.key})
    for cron in crons:
        await remove_cron(service.due, cron)
    for assistant_id in made:
        await ledger.awrite(assistants.remove, assistant_id)
    guests = await _in_other_threads(service, name)
    await service.cancel_and_wait(guests, "interrupt")
    run_ids = [*await ledger.aread(runs.ids_of, name), *(row.run_id for row in guests)]
    gone: set[str] = set()
    while rows := await ledger.aread(threads.made_by, name):  # Before the store, which their runs write to.
        for row in rows:
            await service.delete_thread(row.thread_id)
        gone.update(row.thread_id for row in rows if not row.transient)
    await service.webhooks.withdraw(run_ids)
    items = await _items(service, name)
    for store, item in items:
        await store.adelete(item.namespace, item.key)
    return {"threads": len(gone), "assistants": len(made), "crons": len(crons), "store_items": len(items)}


async def _in_other_threads(service: Service, name: str) -> list[runs.ServedRun]:
    """Their unfinished runs in threads that others share with them. Those would store more in their name."""
    site, found = service.site, []
    for row in await site.ledger.aread(runs.unfinished, None, None, delayed=True) if service.rules else ():
        order = None if row.owner == name else Order.stored(site, row.place, row.graph_id, row.body)
        if order is not None and order.claims is not None and order.claims["identity"] == name:
            found.append(row)
    return found


async def _items(service: Service, name: str) -> list[tuple[BaseStore, Item]]:
    """Under an `Auth`, a caller's items are those whose namespace begins with their name."""
    graphs = service.site.assistants.graphs.values()
    every = [
        inner for graph in graphs for inner in (graph, *(sub for _, sub in graph.get_subgraphs(recurse=True)))
    ]
    stores = {
        id(store): store
        for store in (service.site.store, *(each.store for each in every))
        if store is not None
    }
    found: list[tuple[BaseStore, Item]] = []
    for whole in stores.values():
        store, prefix = (whole, (name,)) if service.rules else (store_for(name, whole), ())
        if service.rules and "." in name:  # No label has a period.
            continue
        first = len(found)
        while page := await store.asearch(prefix, limit=_PAGE, offset=len(found) - first, refresh_ttl=False):
            found += ((store, item) for item in page)
    return found
