"""The simulator takes over the standard library, so it runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def simulate(*arguments, prelude=""):
    code = f"from tests.simulation import machine\n{prelude}\nimport tests.simulation.__main__"
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("first", [0, 1000])
def test_fixed_seeds_break_no_rule(first):
    ended = simulate("--first", first, "--seeds", 1000)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_a_seed_does_the_same_whatever_ran_before_it():
    early, late = (
        [line for line in simulate("--digests", *seeds).stdout.splitlines() if line.startswith("digest")]
        for seeds in (("--seeds", 100), ("--first", 40, "--seeds", 60))
    )
    assert len(late) == 60
    assert early[40:] == late


# A public function is swapped for a faulty one before the simulator imports it.
FRESH_KEYS = """
machine.install()
machine.install = lambda: None
import os, aiograph.config
aiograph.config.get_idempotency_key = lambda: os.urandom(8).hex()
"""


def test_a_fault_is_found_and_shrunk():
    found = simulate("--seeds", 10, prelude=FRESH_KEYS)
    assert found.returncode == 1
    seed, rule, _ = found.stdout.removeprefix("seed ").split(": ", 2)
    assert rule == "same-key"
    scenario = simulate("--shrink", seed, prelude=FRESH_KEYS).stdout.partition("  0.000000")[0]
    assert (scenario.count("Node("), scenario.count("Operation(")) == (1, 1)
