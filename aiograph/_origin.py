"""Where this copy of aiograph was installed from, and so how to add an extra to it.

The name alone is never enough: on PyPI it belongs to another package.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from importlib import metadata
from urllib.parse import urlsplit
from urllib.request import url2pathname


def how_to_install(extra: str) -> str:
    """A sentence that ends in the command which adds `extra` to this environment."""
    origin, installer = json.loads(_record("direct_url.json") or "{}"), _record("INSTALLER")

    def install(what: str) -> str:
        python = _quoted(sys.executable)
        if installer == "uv":  # Its environments have no pip.
            return f"uv pip install {what} --python {python}"
        return f"{python} -m pip install {what}"

    url = origin.get("url", "")
    path = url2pathname(urlsplit(url).path) if url.startswith("file:") else None
    here = f'".[{extra}]"'
    if not url or (path is not None and not os.path.exists(path)):
        return f"In a checkout of aiograph, run: {install(here)}"
    if path is not None and origin.get("dir_info", {}).get("editable"):
        return f"Run: cd {_quoted(path)} && {install('-e ' + here)}"
    if vcs := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # An older pip wants a host here.
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if folder := origin.get("subdirectory"):
        url += f"#subdirectory={folder}"
    return "Run: " + install(_quoted(f"aiograph[{extra}] @ {url}"))


def _record(name: str) -> str:
    """One of the files that an installer leaves beside a package."""
    try:
        return (metadata.distribution("aiograph").read_text(name) or "").strip()
    except metadata.PackageNotFoundError:
        return ""


def _quoted(word: str) -> str:
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)
