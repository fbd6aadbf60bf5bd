"""Passing a server's listening sockets to its successor, over a Unix socket.

Both then share one queue of connections, so none is dropped, as some would be with SO_REUSEPORT.

    old to new: a greeting, with the sockets
    new to old: "loaded", once it could serve
    old to new: its stored responses, a line of JSON each, and an empty line
    new to old: "serving"
    old to new: the responses that it stores while it finishes its requests

If the new one ends before "serving", the old one carries on.
"""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plancha.errors import PlanchaError, first_line
from plancha.server.response_store import MAX_BYTES, Entry, ResponseStore

_GREETING = b"plancha handover 1\n"
_PATIENCE_SECONDS = 10
_MAX_SOCKETS = 64


class Handover:
    def __init__(self, path: Path) -> None:
        """If a server listens there, its sockets become `inherited`."""
        self.inherited: list[socket.socket] = []
        self._path, self._draft = path, path.with_name(f"{path.name}.new")
        self._link, self._control = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        self._predecessor: asyncio.StreamWriter | None = None
        self._successor: asyncio.StreamWriter | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._store = ResponseStore()
        try:
            for each in filter(Path.exists, (path, self._draft)):
                if not each.is_socket() or each.stat().st_uid != os.geteuid():
                    raise PlanchaError(f"{each} is no socket of this user's")
            self._greet()
            self._draft.unlink(missing_ok=True)
            self._control.bind(str(self._draft))
            self._draft.chmod(0o600)
        except TimeoutError as error:
            raise PlanchaError(f"{path} gave no answer; is another taking over?") from error
        except OSError as error:
            raise PlanchaError(f"cannot use {path} to hand over: {first_line(error)}") from error

    async def inherit(self, store: ResponseStore | None) -> None:
        self._store = store or self._store
        if not self.inherited:
            return
        # Escaping an entry's JSON can double it.
        reader, writer = await asyncio.open_unix_connection(sock=self._link, limit=3 * MAX_BYTES)
        self._predecessor = writer
        writer.write(b"loaded\n")

        async def receive() -> None:
            with suppress(OSError, ValueError):  # it has exited, perhaps in mid-line
                while line := (await reader.readline()).strip():
                    self._store.add(Entry(*json.loads(line)))

        with suppress(TimeoutError):
            await asyncio.wait_for(receive(), _PATIENCE_SECONDS)
        self._tasks.append(asyncio.create_task(receive()))

    def take_over(self, listeners: list[socket.socket], retire: Callable[[], None]) -> None:
        """Once this server accepts connections. `retire` is called when the next one does."""
        self._control.listen()
        self._control.setblocking(False)
        self._draft.replace(self._path)
        if self._predecessor:
            self._predecessor.write(b"serving\n")
        self._tasks.append(asyncio.create_task(self._await_successor(listeners, retire)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for writer in filter(None, (self._predecessor, self._successor)):
            writer.close()
            with suppress(OSError):
                await asyncio.wait_for(writer.wait_closed(), _PATIENCE_SECONDS)
        self._control.close()
        self._link.close()

    def _greet(self) -> None:
        self._link.settimeout(_PATIENCE_SECONDS)
        with suppress(FileNotFoundError, ConnectionRefusedError):
            self._link.connect(str(self._path))
            greeting, files, _, _ = socket.recv_fds(self._link, len(_GREETING), _MAX_SOCKETS)
            if greeting != _GREETING:
                raise PlanchaError(f"what listens at {self._path} cannot hand over to this release")
            self.inherited = [socket.socket(fileno=each) for each in files]
            for each in self.inherited:
                each.set_inheritable(False)

    async def _await_successor(
        self, listeners: list[socket.socket], retire: Callable[[], None]
    ) -> None:
        while True:
            with suppress(OSError):
                link, _ = await asyncio.get_running_loop().sock_accept(self._control)
                socket.send_fds(link, [_GREETING], [each.fileno() for each in listeners])
                if await self._hand_over(*await asyncio.open_unix_connection(sock=link)):
                    return retire()
            self._store.follow(None)
            if self._successor:
                self._successor.close()
            await asyncio.sleep(0.1)  # in case accepting itself fails

    async def _hand_over(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        loop, self._successor = asyncio.get_running_loop(), writer

        def send(entry: Entry) -> None:
            writer.write(json.dumps(entry).encode() + b"\n")

        if await reader.readline() != b"loaded\n":
            return False
        for entry in self._store.follow(lambda later: loop.call_soon_threadsafe(send, later)):
            send(entry)
        writer.write(b"\n")
        return await reader.readline() == b"serving\n"
