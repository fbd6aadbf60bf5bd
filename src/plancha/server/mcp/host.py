"""What all requests for MCP tools share."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from plancha.engine.fairness import is_within_share
from plancha.kv.sequence import Client
from plancha.server.errors import UnavailableError
from plancha.server.mcp.approvals import Approvals
from plancha.server.mcp.servers import Server, Servers
from plancha.server.request_record import current

if TYPE_CHECKING:
    from plancha.server.mcp.connection import Connection

# Each may be a process.
MAX_CONNECTIONS = 32


class McpHost:
    def __init__(self, path: Path) -> None:
        self.servers = Servers(path)
        self.approvals = Approvals()
        self._connections: dict[Connection, Client] = {}
        # Importing the SDK takes a second, which is better spent before any stream can be held up.
        from plancha.server.mcp import connection

        self._open = connection.Connection

    def connect(self, label: str, server: Server, headers: Mapping[str, str]) -> "Connection":
        """A key gets its share of the connections, even if others hold them all."""
        client, holders = current().account.client, list(self._connections.values())
        if len(holders) >= MAX_CONNECTIONS and not is_within_share(
            client, holders.count(client), MAX_CONNECTIONS, holders
        ):
            raise UnavailableError(f"there are already {MAX_CONNECTIONS} links to MCP servers")
        self._connections[link := self._open(label, server, headers)] = client
        link.task.add_done_callback(lambda _: self._connections.pop(link))
        return link

    async def close(self) -> None:
        for each in self._connections:
            each.close()
        await asyncio.gather(*(each.task for each in self._connections), return_exceptions=True)
