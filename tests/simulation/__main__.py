"""Runs the simulator. docs/simulator.md explains it."""

# ruff: noqa: E402

from tests.simulation import machine

machine.install()

import argparse
import gc
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from zlib import crc32

from tests.simulation.generate import generate
from tests.simulation.life import play
from tests.simulation.shrink import shrink, source_of, without

_SHARE = 1000
"""The most seeds for one process. Threads that are torn down leave objects behind, which slow it."""


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, default=1000, metavar="COUNT", help="how many seeds to run (default: 1000)")
    add("--first", type=int, default=0, metavar="SEED", help="the seed to begin with (default: 0)")
    add("--jobs", type=int, default=1, metavar="COUNT", help="how many processes share the seeds")
    add("--replay", type=int, metavar="SEED", help="run one seed, and print all that happens")
    add("--shrink", type=int, metavar="SEED", help="make a failing seed's scenario small, then replay that")
    add("--ignore", nargs="+", default=[], metavar="RULE", help="look past these rules, to find other faults")
    add("--without", nargs="+", default=[], metavar="NAME", help="leave out these operations, faults or acts")
    add("--only", nargs="+", default=[], metavar="TEXT", help="run only scenarios with all of these words")
    add("--digests", action="store_true", help="print a digest of each seed's events, to compare two runs")
    options = parser.parse_args()
    if options.jobs > 1 or options.seeds > _SHARE:
        return share_out(options)
    logging.disable()
    warnings.simplefilter("ignore")
    sys.unraisablehook = lambda _: None  # The threads that are left at the end of a seed are torn down.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:

        def run(scenario, trace=None):
            say = trace and (lambda line: trace(line.replace(folder, "")))  # Its name differs in a replay.
            return play(scenario, folder, options.ignore, say)

        gc.freeze()  # Collections then skip all that the imports made.
        if options.replay is None and options.shrink is None:
            return sweep(options, run)
        scenario = scenario_of(options, options.shrink if options.replay is None else options.replay)
        if options.shrink is not None and (first := run(scenario)):
            scenario = shrink(scenario, lambda smaller: getattr(run(smaller), "rule", None) == first.rule)
        print(source_of(scenario))
        if violation := run(scenario, print):
            if violation.__cause__:
                traceback.print_exception(violation.__cause__, file=sys.stdout)
            print(violation)
        return violation is not None


def scenario_of(options, seed):
    return without(generate(seed), options.without) if options.without else generate(seed)


def sweep(options, run):
    broken, started = Counter(), time.process_time()
    for seed in range(options.first, options.first + options.seeds):
        scenario, events = scenario_of(options, seed), []
        if not all(text in source_of(scenario) for text in options.only):
            continue
        if violation := run(scenario, events.append if options.digests else None):
            broken[violation.rule] += 1
            print(f"seed {seed}: {violation}"[:300], flush=True)
        if options.digests:
            print(f"digest {seed}: {crc32(repr(events).encode()):08x}")
    each = (time.process_time() - started) / max(options.seeds, 1) * 1000
    print(
        f"{options.seeds} seeds from {options.first}, {each:.1f} ms each: {dict(broken) or 'no rule broken'}"
    )
    return bool(broken)


def share_out(options):
    size, end = min(_SHARE, -(-options.seeds // options.jobs)), options.first + options.seeds
    command = [sys.executable, "-m", "tests.simulation", *sys.argv[1:], "--jobs=1"]
    shares = [[f"--first={at}", f"--seeds={min(size, end - at)}"] for at in range(options.first, end, size)]
    failed = False
    for at in range(0, len(shares), options.jobs):
        for job in [subprocess.Popen(command + share) for share in shares[at : at + options.jobs]]:
            failed |= job.wait() != 0
    return failed


failed = main()
sys.stdout.flush()
os._exit(failed)  # Exit hooks would wait for threads, and the machine runs none outside a seed.
