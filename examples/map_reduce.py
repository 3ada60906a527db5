"""Summarise a folder of .txt and .md documents under a rate limit. After a kill, run it again to go on.

python -m examples.map_reduce FOLDER [--db summaries.db] [--concurrency 8] [--tokens-a-minute 200000]
"""

import argparse
import asyncio
import codecs
import hashlib
import operator
import sys
from pathlib import Path
from typing import Annotated, Any, TypedDict

from aiograph import Limit
from aiograph.checkpoint.sqlite.aio import AsyncSqliteSaver
from aiograph.graph import END, START, StateGraph
from aiograph.types import Overwrite, RetryPolicy, Send
from examples.model import ask, model_name

CHARACTERS = 6000
"""How much text goes into one call."""
REPLY_TOKENS = 150


class Job(TypedDict, total=False):
    texts: list[str]
    """What this round summarises: first the documents, then their summaries."""
    summaries: Annotated[list[str], operator.add]
    result: str


def read(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return "\n".join(text.splitlines()).strip()


def pieces(text: str) -> list[str]:
    return [text[start : start + CHARACTERS] for start in range(0, len(text), CHARACTERS)]


async def spread(job: Job) -> list[Send] | str:
    return END if "result" in job else [Send("summarise", text) for text in job["texts"]]


async def summarise(text: Any) -> Job:
    return {"summaries": [await ask("Summarise this text in two sentences.", text, REPLY_TOKENS)]}


async def collect(job: Job) -> dict[str, Any]:
    if len(job["summaries"]) == 1:
        return {"result": job["summaries"][0]}
    return {"texts": pieces("\n".join(job["summaries"])), "summaries": Overwrite([])}


async def main(texts: list[str], db: str, limit: Limit) -> None:
    builder = StateGraph(Job).add_node(summarise, limit=limit, retry_policy=RetryPolicy(max_attempts=5))
    builder.add_node(collect).add_edge("summarise", "collect")
    builder.add_conditional_edges(START, spread).add_conditional_edges("collect", spread)
    name = hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
    async with AsyncSqliteSaver.from_conn_string(db) as saver:
        # The same request key continues an unfinished run, and repeats the result of a finished one.
        job = await builder.compile(checkpointer=saver).ainvoke(
            {"texts": texts}, {"configurable": {"thread_id": name}}, request_key="summary"
        )
        print(job["result"])
        if thread := await saver.aget_thread(name):
            print(f"{len(texts)} pieces, {thread.usage.get('total_tokens', 0)} tokens", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--db", default="summaries.db")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--tokens-a-minute", type=int, default=200_000)
    arguments = parser.parse_args()
    model_name()
    paths = sorted(
        p for p in arguments.folder.rglob("*") if p.suffix.lower() in (".txt", ".md") and p.is_file()
    )
    documents = [piece for path in paths for piece in pieces(read(path))]
    if not documents:
        sys.exit(f"There is no .txt or .md file with text in {arguments.folder}.")
    quota = Limit(
        concurrency=arguments.concurrency,
        rate=arguments.tokens_a_minute,
        weight=lambda text: len(text) / 4 + REPLY_TOKENS,
        usage="total_tokens",
    )
    asyncio.run(main(documents, arguments.db, quota))
