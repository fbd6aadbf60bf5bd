"""Approvals that hold for one call, as it was shown, and only once."""

import hmac
import json
import secrets
import time

from plancha.errors import RequestError, brief
from plancha.server.request_record import current

_VALID_SECONDS = 24 * 3600


class Approvals:
    """A request's id signs the call, so a client may keep the history and yet not alter it."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)
        self._spent: dict[str, float] = {}  # each with when it was, the oldest first

    def issue(self, label: str, name: str, arguments: str) -> str:
        return self._signed(
            f"mcpr_{int(time.time()):x}_{secrets.token_hex(6)}", label, name, arguments
        )

    def check(self, id_: str, label: str, name: str, arguments: str) -> None:
        stem = id_.rpartition("_")[0]
        if not (
            id_.isascii() and hmac.compare_digest(id_, self._signed(stem, label, name, arguments))
        ):
            raise RequestError(
                f"the approval request {brief(id_)} was changed, or is not this process's", "input"
            )
        if id_ in self._spent or time.time() - int(stem.split("_")[1], 16) > _VALID_SECONDS:
            raise RequestError(f"the approval {brief(id_)} has been used, or has lapsed", "input")

    def spend(self, id_: str, label: str, name: str, arguments: str) -> None:
        self.check(id_, label, name, arguments)
        now = self._spent[id_] = time.time()
        while self._spent[oldest := next(iter(self._spent))] < now - _VALID_SECONDS:
            del self._spent[oldest]

    def _signed(self, stem: str, *call: str) -> str:
        message = json.dumps([stem, current().account.key.name, *call]).encode()
        return f"{stem}_{hmac.digest(self._secret, message, 'sha256')[:16].hex()}"
