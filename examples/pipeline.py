"""Give each .txt and .md document in a folder a summary, keywords and a headline, within a budget.

python -m examples.pipeline FOLDER [--tokens 50000] [--summary-prompt TEXT] [--rerun-from summarise]

It prints one JSON line for each finished document. Run it again to go on after a kill or a spent budget, or
to take in new documents. After a change to a prompt, it says which results are stale.
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any, TypedDict

from aiograph import START, Budget, Limit, RetryPolicy, SqliteSaver, StateGraph
from aiograph.errors import BudgetExceededError
from examples.map_reduce import CHARACTERS, read
from examples.model import ask, model_name


class Document(TypedDict, total=False):
    path: str
    text: str
    summary: str
    keywords: str
    headline: str


def build(summary_prompt: str, limit: Limit) -> StateGraph[Document]:
    async def summarise(document: Document) -> Document:
        return {"summary": await ask(summary_prompt, document["text"], 60)}

    async def tag(document: Document) -> Document:
        return {"keywords": await ask("List three keywords for this text.", document["text"], 20)}

    async def headline(document: Document) -> Document:
        return {"headline": await ask("Write a short headline for this text.", document["summary"], 20)}

    builder = StateGraph(Document).set_node_defaults(limit=limit, retry_policy=RetryPolicy())
    builder.add_node(summarise, reads=["text"], writes=["summary"])
    builder.add_node(tag, reads=["text"], writes=["keywords"])
    builder.add_node(headline, reads=["summary"], writes=["headline"])  # So it need not wait for `tag`.
    return builder.add_edge(START, "summarise").add_edge(START, "tag").add_edge("summarise", "headline")


async def main(paths: list[Path], arguments: Any) -> int:
    budget, done, failed = Budget(total_tokens=arguments.tokens), 0, 0
    builder = build(arguments.summary_prompt, Limit(concurrency=arguments.concurrency))
    documents = (
        Document(path=path.relative_to(arguments.folder).as_posix(), text=read(path)[:CHARACTERS])
        for path in paths
    )
    with SqliteSaver(arguments.db) as saver:
        results = builder.compile(saver, overlap=True).abatch_as_completed(
            documents,
            name="documents",
            key=lambda document: document["path"],
            rerun_from=arguments.rerun_from,
            budget=budget,
            return_exceptions=True,
        )
        try:
            async for index, result in results:
                if isinstance(result, Exception):
                    failed += 1
                    print(f"{paths[index]} failed: {result!r}", file=sys.stderr)
                else:
                    done += 1
                    print(json.dumps({key: result[key] for key in result if key != "text"}), flush=True)
        except BudgetExceededError:
            print("The budget is spent. Run the same command to go on.", file=sys.stderr)
    tokens = budget.spent.get("total_tokens", 0)
    print(f"{done} of {len(paths)} documents are done. This run spent {tokens} tokens.", file=sys.stderr)
    return 1 if failed else 0 if done == len(paths) else 3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--db", default="documents.db")
    parser.add_argument("--tokens", type=int, default=50_000, help="the most that this run spends")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--summary-prompt", default="Summarise this text in one sentence.")
    parser.add_argument("--rerun-from", choices=["summarise", "tag", "headline"])
    given = parser.parse_args()
    model_name()
    found = sorted(p for p in given.folder.rglob("*") if p.suffix.lower() in (".txt", ".md") and p.is_file())
    if not found:
        sys.exit(f"There is no .txt or .md file in {given.folder}.")
    sys.exit(asyncio.run(main(found, given)))
