"""Have a model write code, run tests on it, and hand back the failures until they pass.

python -m examples.code_repair "Write add(a, b)." "assert add(1, 2) == 3"

The model's code runs on this machine with your rights. Use a container for a model that you do not trust.
"""

import asyncio
import re
import subprocess
import sys
import tempfile
from typing import TypedDict

from aiograph.graph import END, START, StateGraph
from aiograph.types import RetryPolicy
from examples.model import ask

ATTEMPTS = 4
TEST_SECONDS = 10


class Work(TypedDict, total=False):
    task: str
    tests: str
    code: str
    failure: str
    attempts: int


async def generate(work: Work) -> Work:
    request = f"{work['task']}\n\nIt must pass:\n{work['tests']}"
    if work.get("failure"):
        request += f"\n\nYour last answer was:\n{work['code']}\n\nIt failed with:\n{work['failure']}"
    reply = await ask("Answer with one block of Python code.", request)
    block = re.search(r"```\w*\n(.*?)```", reply, re.DOTALL)
    return {"code": block[1] if block else reply, "attempts": work.get("attempts", 0) + 1}


def test(work: Work) -> Work:
    """A sync node: it runs on a worker thread, so waiting for the process blocks no other run."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-"],
                input=f"{work['code']}\n{work['tests']}",
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=TEST_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return {"failure": f"It did not end within {TEST_SECONDS} seconds."}
    return {"failure": done.stderr[-2000:] or f"Exit code {done.returncode}" if done.returncode else ""}


async def retry_or_end(work: Work) -> str:
    return "generate" if work["failure"] and work["attempts"] < ATTEMPTS else END


builder = StateGraph(Work).add_node(generate, retry_policy=RetryPolicy()).add_node(test)
builder.add_edge(START, "generate").add_edge("generate", "test")
graph = builder.add_conditional_edges("test", retry_or_end, ["generate", END]).compile()

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    result = asyncio.run(graph.ainvoke({"task": sys.argv[1], "tests": sys.argv[2]}))
    if result["failure"]:
        sys.exit(f"Still failing after {ATTEMPTS} attempts:\n{result['failure']}")
    print(result["code"])
