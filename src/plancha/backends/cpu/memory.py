"""Large blocks of zeros that take no memory until they are written, or that lie in a file."""

import contextlib
import mmap
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plancha.errors import ModelError
from plancha.progress import format_bytes


def reserve(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ModelError(f"cannot reserve {format_bytes(size)} of memory") from error
    if sys.platform == "linux":
        # Streaming through small pages misses the TLB every 4 KiB, which is dear in a VM.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


def reserve_on_disk(size: int, folder: Path, remedy: str) -> NDArray[np.uint8]:
    """The system keeps in memory what it has room for. The file has no name, so none is left."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if sys.platform == "linux":  # or a full disk would kill the process at some later write
                os.posix_fallocate(file.fileno(), 0, size)
            memory = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise ModelError(
            f"cannot take {format_bytes(size)} in {folder}: {error.strerror}; {remedy}"
        ) from error
    return np.frombuffer(memory, np.uint8, size)
