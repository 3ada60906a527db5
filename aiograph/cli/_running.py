"""One run at the command line: shown as it goes, asking its questions, and printing its result."""

from __future__ import annotations

import asyncio
import shlex
import sys
from collections.abc import Sequence
from contextlib import aclosing, redirect_stdout
from typing import Any

from aiograph._facade import RETRY, GraphCall, is_for_a_person, merge_configs, with_interrupts
from aiograph.cli._exits import CommandError, Exit
from aiograph.cli._loading import Graph
from aiograph.cli._printing import brief, explain, lines, print_json, print_state, tell, users_frames, whole
from aiograph.cli._values import read_answer
from aiograph.errors import BudgetExceededError, InvalidUpdateError, is_invalid_resume
from aiograph.graph._shapes import printable
from aiograph.limits import Budget
from aiograph.types import Command, Interrupt, Wait


def new_runner() -> asyncio.Runner:
    """A loop for one command: uvloop, except on Windows, which it does not support."""
    if sys.platform == "win32":
        return asyncio.Runner()
    import uvloop

    return asyncio.Runner(loop_factory=uvloop.new_event_loop)


class _Transcript:
    """A line for each task that finishes, and the tokens of models as they come."""

    def __init__(self) -> None:
        self._speaker: str | None = None

    def add(self, ns: Sequence[str], mode: str, data: Any) -> None:
        outer = [part.rpartition(":")[0] or part for part in ns]
        if mode == "messages":
            self._token(outer, *data)
            return
        for node, update in data.items():
            if node not in ("__interrupt__", "__metadata__"):
                self.end_line()
                wrote = "" if update is None else f"  {brief(update)}"
                tell(printable(f"{' > '.join((*outer, node))}{wrote}"))

    def _token(self, outer: list[str], message: Any, metadata: dict[str, Any]) -> None:
        fields = message if isinstance(message, dict) else getattr(message, "__dict__", {"content": message})
        content = "[trying again]" if RETRY in metadata else fields.get("content")
        if isinstance(content, list):
            content = "".join(c.get("text", "") if isinstance(c, dict) else str(c) for c in content)
        if not content or (fields.get("role") or fields.get("type")) in ("user", "human", "system", "tool"):
            return
        if self._speaker != metadata.get("langgraph_checkpoint_ns", ""):
            self.end_line()
            self._speaker = metadata.get("langgraph_checkpoint_ns", "")
            sys.stderr.write(printable(" > ".join((*outer, metadata.get("langgraph_node", "")))) + ": ")
        sys.stderr.write(lines(str(content)))
        sys.stderr.flush()

    def end_line(self) -> None:
        if self._speaker is not None:
            self._speaker = None
            tell("")


async def _show(call: GraphCall, input: Any) -> None:
    transcript = _Transcript()
    stream = call.stream(input, ["updates", "messages"], subgraphs=True)
    try:
        async with aclosing(stream):
            async for chunk in stream:
                transcript.add(*chunk)
    finally:
        transcript.end_line()


def _text(question: Interrupt[Any]) -> str:
    text = question.value if isinstance(question.value, str) else whole(question.value)
    if not isinstance(question, Wait):
        return text
    text = {"question": text, "pause": "a pause", "event": f"the event {text!r}"}[question.kind]
    return f"{text} (until {question.deadline:%Y-%m-%d %H:%M:%S} UTC)" if question.deadline else text


def _ask(questions: Sequence[Interrupt[Any]]) -> Command[Any] | None:
    """The answers, up to the first that the person does not give."""
    answers = {}
    for question in questions if sys.stdin.isatty() and sys.stderr.isatty() else ():
        tell(f"? {_text(question)}")
        if question.response_schema:
            tell(f"  The answer is JSON that fits {whole(question.response_schema)}")
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline().strip()):
            break
        answers[question.id] = read_answer(line)
    return Command(resume=answers) if answers else None


def _is_bad_input(error: Exception, input: Any, call: GraphCall) -> bool:
    is_new = input is not None and not isinstance(input, Command) and not call.took_input
    return is_new and isinstance(error, ValueError | InvalidUpdateError) and users_frames(error) is None


def spent(error: BudgetExceededError) -> str:
    return f"The budget of {error.amount:,.10g} {error.key} is spent. Finished work is stored."


def run_to_end(
    graph: Graph,
    input: Any,
    config: Any,
    context: Any,
    *,
    budget: Budget | None,
    resume: str,
    progress: bool,
    json: bool,
) -> Exit:
    """`resume` is the command that continues the thread."""
    later = merge_configs(config)
    later["configurable"].update(checkpoint_id=None, checkpoint_ns="")
    is_first = True
    with new_runner() as runner, redirect_stdout(sys.stderr):  # What nodes print is not the result.
        while True:
            options = {"context": context, "on_busy": "reject", "progress": progress, "budget": budget}
            call = GraphCall(graph, config, options)
            try:
                runner.run(call.invoke(input) if progress else _show(call, input))
                is_paused, questions = call.status == "paused", call.interrupts
            except KeyboardInterrupt:
                raise CommandError(f"Stopped. Go on with: {resume}", Exit.INTERRUPTED) from None
            except BudgetExceededError as error:
                raise CommandError(f"{spent(error)} Go on with: {resume}", Exit.PAUSED) from None
            except Exception as error:
                if _is_bad_input(error, input, call):
                    raise CommandError(f"--input does not fit the graph: {error}") from None
                if is_first or not is_invalid_resume(error):
                    raise explain(error, f"Finished steps are kept. Go on with: {resume}") from None
                tell(f"The answer does not fit: {error}")
                is_paused, questions = True, runner.run(graph.aget_state(later)).interrupts
            if (input := _ask([*filter(is_for_a_person, questions)])) is None:
                break
            config, is_first = later, False
    if json:
        print_json(with_interrupts(call.output(), questions))
    else:
        print_state(call.output())
    if not is_paused:
        return Exit.OK
    sys.stdout.flush()
    for question in questions:
        tell(f"{'Question' if is_for_a_person(question) else 'Wait'} {question.id}: {_text(question)}")
    count = sum(map(is_for_a_person, questions))
    answer = {0: "", 1: " --answer ANSWER"}.get(count, " --question ID --answer ANSWER")
    tell(f"Paused. Go on with: {resume}{answer}")
    return Exit.PAUSED


def resume_command(
    graph: str, thread: str, db: str | None, context: str | None, config: str | None, compat: bool
) -> str:
    """What may hold a secret is left for the user to fill in."""
    words = ["aiograph", "resume", graph, thread]
    words += [] if db is None else ["--db", "URL" if "://" in db else db]
    words += [] if context is None else ["--context", "CONTEXT"]
    words += [] if config is None else ["--config", "CONFIG"]
    return shlex.join([*words, *(["--compat"] if compat else [])])
