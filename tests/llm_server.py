"""A scripted model behind the real clients, in this process or on a loopback port."""

import json
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx2
import openai
from langchain_openai import ChatOpenAI

URL = "http://model.invalid/v1"


class Raw:
    """A reply that is sent as it is: a whole body, or a stream's events."""

    def __init__(self, content):
        self.content = content


class Model:
    """Each reply is a text, or a list of (tool, arguments). Like OpenAI, it refuses unanswered tool calls.

    Once `replies` are used up, `rule` makes each from the request's messages.
    """

    def __init__(self, *replies, rule=None):
        self.rule = rule
        self.replies = list(replies)
        self.requests = []

    def http(self, is_async):
        return (httpx2.AsyncClient if is_async else httpx2.Client)(
            transport=httpx2.MockTransport(self.answer)
        )

    def openai(self, is_async=False):
        client = openai.AsyncOpenAI if is_async else openai.OpenAI
        return client(api_key="none", base_url=URL, http_client=self.http(is_async), max_retries=0)

    def anthropic(self, is_async=False):
        client = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return client(api_key="none", base_url=URL, http_client=self.http(is_async), max_retries=0)

    def chat(self, **options):
        clients = {"http_client": self.http(False), "http_async_client": self.http(True)}
        return ChatOpenAI(model="m", api_key="none", base_url=URL, max_retries=0, **clients, **options)

    @contextmanager
    def serving(self):
        """Serve it over HTTP, and give the environment that points a program at it."""
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                content = self.rfile.read(int(self.headers["content-length"]))
                response = model.answer(httpx2.Request("POST", URL + self.path, content=content))
                with suppress(ConnectionError):  # The program was killed.
                    self.send_response(response.status_code)
                    self.send_header("content-type", response.headers["content-type"])
                    self.end_headers()
                    self.wfile.write(response.content)

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            url = f"http://127.0.0.1:{server.server_port}/v1"
            try:
                yield {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "MODEL": "m"}
            finally:
                server.shutdown()

    def answer(self, request):
        body = json.loads(request.content)
        self.requests.append(body)
        owed = set()
        for message in [*body["messages"], {"role": "end"}]:
            if message["role"] == "tool":
                owed.remove(message["tool_call_id"])
            elif owed:
                return httpx2.Response(400, json={"error": {"message": f"Unanswered tool calls: {owed}"}})
            else:
                owed = {call["id"] for call in message.get("tool_calls", ())}
        reply = self.replies.pop(0) if self.replies or not self.rule else self.rule(body["messages"])
        if isinstance(reply, Raw):
            whole = events = reply.content
        else:
            words = [reply[:2], reply[2:]] if isinstance(reply, str) else []
            calls = [] if words else [(f"call{len(self.requests)}_{n}", *c) for n, c in enumerate(reply)]
            whole, events = (_anthropic if request.url.path.endswith("messages") else _openai)(words, calls)
        if not body.get("stream"):
            return httpx2.Response(200, json=whole)
        named = [(f"event: {event['type']}\n" if "type" in event else "", event) for event in events]
        text = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in named)
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})


def _openai(words, calls):
    head = {"id": f"reply-{uuid.uuid4()}", "created": 0, "model": "m"}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    made = [
        {"id": id, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for id, n, a in calls
    ]
    message = {"role": "assistant", "content": "".join(words) or None, "tool_calls": made or None}
    deltas = [{"role": "assistant"}, *({"content": word} for word in words)]
    for index, call in enumerate(made):
        name, arguments = call["function"].values()
        deltas.append(
            {"tool_calls": [{**call, "index": index, "function": {"name": name, "arguments": "{"}}]}
        )
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": arguments[1:]}}]})
    chunk = {**head, "object": "chat.completion.chunk"}
    events = [{**chunk, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, [*events, {**chunk, "choices": [], "usage": usage}]


def _anthropic(words, calls):
    head = {"id": "reply", "type": "message", "role": "assistant", "model": "m"}
    blocks = [{"type": "text", "text": "".join(words)}] if words else []
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls]
    start = {**head, "content": [], "usage": {"input_tokens": 7, "output_tokens": 1}}
    events = [{"type": "message_start", "message": start}]
    for index, block in enumerate(blocks):
        if words:
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in words]
        else:
            empty, deltas = (
                {"input": {}},
                [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
            )
        events.append({"type": "content_block_start", "index": index, "content_block": {**block, **empty}})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append(
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}}
    )
    whole = {**head, "content": blocks, "usage": {"input_tokens": 7, "output_tokens": 3}}
    return whole, [*events, {"type": "message_stop"}]
