"""Where a model's files are: a folder on disk, or one on the Hub."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from plancha.errors import ModelError


class UnknownFileError(ModelError):
    """It is not known whether a folder has a file, as when the Hub is out of reach."""


class Folder(Protocol):
    name: str

    def files(self) -> Sequence[str]:
        """The paths of the files that are known to be in it."""

    def find(self, filename: str) -> Path | None:
        """The file's path, or None if there is no such file. One that cannot be fetched raises."""


@runtime_checkable
class RemoteFolder(Folder, Protocol):
    def must_fetch(self, filenames: Sequence[str]) -> bool:
        """Whether any of them is not on this machine yet."""

    def sizes(self) -> Mapping[str, int]:
        """Of the files, as far as they can be had."""

    def peek(self, filename: str, size: int) -> bytes:
        """A file's first bytes, or none if they cannot be had."""


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    def files(self) -> list[str]:
        # A model's own folders are numbered, as 1_Pooling is. Others may hold anything.
        paths = [*self._path.glob("*"), *self._path.glob("[0-9]_*/*")]
        return [path.relative_to(self._path).as_posix() for path in paths]

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        if path.is_symlink():
            path.stat()  # a link that leads nowhere is a file that was lost
        return path if path.is_file() else None
