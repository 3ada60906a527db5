import time
import urllib.error
from email.message import Message
from email.utils import formatdate

import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
from langchain_core import exceptions
from langgraph.types import RetryPolicy

from aiograph._retryable import is_retryable, retry_after
from tests.llm_server import Model, Raw

URL = "http://example.invalid/"


def errors(status, headers=()):
    headers = dict(headers)
    for client in (httpx, httpx2):
        request = client.Request("GET", URL)
        response = client.Response(status, headers=headers, request=request)
        yield client.HTTPStatusError("no", request=request, response=response)
    yield openai.APIStatusError("no", response=response, body=None)
    yield anthropic.APIStatusError("no", response=response, body=None)
    plain = requests.Response()
    plain.status_code = status
    plain.headers.update(headers)
    yield requests.HTTPError(response=plain)
    message = Message()
    for name, value in headers.items():
        message[name] = value
    yield urllib.error.HTTPError(URL, status, "no", message, None)
    aiohttp_error = type("ClientResponseError", (Exception,), {"__module__": "aiohttp.client_exceptions"})()
    aiohttp_error.status, aiohttp_error.headers = status, headers
    yield aiohttp_error


@pytest.mark.parametrize("status", [400, 401, 404, 408, 422, 429, 500, 503, 529])
def test_status_decides(status):
    assert {is_retryable(error) for error in errors(status)} == {status in (408, 429) or status >= 500}


@pytest.mark.parametrize(
    "kind", [Exception, ValueError, KeyError, TypeError, OSError, ConnectionError, TimeoutError, RuntimeError]
)
def test_builtin_errors_as_in_langgraph(kind):
    assert is_retryable(kind()) == RetryPolicy().retry_on(kind())


def test_lost_connections_are_retried():
    assert is_retryable(requests.ConnectionError())
    assert is_retryable(httpx.ReadTimeout("slow"))
    assert is_retryable(urllib.error.URLError(ConnectionRefusedError()))
    assert not is_retryable(urllib.error.URLError("unknown url type"))


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "inf"}, None),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
    ],
)
def test_retry_after(headers, seconds):
    assert {retry_after(error) for error in errors(429, headers)} == {seconds}


def test_retry_after_a_date(monkeypatch):
    [error, *_] = errors(429, {"Retry-After": formatdate(1030, usegmt=True)})
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    assert retry_after(error) == 30
    assert retry_after(ValueError()) is None


def test_langchains_own_verdict_is_obeyed():
    class ServerError(exceptions.ModelAPIError, ValueError):
        pass

    assert is_retryable(ServerError("down"))
    assert not is_retryable(exceptions.ModelError("refused"))


@pytest.mark.parametrize(("status", "verdict"), [(500, False), (400, True)])
def test_the_servers_own_verdict_is_obeyed(status, verdict):
    headers = {"x-should-retry": str(verdict).lower()}
    assert {is_retryable(error) for error in errors(status, headers)} == {verdict}


@pytest.mark.parametrize(("kind", "verdict"), [("overloaded_error", True), ("invalid_request_error", False)])
def test_an_error_in_mid_stream_is_judged_by_its_type(kind, verdict):
    events = [{"type": "error", "error": {"type": kind, "message": "no"}}]
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(
            Model(Raw(events)).anthropic().messages.create(model="m", messages=[], max_tokens=1, stream=True)
        )
    assert is_retryable(raised.value) == verdict
