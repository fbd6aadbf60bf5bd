"""Getting the sockets to listen on, before a model takes its time to load."""

import errno
import os
import socket
from ipaddress import ip_address
from pathlib import Path

from plancha.errors import PlanchaError, first_line
from plancha.files import user_path
from plancha.server.config import ServerConfig

_FIRST_PASSED_FILE = 3


def from_systemd() -> list[socket.socket]:
    """Those of socket activation. In a container they were meant for PID 1, which is the parent."""
    owner, count = (os.environ.pop(f"LISTEN_{name}", "") for name in ("PID", "FDS"))
    if not (owner == str(os.getpid()) or owner == str(os.getppid()) == "1"):
        return []
    try:
        listeners = [socket.socket(fileno=_FIRST_PASSED_FILE + at) for at in range(int(count))]
    except (OSError, ValueError) as error:
        raise PlanchaError(f"cannot use systemd's sockets: {first_line(error)}") from error
    for each in listeners:
        each.set_inheritable(False)
    return listeners


def own_socket(settings: ServerConfig) -> socket.socket:
    if settings.uds:
        return _bind_path(user_path(settings.uds).absolute())
    return bind(settings.host, settings.port)


def check_inherited(listeners: list[socket.socket], settings: ServerConfig) -> None:
    """Or a server that was told to keep to loopback could take over every interface."""
    for listener in listeners:
        name = listener.getsockname()
        if listener.family == socket.AF_UNIX or settings.uds:
            is_same = bool(settings.uds) and name == str(user_path(settings.uds or "").absolute())
        else:
            is_same = name == _resolve(settings.host, settings.port or name[1])[1]
        if is_same:
            return
    raise PlanchaError(
        f"the server to take over listens at {address_of(listeners[0])}, so name that address"
    )


def bind(host: str, port: int) -> socket.socket:
    family, address = _resolve(host, port)
    try:
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        advice = "; servers with the same --handover-socket take over from each other"
        advice *= error.errno == errno.EADDRINUSE
        raise PlanchaError(f"cannot listen on {host}, port {port}: {error}{advice}") from error
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return listener.family != socket.AF_UNIX and ip_address(listener.getsockname()[0]).is_loopback


def address_of(listener: socket.socket, scheme: str = "http") -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{os.fsdecode(listener.getsockname())}"
    host, port, *_ = listener.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[object, ...]]:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise PlanchaError(f"cannot listen on {host}, port {port}: {error}") from error
    return family, address


def _bind_path(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # its server has ended
                    path.unlink()
        listener.bind(str(path))
    except OSError as error:
        raise PlanchaError(f"cannot listen on {path}: {error}") from error
    return listener
