"""Seeded random requests, made from the API's own schemas and then spoiled. None may fail the server.

`AIOGRAPH_FUZZ_SEEDS=200` runs more of them.
"""

import asyncio
import json
import logging
import os
import random
import re
import tracemalloc
from urllib.parse import quote, urlencode

import httpx
import pytest

from aiograph.server import Limits, Server
from tests.postgres_server import shared_server
from tests.server import graphs

SERVED = {name: getattr(graphs, name) for name in ("approval", "typed", "nested", "memory")}
TEXTS = [
    "",
    " ",
    ".",
    "..",
    "*",
    "/",
    "%",
    "a\0b",
    "\ud800",
    "é" * 300,
    "漢" * 900,
    "a|b:c",
    "\r\n",
    "'; --",
    "{}",
]
TEXTS += [
    "-1",
    "1e999",
    "9" * 5000,
    "²",
    "null",
    "true",
    "$in",
    "$gt",
    "__start__",
    "__end__",
    "__interrupt__",
]
WORDS = [
    "log",
    "amount",
    "ask",
    "inner",
    "double",
    "values",
    "values.log",
    "configurable",
    "graph_id",
    "tone",
]
NUMBERS = [0, 1, -1, 2, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, 1e308, -1e-308]
HEADERS = ["idempotency-key", "last-event-id", "origin", "prefer", "content-length", "authorization"]
METHODS = ["run.start", "input.respond", "input.inject", "state.get", "state.listCheckpoints", "state.fork"]
PARAMS = ["checkpoint_id", "config", "goto", "interrupt_id", "keys", "message", "namespace", "responses"]
INSPECTOR = {
    "threads": ["text", "status", "limit"],
    "thread": ["thread", "ns"],
    "steps": ["thread", "ns", "before", "limit"],
    "step": ["thread", "ns", "checkpoint"],
    "layout": ["thread", "ns", "graph"],
}


class Requests:
    def __init__(self, document, seed):
        self.random, self.schemas = random.Random(seed), document["components"]["schemas"]
        self.routes = [
            (m, path, route) for path, each in document["paths"].items() for m, route in each.items()
        ]
        self.known = {"assistant_id": [*SERVED], "thread_id": ["t"], "run_id": ["r"], "checkpoint_id": ["c"]}
        self.known |= {
            "graph_id": [*SERVED],
            "cron_id": ["c"],
            "schedule": ["0 0 1 1 *"],
            "channels": [["values"]],
        }

    def chance(self, odds):
        return self.random.random() < odds

    def anything(self, depth=0):
        pick, size = self.random.choice, self.random.randrange(3)
        if depth < 3 and self.chance(0.5):
            items = {pick(pick([WORDS, WORDS, TEXTS])): self.anything(depth + 1) for _ in range(size)}
            return items if self.chance(0.7) else [*items.values()]
        return pick(pick([TEXTS, WORDS, NUMBERS, [None, True, False]]))

    def value(self, schema, name=""):
        pick = self.random.choice
        if self.chance(0.04):
            return self.anything()
        if name == "method":
            return pick(METHODS)
        if name == "params":
            return {name: self.value({}, name) for name in ("assistant_id", "input", pick(PARAMS))}
        if name in self.known and self.chance(0.9):
            return pick(self.known[name][-4:])
        if "$ref" in schema or "anyOf" in schema:
            options = schema.get("anyOf") or [self.schemas[schema["$ref"].rpartition("/")[2]]]
            return self.value(pick(options), name)
        if "properties" in schema:
            wanted = [*schema["required"], *(["input"] if self.chance(0.7) else [])]
            odds, fields = 2 / (len(schema["properties"]) + 1), schema["properties"].items()
            return {key: self.value(part, key) for key, part in fields if key in wanted or self.chance(odds)}
        match schema.get("type"):
            case _ if "enum" in schema:
                return pick(schema["enum"])
            case "array":
                return [self.value(schema.get("items") or {}) for _ in range(self.random.randrange(3))]
            case "string":
                return pick(pick([WORDS, TEXTS]))
            case "integer" | "number":
                return pick(pick([[1, 2, 10], NUMBERS]))
            case "boolean":
                return self.chance(0.5)
        return {pick(WORDS): self.anything()} if self.chance(0.7) else {"log": ["x"], "amount": 1}

    def spoiled(self, body):
        at, pick = self.random.randrange(len(body)), self.random.choice
        deep = pick([b"[", b'{"a":']) * pick([70, 100_000])
        return pick([body[:at], body[:at] + bytes([pick(range(256))]) + body[at + 1 :], deep, b" " * 2**18])

    def next(self):
        def text(value):
            return str(value).encode(errors="surrogatepass")

        if self.chance(0.1):
            names = {"thread": "thread_id", "checkpoint": "checkpoint_id", "graph": "assistant_id"}
            page, fields = self.random.choice([*INSPECTOR.items()])
            given = [name for name in fields if self.chance(0.9 if name in names else 0.3)]
            query = {name: text(self.value({"type": "string"}, names.get(name))) for name in given}
            return "GET", f"/inspector/data/{page}?{urlencode(query)}", {}, b""
        method, path, route = self.random.choice(self.routes)
        path = re.sub(r"{(\w+)}", lambda m: quote(text(self.value({"type": "string"}, m[1])), safe=""), path)
        asked = [p for p in route["parameters"] if p["in"] == "query" and (p["required"] or self.chance(0.3))]
        query = urlencode({each["name"]: text(self.value(each["schema"])) for each in asked})
        headers = {name: text(self.random.choice(TEXTS + WORDS)) for name in HEADERS if self.chance(0.05)}
        body = b""
        if "requestBody" in route:
            body = json.dumps(
                self.value(route["requestBody"]["content"]["application/json"]["schema"])
            ).encode()
            body = self.spoiled(body) if self.chance(0.1) else body
        return method.upper(), f"{path}?{query}", headers, body

    def learn(self, response):
        """Later requests name the threads, runs and checkpoints that exist."""
        for name, id in re.findall(
            r'"(thread_id|run_id|checkpoint_id|cron_id|assistant_id)":"([\w-]{1,40})"', response.text
        )[:3]:
            if id not in self.known[name][-4:]:
                self.known[name].append(id)


