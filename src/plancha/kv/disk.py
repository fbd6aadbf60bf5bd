"""Pages in a folder, which outlive the process and which several servers may share.

A file is named by a hash of all that determines its bytes, and appears whole or not at all. It is
never synced: what a power cut leaves of it fails its checksum. Any fault means only a miss.
"""

import contextlib
import errno
import hashlib
import logging
import os
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plancha.errors import ModelError, first_line
from plancha.kv.page_table import PageHash
from plancha.progress import format_bytes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

# A magic word, the version, the page's CRC-32 and size, and the file's key. The page follows.
_HEADER = struct.Struct("<8sIIQ32s")
_MAGIC = b"PlanchKV"
_MAX_BACKLOG_BYTES = 256 << 20
# The folder is trimmed to leave two of these shares free, whenever one has been written. So two
# servers keep to the cap without talking.
_SLACK = 0.05
# Pages that were used only once go first, down to this share of the cap.
_ONCE_SHARE = 0.25
_ABANDONED_SECONDS = 60


def private_folder(path: Path) -> Path:
    """Keys and values give away the prompts that they came from."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
        if path.lstat().st_uid != os.geteuid():
            raise ModelError(f"cannot use kv_disk_dir: {path} belongs to another user")
        path.chmod(0o700)
        tempfile.TemporaryFile(dir=path).close()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot use kv_disk_dir: {first_line(error)}") from error
    return path


class DiskStore:
    """`identity` stands for the model, the format and the kernels."""

    def __init__(self, folder: Path, capacity: int, identity: bytes, page_bytes: int) -> None:
        self._file_bytes = _HEADER.size + page_bytes
        self._slack = max(int(capacity * _SLACK), self._file_bytes)
        if capacity < 3 * self._file_bytes:
            raise ModelError(f"kv_disk_bytes must be at least {format_bytes(4 * page_bytes)}")
        self._once, self._again, self._drafts = (
            private_folder(folder / f"plancha-{name}") for name in ("once", "again", "drafts")
        )
        self._capacity = capacity
        self._identity = identity
        self._backlog: dict[bytes, bytes] = {}
        self._allowance = 0  # bytes that may be written before the next trim
        self._is_failing = False
        self._writer = ThreadPoolExecutor(1, "kv-writer")

    def read(self, page_hash: PageHash) -> memoryview | None:
        key = self._key(page_hash)
        if waiting := self._backlog.get(key):
            return memoryview(waiting)
        for path in self._paths(key):
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                content = memoryview(file.read(self._file_bytes + 1))
                page = content[_HEADER.size :]
                if len(content) == self._file_bytes and content[: _HEADER.size] == _header(
                    key, page
                ):
                    return page
                logger.warning("Dropping a damaged KV page: %s", path)
                path.unlink()
        return None

    def write(self, page_hash: PageHash, page: memoryview, stamp: float) -> bool:
        """Copy a page, to write it soon, unless the disk is far behind. Low stamps expire first."""
        if len(self._backlog) * self._file_bytes > _MAX_BACKLOG_BYTES:
            return False
        if (key := self._key(page_hash)) not in self._backlog:
            self._backlog[key] = bytes(page)
            self._writer.submit(self._write, key, stamp)
        return True

    def renew(self, page_hash: PageHash, stamp: float) -> bool:
        """Note that a page was used again, and return whether it is here."""
        again, once = self._paths(key := self._key(page_hash))
        with contextlib.suppress(OSError):
            once.replace(again)
        with contextlib.suppress(OSError):
            os.utime(again, (stamp, stamp))
            return True
        return key in self._backlog

    def discard(self, page_hash: PageHash) -> None:
        self._writer.submit(_remove, *self._paths(self._key(page_hash)))

    def flush(self) -> None:
        self._writer.submit(int).result()

    def close(self) -> None:
        """Finish writing first."""
        self._writer.shutdown()

    def _key(self, page_hash: PageHash) -> bytes:
        return hashlib.sha256(self._identity + page_hash).digest()

    def _paths(self, key: bytes) -> tuple[Path, Path]:
        return self._again / key.hex(), self._once / key.hex()

    def _write(self, key: bytes, stamp: float) -> None:
        page, draft = self._backlog[key], self._drafts / os.urandom(16).hex()
        try:
            if self._allowance < self._file_bytes:
                self._trim(self._capacity)
            self._allowance -= self._file_bytes
            with os.fdopen(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                file.write(_header(key, page))
                file.write(page)
            os.utime(draft, (stamp, stamp))
            draft.replace(self._paths(key)[1])
            self._is_failing = False
        except OSError as error:
            _remove(draft)
            if not self._is_failing:
                logger.warning("KV pages are not being saved: %s", first_line(error))
            self._is_failing = True
            self._recover(error)
        finally:
            del self._backlog[key]

    def _recover(self, error: OSError) -> None:
        with contextlib.suppress(OSError, ModelError):
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # let new pages replace old ones
                self._trim(sum(size for _, size, _ in _files(self._once, self._again)))
            elif error.errno == errno.ENOENT:  # someone has emptied the folder
                for folder in (self._once, self._again, self._drafts):
                    private_folder(folder)

    def _trim(self, capacity: int) -> None:
        abandoned = time.time() - _ABANDONED_SECONDS
        _remove(*(path for stamp, _, path in _files(self._drafts) if stamp < abandoned))
        once, again = (sorted(_files(each), reverse=True) for each in (self._once, self._again))
        once_bytes, again_bytes = (sum(size for _, size, _ in each) for each in (once, again))
        while (once or again) and once_bytes + again_bytes > capacity - 2 * self._slack:
            if once_bytes > capacity * _ONCE_SHARE or not again:
                _, size, path = once.pop()
                once_bytes -= size
            else:
                _, size, path = again.pop()
                again_bytes -= size
            _remove(path)
        self._allowance = self._slack


def _header(key: bytes, page: bytes | memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(page), len(page), key)


def _files(*folders: Path) -> Iterator[tuple[float, int, str]]:
    for folder in folders:
        with os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # another server was quicker
                    status = entry.stat()
                    yield status.st_mtime, status.st_size, entry.path


def _remove(*paths: str | Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            Path(path).unlink()
