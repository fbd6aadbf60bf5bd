"""The operator's list of MCP servers. No request can name an address or a command of its own."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from plancha.errors import PlanchaError, RequestError, brief, first_line
from plancha.server.errors import openai_error
from plancha.server.request_record import current
from plancha.weights.settings import parse_settings


class Server(BaseModel):
    # A restriction that is misspelt must not be passed over.
    model_config = ConfigDict(extra="forbid", frozen=True)

    type: Literal["stdio", "http", "streamable-http"] | None = None  # other programs' files have it
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = Field(None, pattern=r"^https?://")
    headers: dict[str, str] = {}
    allowed_tools: list[str] | None = None
    auto_approve: bool | list[str] = False
    keys: list[str] | None = None
    timeout: float = Field(60, gt=0, le=86_400)

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("a server needs either a command or a url")
        return self

    def allows(self, tool: str) -> bool:
        return self.allowed_tools is None or tool in self.allowed_tools

    def needs_approval(self, tool: str) -> bool:
        waived = self.auto_approve
        return tool not in waived if isinstance(waived, Collection) else not waived


class _File(BaseModel):
    mcpServers: dict[Annotated[str, Field(pattern=r"^[\w-]{1,48}$")], Server]


class Servers:
    def __init__(self, path: Path) -> None:
        if not find_spec("mcp"):
            raise PlanchaError("MCP needs an extra: pip install 'plancha[mcp]'")
        try:
            values = parse_settings(str(path), path.read_bytes()).values
            self._servers = _File.model_validate(values).mcpServers
        except OSError as error:
            raise PlanchaError(f"cannot read the MCP servers: {first_line(error)}") from error
        except ValidationError as error:
            raise PlanchaError(f"{path}: {openai_error(error)[1]['error']['message']}") from error

    def permitted(self) -> dict[str, Server]:
        """Those that the current request's key may use, by label."""
        name = current().account.key.name
        return {
            label: each
            for label, each in self._servers.items()
            if each.keys is None or name in each.keys
        }

    def find(self, label: str, url: str | None) -> tuple[str, Server]:
        """With the operator's own label for it."""
        servers = self.permitted()
        # Of two with one URL, the one with this label comes first.
        for own in sorted(servers, key=lambda each: each != label):
            if servers[own].url == url if url else own == label:
                return own, servers[own]
        what = "has that URL" if url else f"is called {brief(label)}"
        raise RequestError(
            f"no MCP server of this one's {what}; it has {', '.join(servers) or 'none'}", "tools"
        )
