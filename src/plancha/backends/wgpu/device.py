"""The server's side of a GPU: it starts the driver's process, and calls it."""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from plancha.backends.wgpu.messages import Adapter
from plancha.errors import ModelError, PlanchaError, brief

_LINK_BYTES = 4 << 20
_REASON_LENGTH = 400
_BUDGET_PERCENT = 97

new_number = itertools.count().__next__


@dataclass(eq=False)
class Buffer:
    """Memory that the device will have. It starts as its content, or as zeros."""

    size: int
    content: bytes = field(default=b"", repr=False)
    number: int = field(default_factory=new_number)


class DeviceError(PlanchaError):
    """The GPU is lost or full, or its driver has refused something."""


class Device:
    """Any thread may use it, and models share it."""

    adapter: Adapter  # once it is open

    def __init__(self, budget_percent: int = 0) -> None:
        """Past that share of its budget an allocation fails, and does not spill into the host."""
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with ours, theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LINK_BYTES)
            self._link = ours.makefile("rwb")
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "plancha.backends.wgpu.driver", str(budget_percent)],
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self.close = weakref.finalize(self, _stop, self.process, self._log)
        self._lock = threading.Lock()
        self._failure: str | None = None
        # A finaliser may run in the midst of a call, so it only leaves its numbers here.
        self.unwanted: list[list[int]] = []
        self.adapters: list[Adapter] = self.call("adapters")

    def find(self, name: str) -> Adapter:
        """`auto` is the best that there is."""
        if not self.adapters:
            raise ModelError("wgpu finds no Vulkan or Metal device; is the GPU's driver installed?")
        for adapter in self.adapters:
            if name in ("auto", adapter.name):
                return adapter
        names = ", ".join(each.name for each in self.adapters)
        raise ModelError(f"the wgpu back end has no device {brief(name)}; it has {names}")

    def open(self, adapter: Adapter) -> "Device":
        """The adapter may have been given lower limits or fewer features."""
        self.call("open", [each.name for each in self.adapters].index(adapter.name), adapter)
        self.adapter = adapter
        return self

    def call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            while self.unwanted:
                self._exchange("release", (self.unwanted.pop(),))
            result = self._exchange(method, arguments)
        if isinstance(result, MemoryError):
            raise DeviceError(
                "the GPU has run out of memory; lower kv_cache_memory_bytes or "
                "max_num_batched_tokens, or take smaller weights"
            )
        if isinstance(result, Exception):
            raise DeviceError(f"the GPU has failed: {_one_line(str(result))}")
        return result

    def free_bytes(self, most: int) -> int:
        """Another process asks, as wgpu gives a device up for lost once it is past its budget."""
        probe = Device(_BUDGET_PERCENT)
        try:
            return int(probe.open(self.adapter).call("free_bytes", most))
        finally:
            probe.close()

    def failure(self) -> str | None:
        """Why it is gone, if it is. It never waits."""
        if not self._failure and (status := self.process.poll()) is not None:
            self._failure = f"the GPU was lost: {self._last_words(status)}"
        return self._failure

    def _exchange(self, method: str, arguments: tuple[object, ...]) -> object:
        try:
            pickle.dump((method, arguments), self._link)
            self._link.flush()
            return pickle.load(self._link)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            with suppress(subprocess.TimeoutExpired):  # so that its own status is kept
                self.process.wait(1)
            self._kill()
            raise DeviceError(self.failure()) from error
        except BaseException:  # an interrupt has left half a message, or a reply, on the way
            self._kill()
            raise

    def _kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _last_words(self, status: int) -> str:
        log = self._log.fileno()
        text = os.pread(log, 1 << 16, max(0, os.fstat(log).st_size - (1 << 16)))
        # Rust's panic names its place in the source, then its cause, and then gives advice.
        _, panic, rest = text.decode(errors="replace").partition("panicked at")
        if panic:
            return _one_line(rest.partition("\n")[2].partition("note:")[0])
        last = text.decode(errors="replace").strip().rpartition("\n")[2] if status > 0 else ""
        return _one_line(f"its driver ended with status {status}. {last}").rstrip(".")


_shared: dict[str, Device] = {}
_opening = threading.Lock()


def shared_device(name: str) -> Device:
    """It keeps its compiled shaders for later models. One that was lost is opened anew."""
    with _opening:
        if name not in _shared or _shared[name].failure():
            device = Device()
            adapter = device.find(name)
            alike = (
                x for x in _shared.values() if x.adapter.name == adapter.name and not x.failure()
            )
            _shared[name] = next(alike, None) or device.open(adapter)
        return _shared[name]


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_REASON_LENGTH]


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    log.close()
