"""The JavaScript clients, in the versions that examples/chat_ui locks."""

import shutil
import subprocess
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest

from tests.browser import browser, page  # noqa: F401
from tests.llm_server import URL, Model
from tests.postgres_server import missing
from tests.server.running import GRAPHS, Process
from tests.support import ROOT


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A built copy of the example, with the tests' own scripts beside it."""
    if shutil.which("npm") is None:
        missing("Node.js (the packages nodejs and npm)")
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "examples/chat_ui", folder, dirs_exist_ok=True, ignore=lambda *_: ["node_modules"])
    for script in Path(__file__).parent.glob("*.*js*"):
        shutil.copy(script, folder)
    run = partial(subprocess.run, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=300)
    run(["npm", "ci", "--ignore-scripts", "--prefer-offline", "--no-audit"])
    run(["npm", "run", "build", "--", "hooks.jsx"])
    (folder / "hooks.html").write_text((folder / "index.html").read_text().replace("main.js", "hooks.js"))
    return folder


class Pausing(Model):
    """It breaks off a reply to "slowly ..." after its first token, until `go_on` is set."""

    def __init__(self):
        super().__init__(rule=self.reply)
        self.go_on = threading.Event()

    def reply(self, messages):
        last = messages[-1]
        if last["role"] == "tool":
            return f"The tool said: {last['content']}"
        if "weekday" in last["content"]:
            return [("weekday", {"day": "2030-05-01"})]
        if "note" in last["content"]:
            return [("save_note", {"text": "milk"})]
        times = sum(request["messages"] == messages for request in self.requests)
        return f"Re: {last['content']} ({times})"


def _handler(model):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["content-length"]))
            response = model.answer(httpx2.Request("POST", URL + self.path, content=content))
            is_slow = "slowly" in model.requests[-1]["messages"][-1]["content"]
            with suppress(ConnectionError):  # The run was stopped.
                self.send_response(response.status_code)
                self.send_header("content-type", response.headers["content-type"])
                self.end_headers()
                for number, event in enumerate(response.content.split(b"\n\n")):
                    if is_slow and number == 2:
                        model.go_on.wait(60)
                    self.wfile.write(event + b"\n\n")

        def log_message(self, *_):
            pass

    return Handler


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def world(site, tmp_path_factory):
    """The server, the model, and the address of the pages."""
    model, folder = Pausing(), tmp_path_factory.mktemp("server")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _handler(model)) as models,
        ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=site)) as files,
        pytest.MonkeyPatch.context() as patch,
    ):
        for each in (models, files):
            threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
        patch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{models.server_port}/v1")
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("MODEL", "m")
        others = [f"{GRAPHS}:{name}" for name in ("steps", "nested", "typed", "broken")]
        try:
            with Process(folder, targets=[f"{ROOT}/examples/chat_ui/agent.py:chat", *others]) as server:
                server.model, server.pages = model, f"http://127.0.0.1:{files.server_port}/"
                yield server
                model.go_on.set()
        finally:
            models.shutdown()
            files.shutdown()
