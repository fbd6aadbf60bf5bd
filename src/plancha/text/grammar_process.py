"""The program that runs llguidance for `text/grammar.py`.

A few hundred bytes of grammar can take minutes or overflow the stack, and a thread can neither be
stopped nor crash alone. So this indexes the vocabulary once, and forks a matcher for each request,
which the system ends if it goes over its limits. Each exits when its socket closes.
"""

import json
import math
import os
import resource
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from plancha.errors import first_line
from plancha.text.grammar_source import write_source

# Rules that refer to each other take about 10 KB of stack each.
_STACK_BYTES = 64 << 20
# So that the kernels' threads go first.
_NICENESS = 10
# No draft is longer.
_MAX_FORCED = 64


def main() -> None:
    # A signal to the whole group is for the server, which may still have requests to finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    link = socket.socket(fileno=sys.stdin.fileno())
    with Connection(os.dup(link.fileno())) as opening:
        size, end_tokens = json.loads(opening.recv_bytes())
        tokenizer = LLTokenizer(opening.recv_bytes().decode(), size, end_tokens)
        special = list(filter(tokenizer.is_special_token, range(size)))
        opening.send_bytes(json.dumps(special).encode())
    while descriptors := socket.recv_fds(link, 1, 1)[1]:
        if os.fork() == 0:
            try:
                link.close()
                _serve(Connection(descriptors[0]), tokenizer)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _serve(link: Connection, tokenizer: LLTokenizer) -> None:
    """Answer one request's calls. Each reply starts with what went wrong, if anything did."""
    os.nice(_NICENESS)
    spec, limits = json.loads(link.recv_bytes())
    memory = _mapped_bytes() + limits["bytes"]
    _limit(limits["compile_seconds"], memory)
    try:
        matchers = {0: _compile(spec, tokenizer)}
    except Exception as error:  # the converters of grammars raise several kinds
        return link.send_bytes(first_line(error).encode(errors="replace"))
    link.send_bytes(b"")
    deadline = math.inf  # in CPU time; each mask puts it off, as in a token bucket
    while True:
        *changes, asked = json.loads(link.recv_bytes())
        now = time.process_time()
        deadline = min(deadline + limits["mask_seconds"], now + limits["seconds"])
        _limit(deadline - now, memory + len(matchers) * limits["matcher_bytes"])
        for change in changes:
            match change:
                case ["copy", number, source]:
                    matchers[number] = matchers[source].deep_copy()
                case ["accept", number, token]:
                    matchers[number].consume_token(token)
                case ["drop", number]:
                    del matchers[number]
        matcher = matchers[asked]
        mask, forced = matcher.compute_bitmask(), matcher.compute_ff_tokens()[:_MAX_FORCED]
        failure = matcher.get_error().partition("\n")[0]
        link.send_bytes(json.dumps([failure, forced]).encode() + b"\n" + mask)


def _compile(spec: dict[str, Any], tokenizer: LLTokenizer) -> LLMatcher:
    def is_special(marker: str) -> bool:
        tokens = tokenizer.tokenize_str(marker, parse_special=True)
        return len(tokens) == 1 and tokenizer.is_special_token(tokens[0])

    source, limits = write_source(spec, is_special), LLParserLimits(verbose_errors=False)
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


def _limit(seconds: float, memory: int) -> None:
    # Nothing handles the timer's signal, so it ends the process. At zero it would be off.
    signal.setitimer(signal.ITIMER_PROF, max(seconds, 1e-6))
    if sys.platform == "linux":  # macOS enforces neither on a running process
        for kind, soft in ((resource.RLIMIT_STACK, _STACK_BYTES), (resource.RLIMIT_AS, memory)):
            _, hard = resource.getrlimit(kind)
            soft = soft if hard == resource.RLIM_INFINITY else min(soft, hard)
            resource.setrlimit(kind, (soft, hard))


def _mapped_bytes() -> int:
    pages = Path("/proc/self/statm").read_text().split()[0] if sys.platform == "linux" else 0
    return int(pages) * resource.getpagesize()


if __name__ == "__main__":
    main()
