"""Who holds a claim, and whether they are still there. A claim is `machine/pid/saver/serial`."""

from __future__ import annotations

import os
import sys
import time
from hashlib import blake2b
from pathlib import Path


def _machine() -> str:
    """The same for two processes only if each can see the other's process id."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        if sys.platform in ("linux", "win32"):
            return os.urandom(6).hex()
        name = os.uname().nodename
    return blake2b(name.encode(), digest_size=6).hexdigest()


_MACHINE = _machine()


def new_owner() -> str:
    return f"{_MACHINE}/{os.getpid()}/{os.urandom(4).hex()}/"


def is_held(claim: str | None, expires_at: float) -> bool:
    """Whether a claim has neither expired nor lost its process."""
    if claim is None or expires_at < time.time():
        return False
    machine, _, rest = claim.partition("/")
    pid = rest.partition("/")[0]
    return machine != _MACHINE or not pid.isdigit() or _is_running(int(pid))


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
