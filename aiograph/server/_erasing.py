"""Removing all that one caller has stored."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from aiograph.cache._owners import erase_results
from aiograph.checkpoint._records import new_id
from aiograph.errors import DamagedDataError, UnknownClassError
from aiograph.server._access import Caller
from aiograph.server._crons import crons_with, remove_cron
from aiograph.server._ledger import assistants, runs, threads
from aiograph.server._orders import Order, Outcome
from aiograph.server._problems import Problem, logger
from aiograph.server._service import Service
from aiograph.server._site import Graph, Site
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
    run_ids = [*await ledger.aread(runs.ids_of, name), *await _leave_other_threads(service, name)]
    graphs = await _graphs(service, name)
    gone: set[str] = set()
    while rows := await ledger.aread(threads.made_by, name):  # Before the store, which their runs write to.
        for row in rows:
            await service.delete_thread(row.thread_id)
        gone.update(row.thread_id for row in rows if not row.transient)
    await service.webhooks.withdraw(run_ids)
    items = await _items(service, name)
    for store, item in items:
        await store.adelete(item.namespace, item.key)
    caches = {id(graph.cache): graph.cache for graph in graphs}
    return {
        "threads": len(gone),
        "assistants": len(made),
        "crons": len(crons),
        "store_items": len(items),
        "cached_results": sum([await erase_results(cache, name) for cache in caches.values()]),
    }


async def _leave_other_threads(service: Service, name: str) -> list[str]:
    """End their runs in threads that others share with them, and forget who gave them. Returns their ids."""
    run_ids: list[str] = []
    while service.rules:  # Again, since one of their waits may have started a run meanwhile.
        await service.cancel_and_wait(unfinished := await _unfinished_elsewhere(service, name), "interrupt")
        if not (found := [*(row.run_id for row in unfinished), *await _forget_orders(service, name)]):
            break
        run_ids += found
    return run_ids


async def _forget_orders(service: Service, name: str) -> list[str]:
    """An order has its caller's roles, config and context. A wait would go on with those."""
    site, last_runs = service.site, service.threads.last_runs
    after, found = "", list[tuple[runs.ServedRun, Outcome]]()
    while page := await site.ledger.aread(runs.finished_for_others, name, after, _PAGE):
        for row in page:
            if _is_given_by(site, row, name):
                found.append((row, Outcome.load(site.envelope.unwrap(row.body))))
        after = page[-1].run_id
    for thread_id in {*(row.thread_id for row, _ in found), *await last_runs.kept_threads()}:
        with suppress(DamagedDataError, UnknownClassError):  # No run can go on from such an order.
            await last_runs.erase(thread_id, name)
    for row, outcome in found:
        outcome.order = b""
        await site.ledger.awrite(runs.replace_outcome, row.run_id, site.envelope.wrap(outcome.dump()))
    return [row.run_id for row, _ in found]


def _is_given_by(site: Site, row: runs.ServedRun, name: str) -> bool:
    try:
        order = Order.stored(site, row.place, row.graph_id, row.body)
    except (DamagedDataError, UnknownClassError):
        return False
    return order is not None and order.identity == name


async def _unfinished_elsewhere(service: Service, name: str) -> list[runs.ServedRun]:
    rows = await service.site.ledger.aread(runs.unfinished, None, None, delayed=True)
    return [row for row in rows if row.owner != name and _is_given_by(service.site, row, name)]


def _with_subgraphs(graphs: Iterable[Graph]) -> list[Graph]:
    return [
        each for graph in graphs for each in (graph, *(sub for _, sub in graph.get_subgraphs(recurse=True)))
    ]


async def _graphs(service: Service, name: str) -> list[Graph]:
    """The served graphs. A factory builds its own as for one of their threads, or else without a config."""
    site, graphs = service.site, [*service.site.assistants.graphs.values()]
    rows = {row.graph_id: row for row in await site.ledger.aread(threads.made_by, name)}
    for assistant in (each for each in site.assistants if each.factory is not None):
        row = rows.get(assistant.name) or service.threads.new(name, new_id(), {}, assistant.name)
        try:
            async with service.threads.graph(row) as graph:
                graphs.append(graph)
        except Exception:
            logger.exception("The graph %r could not be built, so its cache is not erased.", assistant.name)
    return _with_subgraphs(graphs)


async def _items(service: Service, name: str) -> list[tuple[BaseStore, Item]]:
    """Under an `Auth`, a caller's items are those whose namespace begins with their name."""
    every = _with_subgraphs(service.site.assistants.graphs.values())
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
