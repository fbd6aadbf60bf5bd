"""Working out which tokens may come next, off the engine's thread."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from plancha.errors import first_line

logger = logging.getLogger(__name__)


class Constraint(Protocol):
    """A rule on which tokens may come next."""

    @property
    def failure(self) -> str | None: ...

    @property
    def forced(self) -> Sequence[int]:
        """The tokens that must come next, as of the last call of `allowed`."""

    def copy(self) -> "Constraint": ...

    def allowed(self) -> bytes: ...

    def accept(self, token: int) -> None: ...


class Masks:
    """One sequence's constraint. A request's sequences share a thread, so none waits for another's.

    A constraint that fails allows no token, which ends its sequence with an error.
    """

    def __init__(
        self, start: Constraint, first: Future[bytes], thread: ThreadPoolExecutor, vocab_size: int
    ) -> None:
        self.failure: str | None = None
        self.forced: Sequence[int] = ()  # known once the next mask is
        self._constraint = start.copy()
        self._thread = thread
        self._nothing_bytes = -(-vocab_size // 8)
        self._next: Future[bytes] | None = first
        self._unread: list[int] = []

    @classmethod
    def for_sequences(cls, start: Constraint, count: int, vocab_size: int) -> list["Masks"]:
        first, thread = Future[bytes](), ThreadPoolExecutor(1, "masks")
        first.set_result(start.allowed())
        return [cls(start, first, thread, vocab_size) for _ in range(count)]

    def accept(self, token: int) -> None:
        self._unread.append(token)
        self._next, self.forced = None, ()

    def prefetch(self) -> Future[bytes]:
        if self._next is None:
            self._next = self._thread.submit(self._advance, self._unread)
            self._unread = []
        return self._next

    def allowed(self) -> bytes:
        return self.prefetch().result()

    def after_each(self, guesses: Sequence[int], deadline: float) -> list[bytes]:
        """The masks that would follow the guesses, as far as those are allowed and time lasts."""
        masks = [self.allowed()]

        def explore() -> None:
            constraint = self._constraint.copy()
            for token in guesses:
                is_allowed = not masks[-1] or masks[-1][token // 8] >> token % 8 & 1
                if not is_allowed or time.monotonic() > deadline:
                    break
                constraint.accept(token)
                mask = constraint.allowed()
                if constraint.failure:  # which is reported if the guess proves right
                    break
                masks.append(mask)

        wait([self._thread.submit(explore)], deadline - time.monotonic())
        return masks[1:]

    def close(self) -> None:
        """Let go of the thread and the constraint, as a request may be kept after it ends."""
        if self._next:
            self._next.cancel()
        if thread := vars(self).pop("_thread", None):
            thread.submit(delattr, self, "_constraint")

    def _advance(self, tokens: list[int]) -> bytes:
        try:
            for token in tokens:
                self._constraint.accept(token)
            mask = self._constraint.allowed()
            self.failure, self.forced = self._constraint.failure, self._constraint.forced
        except Exception as error:
            logger.exception("A request's constraint failed")
            self.failure = first_line(error)
        return bytes(self._nothing_bytes) if self.failure else mask
