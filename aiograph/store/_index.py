"""Turning text into vectors with the user's embedding function, and comparing them."""

from __future__ import annotations

import asyncio
import inspect
import json
import math
import re
from array import array
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from operator import mul
from typing import Any, TypeAlias

from aiograph._waits import in_thread, run_sync
from aiograph.store._ops import IndexConfig, Op, PutOp, SearchOp

Vector: TypeAlias = "array[float]"  # Of length 1, so that a dot product is a cosine.
EmbeddingsFunc: TypeAlias = Callable[[Sequence[str]], list[list[float]]]
AEmbeddingsFunc: TypeAlias = Callable[[Sequence[str]], Awaitable[list[list[float]]]]


class _FunctionEmbeddings:
    """Gives a sync or async function the methods of LangChain's `Embeddings`."""

    def __init__(self, fn: Callable[[list[str]], Any]) -> None:
        self._fn = fn

    def embed_documents(self, texts: list[str]) -> Any:
        vectors = self._fn(texts)
        return run_sync(_resolved(vectors)) if inspect.isawaitable(vectors) else vectors

    async def aembed_documents(self, texts: list[str]) -> Any:
        fn = self._fn
        return await _resolved(fn(texts) if inspect.iscoroutinefunction(fn) else await in_thread(fn, texts))

    def embed_query(self, text: str) -> Any:
        return self.embed_documents([text])[0]

    async def aembed_query(self, text: str) -> Any:
        return (await self.aembed_documents([text]))[0]


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def ensure_embeddings(embed: Any) -> Any:
    """`embed` as an object with `embed_documents`, `embed_query` and their async twins."""
    if isinstance(embed, str):
        try:
            from langchain.embeddings import init_embeddings
        except ModuleNotFoundError:
            raise ValueError(f"embed={embed!r} needs langchain. Install it, or pass a function.") from None
        return init_embeddings(embed)
    if hasattr(embed, "aembed_documents"):
        return embed
    if not callable(embed):
        raise ValueError(
            f'index needs "embed": a function from texts to vectors, or Embeddings. It is {embed!r}.'
        )
    return _FunctionEmbeddings(embed)


class Index:
    """Embeds what a batch needs, each text once. The result has a list of vectors for each op."""

    def __init__(self, config: IndexConfig) -> None:
        self.embeddings = ensure_embeddings(config.get("embed"))
        self._dims = config.get("dims")
        self._fields = config.get("fields") or ["$"]

    def embed(self, ops: Sequence[Op]) -> list[list[Vector]]:
        texts, documents, queries = self._plan(ops)
        vectors = self.embeddings.embed_documents(documents) if documents else []
        return self._share(
            ops, texts, documents, vectors, {q: self.embeddings.embed_query(q) for q in queries}
        )

    async def aembed(self, ops: Sequence[Op]) -> list[list[Vector]]:
        texts, documents, queries = self._plan(ops)
        vectors = await self.embeddings.aembed_documents(documents) if documents else []
        asked = await asyncio.gather(*map(self.embeddings.aembed_query, queries))
        return self._share(ops, texts, documents, vectors, dict(zip(queries, asked, strict=True)))

    def _plan(self, ops: Sequence[Op]) -> tuple[list[list[str]], list[str], list[str]]:
        texts = [
            [text for path in self._paths(op) for text in get_text_at_path(op.value, path)]
            if isinstance(op, PutOp)
            else []
            for op in ops
        ]
        queries = {op.query: None for op in ops if isinstance(op, SearchOp) and op.query}
        return texts, list({text: None for group in texts for text in group}), list(queries)

    def _paths(self, op: PutOp) -> list[str]:
        return self._fields if op.index is None else op.index or []

    def _share(
        self,
        ops: Sequence[Op],
        texts: list[list[str]],
        documents: list[str],
        vectors: Any,
        asked: dict[str, Any],
    ) -> list[list[Vector]]:
        if len(vectors) != len(documents):
            raise ValueError(
                f"The embedding function gave {len(vectors)} vectors for {len(documents)} texts."
            )
        of = dict(zip(documents, map(self._unit, vectors), strict=True))
        return [
            [self._unit(asked[op.query])]
            if isinstance(op, SearchOp) and op.query
            else [of[text] for text in group]
            for op, group in zip(ops, texts, strict=True)
        ]

    def _unit(self, vector: Sequence[float]) -> Vector:
        if self._dims is not None and len(vector) != self._dims:
            raise ValueError(
                f'The embedding has {len(vector)} numbers, but the index says "dims": {self._dims}.'
            )
        length = math.hypot(*vector) or 1.0
        return array("f", [number / length for number in vector])


def scorer(query: Vector) -> Callable[[Iterable[Vector]], float]:
    """A function that gives the best cosine between `query` and an item's vectors."""
    dot: Callable[[Vector], Any]
    try:
        import numpy
    except ModuleNotFoundError:

        def dot(vector: Vector) -> float:
            return float(sum(map(mul, query, vector)))
    else:
        dot = numpy.asarray(query).dot

    def cosine(vector: Vector) -> float:
        if len(vector) != len(query):
            raise ValueError(
                f"An item was embedded with {len(vector)} numbers and the query with {len(query)}. "
                "After changing the embedding model, put every item again."
            )
        return float(dot(vector))

    return lambda vectors: max(map(cosine, vectors))


def tokenize_path(path: str) -> list[str]:
    """The steps of a path such as `a.b`, `a[0]`, `a[*].b`, `*`, `{a,b.c}` or `$`."""
    return re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^.\[{]+", path)


def get_text_at_path(obj: Any, path: str | list[str]) -> list[str]:
    """The text of each value at `path` in `obj`. What is not a string or a number is given as JSON."""
    return [
        str(value)
        if isinstance(value, str | int | float)
        else json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
        for value in _follow(obj, tokenize_path(path) if isinstance(path, str) else path)
        if value is not None
    ]


def _follow(value: Any, steps: list[str]) -> Iterator[Any]:
    if not steps:
        yield value
        return
    step, *rest = steps
    found: Any = ()
    if step == "$":
        found = [value]
    elif step.startswith("{"):
        found = (
            part for path in step[1:-1].split(",") for part in _follow(value, tokenize_path(path.strip()))
        )
    elif isinstance(value, Mapping):
        found = value.values() if step == "*" else [value.get(step)]
    elif isinstance(value, list | tuple):
        if step in ("*", "[*]"):
            found = value
        elif re.fullmatch(r"\[-?\d+\]", step) and -len(value) <= int(step[1:-1]) < len(value):
            found = [value[int(step[1:-1])]]
    for part in found:
        yield from _follow(part, rest)
