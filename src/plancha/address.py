"""Where a peer or a worker listens."""

from typing import NamedTuple

from plancha.errors import ModelError, brief


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        host, _, port = str(text).strip().rpartition(":")
        is_port = port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16
        if not (host and is_port) or "/" in host:
            raise ModelError(f"a peer's address must be HOST:PORT, not {brief(text)}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
