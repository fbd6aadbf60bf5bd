"""Letting long work on a thread give way to others, and stop once nobody wants its result."""

from collections.abc import Callable
from contextvars import ContextVar

# Set by whoever runs the work. It may wait, or raise to end the work.
on_checkpoint: ContextVar[Callable[[], None]] = ContextVar("on_checkpoint", default=lambda: None)


def checkpoint() -> None:
    """Call this between the parts of anything whose length a request decides."""
    on_checkpoint.get()()