def impatient(app):
    """Its client leaves a response that stays open, as that of a thread or of a delayed run does."""

    async def leaving(scope, receive, send):
        is_open = False

        async def note(message):
            nonlocal is_open
            is_open = message["type"] == "http.response.start" or message.get("more_body", False)
            await send(message)

        async def leave():
            return await (asyncio.sleep(0.05, {"type": "http.disconnect"}) if is_open else receive())

        await app(scope, leave, note)
        if is_open:
            await send({"type": "http.response.body"})

    return leaving


@pytest.mark.filterwarnings("ignore:The key")
@pytest.mark.parametrize("seed", range(int(os.environ.get("AIOGRAPH_FUZZ_SEEDS", "2"))))
async def test_no_request_fails_the_server_or_takes_much_time_or_memory(seed, tmp_path, caplog):
    db = shared_server().new_database() if seed % 2 else tmp_path / "db"
    server = Server(
        SERVED, db=db, limits=Limits(body_bytes=2**17), auth=(lambda _: "ann") if seed % 4 > 1 else None
    )
    caplog.set_level(logging.ERROR)
    async with (
        server.lifespan(),
        httpx.AsyncClient(
            transport=httpx.ASGITransport(impatient(server)), base_url="http://localhost"
        ) as http,
    ):
        requests, codes = Requests((await http.get("/openapi.json")).json(), seed), set()
        tracemalloc.start()
        try:
            for number in range(600):
                if number % 30 == 0:
                    start = {"assistant_id": "nested", "input": {}, "if_not_exists": "create"}
                    requests.learn(await http.post(f"/threads/t{number}/runs/stream", json=start))
                method, url, headers, body = request = requests.next()
                async with asyncio.timeout(20):
                    response = await http.request(method, url, headers=headers, content=body)
                assert response.status_code < 500, f"{request!r:.1500}\n{caplog.text[-3000:]}"
                codes.add(response.status_code)
                requests.learn(response)
            assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
        finally:
            tracemalloc.stop()
    assert codes >= {200, 204, 404, 422}
    assert [r.getMessage() for r in caplog.records if not re.match(r"Run .* failed\.$", r.getMessage())] == []
