"""Runs a target's cases, each in a forked process with capped memory and time.

It imports no PyTorch, so that forks are quick. It prints each failure, and then the counts as JSON.
"""

import faulthandler
import itertools
import json
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil

from plancha import PlanchaError
from tests.fuzz.file_targets import Adapters, Calibrations, Files, Pages, Schedules
from tests.fuzz.peer_targets import PeerQueries, PeerReplies

TARGETS = {
    "gguf": Files,
    "safetensors": Files,
    "prequantised": Files,
    "adapters": Adapters,
    "calibrations": Calibrations,
    "schedules": Schedules,
    "pages": Pages,
    "peer_replies": PeerReplies,
    "peer_queries": PeerQueries,
}

MAX_ADDED_BYTES = 300 << 20
MAX_CPU_SECONDS = 5
MAX_SECONDS = 120

_WORKED, _FAILED, _REFUSED = 0, 1, 64


def run_case(target, seed):
    """Returns the status for the forked process to exit with."""
    room = psutil.Process().memory_info().vms + MAX_ADDED_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    for limit in (signal.SIGXCPU, signal.SIGALRM):
        faulthandler.register(limit, chain=True)
    signal.alarm(MAX_SECONDS)
    threading.excepthook = lambda arguments: os._exit(_report(arguments.exc_value))
    try:
        target.run(random.Random(seed))
    except PlanchaError as error:
        is_clear = str(error).isprintable() and len(str(error)) < 1000
        is_capped = isinstance(error.__cause__, MemoryError)
        return _REFUSED if is_clear and not is_capped else _report(error)
    except BaseException as error:  # a panic in Rust is no Exception
        return _report(error)
    return _WORKED


def _report(error):
    traceback.print_exception(error)
    return _FAILED


def outcome(target, seed):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        if not (child := os.fork()):
            os.chdir(folder)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
            os._exit(run_case(target, seed))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status in (_WORKED, _REFUSED):
            return "worked" if status == _WORKED else "refused"
        log.seek(0)
        print(f"FUZZ_SEED={seed} ended with status {status}", log.read().decode(errors="replace"))
    return "failed"


def main(name, model, samples, first_seed, cases, seconds):
    sys.stdout.reconfigure(line_buffering=True)
    logging.disable(logging.WARNING)
    os.chdir(Path(samples).parent)
    target = TARGETS[name](Path(model), Path(samples))
    counts, end = Counter(), time.monotonic() + float(seconds)
    for seed in itertools.count(int(first_seed)):
        if counts.total() >= int(cases) and time.monotonic() >= end:
            break
        counts[outcome(target, seed)] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
