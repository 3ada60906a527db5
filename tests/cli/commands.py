"""Running `aiograph` as a user does."""

import json
import subprocess
import sys
from pathlib import Path

GRAPHS = Path(__file__).with_name("graphs.py")
ORDER = '{"items": {"desk": 450, "lamp": 80}}'


def graph(name):
    return f"{GRAPHS}:{name}"


class Shell:
    def __init__(self, folder):
        self.folder = folder

    def start(self, *arguments, **streams):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        command = [sys.executable, "-m", "aiograph", *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, encoding="utf-8", **streams)

    def __call__(self, *arguments, code=0, stdin=""):
        with self.start(*arguments) as process:
            try:
                self.out, self.err = process.communicate(stdin, timeout=100)
            finally:
                process.kill()
        assert process.returncode == code, self.err
        return self.out

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options))

    def refused(self, *arguments, code=2):
        self(*arguments, code=code)
        assert "Traceback" not in self.err
        return self.err
