import json
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.servers import free_port, running, wait_until

SCRIPT = Path(__file__).with_name("harbour.py")
ALLOWED = ["tide", "book", "forge", "hang", "die"]


class Harbour:
    """The test's MCP server, under several labels, and what it has been asked."""

    def __init__(self, folder, url):
        self.url, self.file, self._log = url, str(folder / "mcp.json"), folder / "calls"
        local = {"command": sys.executable, "args": [str(SCRIPT)], "env": {"CALLS": str(self._log)}}
        open_ = {"allowed_tools": ALLOWED, "auto_approve": True}
        servers = {
            "harbour": {
                "url": url,
                "allowed_tools": ALLOWED,
                "auto_approve": ["tide", "forge", "hang"],
            },
            "hasty": {"url": url, "timeout": 3, "headers": {"X-Team": "ours"}} | open_,
            "local": local | open_,
            "missing": {"command": str(folder / "nothing")},
            "private": {"url": url + "?private", "keys": ["boss"]},
        }
        Path(self.file).write_text(json.dumps({"mcpServers": servers}))
        self.forget()

    def forget(self):
        self._log.write_text("")

    @property
    def calls(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    @property
    def names(self):
        return [each["name"] for each in self.calls]


@contextmanager
def harbour(folder):
    def is_up():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/nothing").status_code
        except httpx.TransportError:
            return False

    port = free_port()
    with running(sys.executable, SCRIPT, port, env={"CALLS": str(folder / "calls")}):
        wait_until(is_up)
        yield Harbour(folder, f"http://127.0.0.1:{port}/mcp")
