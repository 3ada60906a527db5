"""Who holds a claim, and whether they are still there. A claim is `machine/pid/saver/serial`."""

from __future__ import annotations

import os
import sys
import time
from functools import cache
from hashlib import blake2b
from pathlib import Path

from aiograph.checkpoint.backend import ThreadRow


@cache
def _machine() -> str:
    """The same for two processes only if each can see the other's process id."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        if sys.platform in ("linux", "win32"):
            return os.urandom(6).hex()
        name = os.uname().nodename
    return blake2b(name.encode(), digest_size=6).hexdigest()


def new_owner() -> str:
    return f"{_machine()}/{os.getpid()}/{os.urandom(4).hex()}/"


def is_held(row: ThreadRow) -> bool:
    """Whether the thread's claim has neither expired nor lost its process."""
    if row.claim is None or row.expires_at < time.time():
        return False
    machine, _, rest = row.claim.partition("/")
    pid = rest.partition("/")[0]
    return machine != _machine() or not pid.isdigit() or _is_running(int(pid))


def _is_running(pid: int) -> bool:
    if pid == os.getpid() or sys.platform == "win32":
        return True
    try:
        os.kill(pid, 0)
        # A killed process keeps its id until its parent has waited for it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except ProcessLookupError:
        return False
    except (OSError, IndexError):
        return True
