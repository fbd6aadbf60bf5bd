"""Constrained decoding: by a JSON schema, a regular expression, a choice, a grammar or tools.

The masks are worked out by `text/grammar_process.py`, in a process for each request.
"""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

from plancha.engine.params import StructuredOutputsParams
from plancha.errors import PlanchaError, RequestError, first_line
from plancha.text.argument_grammar import Notation
from plancha.text.dialects import MARKER
from plancha.text.reply_grammar import ReplyGrammar
from plancha.text.tokenizer import Tokenizer
from plancha.text.tools import ReplyForm

MAX_GRAMMAR_CHARACTERS = 256 << 10
# Of CPU time: to compile a grammar, and again for its masks to fall behind their own allowance.
MAX_GRAMMAR_SECONDS = 0.5
# A mask may walk the whole vocabulary, so its allowance grows past this for larger ones.
MASK_SECONDS, _MASK_TOKENS = 0.01, 50_000
MAX_GRAMMAR_BYTES, _BYTES_PER_SEQUENCE = 160 << 20, 1 << 20

_TOO_COMPLEX = "it is too complex, as it needs more CPU time or memory than a request may have"


class GrammarCompiler:
    """Compiles requests' grammars. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = vocab_size
        self._end_tokens = sorted(end_tokens)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, params: StructuredOutputsParams | None, form: ReplyForm | None) -> "Grammar":
        if not self._end_tokens:
            raise RequestError("structured outputs need a model with an end token")
        with self._lock:
            self._start()
        spec = self._spec(params, form)
        mask, failure = self._first_mask(spec)
        if failure and (spec["notation"] or not all(is_strict for _, is_strict in spec["tools"])):
            mask, failure = self._first_mask(spec := spec | {"is_retry": True})
        if failure:
            raise _refusal(failure)
        # It has compiled in time once, and a slower second go should not fail it.
        return Grammar(_Matchers(self, spec, slack=2), mask)

    def connect(self, spec: dict[str, Any], slack: float) -> Connection:
        """Start a process for a grammar, with `slack` times the usual time to compile it."""
        ours, theirs = Pipe()
        with self._lock, theirs:
            self._start()
            socket.send_fds(self._link, [b"."], [theirs.fileno()])
        limits = {
            "compile_seconds": slack * MAX_GRAMMAR_SECONDS,
            "seconds": MAX_GRAMMAR_SECONDS,
            "mask_seconds": MASK_SECONDS * max(1, self._size / _MASK_TOKENS),
            "bytes": MAX_GRAMMAR_BYTES,
            "matcher_bytes": _BYTES_PER_SEQUENCE,
        }
        ours.send_bytes(json.dumps([spec, limits]).encode())
        return ours

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._stop()

    def _spec(self, params: StructuredOutputsParams | None, form: ReplyForm | None) -> Any:
        spec: Any = {
            "answer": params and vars(params),
            "reply": None,
            "tools": [],
            "notation": None,
        }
        if form and (form.functions or form.start != "answer"):
            spec["reply"] = ReplyGrammar(form, self._special_id).write(has_answer=bool(params))
            spec["tools"] = [(each.parameters, each.strict) for each in form.functions.values()]
            style = form.dialect.calls
            ids = {marker: self._special_id(marker) for marker in MARKER.findall(style.markup)}
            spec |= {
                "must_call": form.must_call,
                "is_retry": False,
                "notation": Notation.of(style, ids),
            }
        given = [*(spec["answer"] or {}).values(), *(schema for schema, _ in spec["tools"])]
        try:
            texts = [
                each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
                for each in filter(None, given)
            ]
        except (TypeError, ValueError, RecursionError) as error:
            raise _refusal(first_line(error)) from error
        if (size := sum(map(len, texts))) > MAX_GRAMMAR_CHARACTERS:
            raise _refusal(f"it has {size} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
        return spec

    def _first_mask(self, spec: dict[str, Any]) -> tuple[bytes, str | None]:
        """The first token mask and any failure. Its process then ends, so the queue holds none."""
        mask, failure, _ = _Matchers(self, spec, slack=1).mask(0)
        return mask, failure or (None if any(mask) else "nothing can match it")

    def _special_id(self, marker: str) -> int | None:
        token = self._tokenizer.token_id(marker)
        return token if token in self._special_ids else None

    def _start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "plancha.text.grammar_process"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._stop = weakref.finalize(self, _stop, self._link, self._process)
        try:
            with Connection(os.dup(self._link.fileno())) as opening:
                opening.send_bytes(json.dumps([self._size, self._end_tokens]).encode())
                opening.send_bytes(self._tokenizer.to_json().encode())
                self._special_ids = frozenset(json.loads(opening.recv_bytes()))
        except (EOFError, OSError) as error:
            raise PlanchaError(
                "the process for grammars could not index the vocabulary "
                f"(its exit status was {self._process.wait()})"
            ) from error


class _Matchers:
    """One request's llguidance matchers, by number. Number 0 stays at the grammar's start.

    Changes are sent with the next call for a mask. The process lives only while a place does.
    """

    def __init__(self, compiler: GrammarCompiler, spec: dict[str, Any], slack: float) -> None:
        self._connect = partial(compiler.connect, spec, slack)
        self._link: Connection | None = None
        self._changes: list[Any] = []
        self._numbers = itertools.count(1)
        self._live: set[int] = set()

    def copy(self, source: int) -> int:
        self._live.add(number := next(self._numbers))
        self._changes.append(["copy", number, source])
        return number

    def accept(self, number: int, token: int) -> None:
        self._changes.append(["accept", number, token])

    def drop(self, number: int) -> None:
        self._live.remove(number)
        self._changes.append(["drop", number])
        if not self._live:
            self._link, self._changes = None, []

    def mask(self, number: int) -> tuple[bytes, str | None, list[int]]:
        """With any failure, and the tokens that must come next."""
        changes, self._changes = self._changes, []
        is_new = self._link is None
        link = self._link = self._link or self._connect()
        try:
            if is_new and (failure := link.recv_bytes().decode()):
                return b"", failure, []
            link.send_bytes(json.dumps([*changes, number]).encode())
            line, _, mask = link.recv_bytes().partition(b"\n")
        except (EOFError, OSError):
            return b"", _TOO_COMPLEX, []
        failure, forced = json.loads(line)
        return mask, failure or None, forced


class Grammar:
    """One sequence's state in a grammar. Once past the start, all copies belong to one thread."""

    def __init__(self, matchers: _Matchers, first_mask: bytes) -> None:
        self.failure: str | None = None
        self.forced: list[int] = []
        self._matchers = matchers
        self._first_mask = first_mask
        self._number = 0

    def copy(self) -> "Grammar":
        twin = Grammar(self._matchers, self._first_mask)
        if self._number:
            twin._branch(self._number)
        return twin

    def allowed(self) -> bytes:
        if not self._number:
            return self._first_mask
        mask, self.failure, self.forced = self._matchers.mask(self._number)
        # A matcher that has failed allows the end token, which would pass for a finished answer.
        return bytes(len(self._first_mask)) if self.failure else mask

    def accept(self, token: int) -> None:
        if not self._number:
            self._branch(0)
        self._matchers.accept(self._number, token)

    def _branch(self, source: int) -> None:
        self._number = self._matchers.copy(source)
        weakref.finalize(self, self._matchers.drop, self._number)


def _stop(link: socket.socket, process: subprocess.Popen[bytes]) -> None:
    link.close()
    process.kill()
    process.wait()


def _refusal(reason: str) -> RequestError:
    return RequestError(
        f"the output's schema or grammar is refused: {reason}", "structured_outputs"
    )
