"""What is known of the request in hand: whose it is, what it used, and how it ended."""

import time
import uuid
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.exceptions import HTTPException

from plancha.errors import PlanchaError, PromptTooLongError
from plancha.server.accounts import Account, Usage
from plancha.server.errors import RateLimitError, ToolServerError, UnavailableError, openai_error

# Their messages never quote a prompt. Others may, so only the field to blame is told.
_TOLD_IN_FULL = (
    HTTPException,
    PromptTooLongError,
    RateLimitError,
    ToolServerError,
    UnavailableError,
)
CLIENT_LEFT = 499  # as in nginx


class Phases(NamedTuple):
    """By time.monotonic. With several choices, the earliest beginnings and the latest end."""

    queued: float
    started: float | None
    first_token: float | None
    last_token: float | None


@dataclass(eq=False)
class RequestRecord:
    method: str = ""
    path: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived: float = field(default_factory=time.monotonic)
    account: Account = field(default_factory=Account)
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    phases: Phases | None = None  # if it reached an engine
    sequences: int = 0
    preemptions: int = 0
    status: int = CLIENT_LEFT
    reason: str | None = None  # why it failed
    is_complete: bool = False  # whether its reply has been sent whole
    ran_out: bool = False  # whether a choice ended at its limit of tokens

    def begin(self) -> "RequestRecord":
        """Make it the current one, for the rest of this task and for its helpers."""
        _current.set(self)
        return self

    @property
    def outcome(self) -> str:
        if self.status == CLIENT_LEFT or not (self.reason or self.is_complete):
            return "aborted"
        if self.reason:
            return "error" if self.status in (200, 500) else "refused"
        return "length" if self.ran_out else "ok"

    def fail(self, error: Exception) -> None:
        status, body = openai_error(error)
        if self.status == CLIENT_LEFT:  # or else its stream has begun
            self.status = status
        if isinstance(error, _TOLD_IN_FULL) or type(error) is PlanchaError:
            self.reason = body["error"]["message"]
        elif status == 500:
            self.reason = type(error).__name__
        elif status != CLIENT_LEFT:
            what = body["error"]["param"] or "request"
            self.reason = f"{'unknown' if status == 404 else 'invalid'} {what}"


_current: ContextVar[RequestRecord] = ContextVar("request")


def current() -> RequestRecord:
    return _current.get(None) or RequestRecord()
