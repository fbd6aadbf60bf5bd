"""Paths as users give them, and writing files so that a reader never sees half of one."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from plancha.errors import PlanchaError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Unlike Path.expanduser, it does not fail for a home that is unknown."""
    with contextlib.suppress(ValueError):
        path = os.path.expanduser(path)  # noqa: PTH111
    return Path(path)


def write_atomically(
    path: Path, content: bytes | Iterable[bytes], *, keeps_access: bool = False
) -> None:
    """With `keeps_access`, whoever could read the old file can read the new."""
    target = path.resolve()  # so that a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        is_special = path.exists() and not path.is_file()  # a pipe or a device
        with (path if is_special else draft).open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        if not is_special:
            if keeps_access and target.exists():
                old = target.stat()
                draft.chmod(old.st_mode)
                os.chown(draft, -1 if os.geteuid() else old.st_uid, old.st_gid)
            draft.replace(target)
    except OSError as error:
        raise PlanchaError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def lock(file: IO[Any], what: object) -> None:
    """Until the file is closed, or its process ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise PlanchaError(f"another process is writing {what}") from error
