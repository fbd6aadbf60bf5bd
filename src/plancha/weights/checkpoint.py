"""Opening a model by its Hub id or link, its folder or its GGUF file."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

from plancha.errors import ModelError, brief
from plancha.files import user_path
from plancha.weights.downloads import check_gguf
from plancha.weights.folder import Folder, LocalFolder
from plancha.weights.folder_checkpoint import FolderCheckpoint
from plancha.weights.gguf_checkpoint import GgufCheckpoint
from plancha.weights.gguf_file import gguf_models, split_names

if TYPE_CHECKING:
    from plancha.weights.hub import HubFolder

__all__ = ["Checkpoint", "FolderCheckpoint", "GgufCheckpoint", "open_checkpoint", "open_tokenizer"]

Checkpoint = FolderCheckpoint | GgufCheckpoint
Cache = str | PathLike[str] | None  # a folder in place of the Hub's usual one


def open_checkpoint(
    model: str, revision: str | None = None, memory: int | None = None, cache: Cache = None
) -> Checkpoint:
    """A GGUF file that has more bytes than `memory` is not downloaded."""
    return _open(model, revision, memory, cache, for_tokenizer=False)


def open_tokenizer(name: str, cache: Cache = None) -> Checkpoint:
    """Like `open_checkpoint`, but a tokenizer.json is enough, and is preferred to GGUF files."""
    if (path := user_path(name)).name == "tokenizer.json" and path.is_file():
        name = str(path.parent)
    return _open(name, None, None, cache, for_tokenizer=True)


def _open(
    model: str, revision: str | None, memory: int | None, cache: Cache, *, for_tokenizer: bool
) -> Checkpoint:
    path = user_path(model)
    if path.is_file():
        if path.suffix.lower() in (".safetensors", ".json"):
            raise ModelError(f"{model} is only part of a model; name its folder instead")
        return GgufCheckpoint(path)
    if model and path.is_dir():
        names = [each.name for each in path.iterdir()]
        if _is_gguf(names, for_tokenizer):
            return GgufCheckpoint(path / _one_gguf(str(path), names, ""))
        return FolderCheckpoint(LocalFolder(path))
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"{model}: no such file or folder")

    from plancha.weights.hub import HubFolder
    from plancha.weights.hub_address import HubAddress, is_link

    if path.suffix.lower() == ".gguf" and ":" not in model and not is_link(model):
        raise ModelError(f"{model}: no such file or folder")
    address = HubAddress.parse(model, revision)
    folder = HubFolder(address, user_path(cache) if cache else None)
    is_named_gguf = address.repository.lower().endswith("gguf") and not for_tokenizer
    if address.tag or is_named_gguf or _is_gguf(folder.files(), for_tokenizer):
        name = _choose_gguf(folder, address.tag)
        if not for_tokenizer:
            check_gguf(folder, name, memory)
        return _fetch_gguf(folder, name)
    return FolderCheckpoint(folder)


def _is_gguf(files: Sequence[str], for_tokenizer: bool) -> bool:
    if for_tokenizer and "tokenizer.json" in files:
        return False
    has_safetensors = any(file.endswith(".safetensors") for file in files)
    return bool(gguf_models(files, "")) and not (has_safetensors and "config.json" in files)


def _choose_gguf(folder: "HubFolder", tag: str) -> str:
    files = folder.cached_files()
    if not gguf_models(files, tag):
        files = folder.files()
    if not gguf_models(files, tag) and folder.cached_files():
        files = folder.newer_files()  # it may have been uploaded since
        if len(gguf_models(files, tag)) == 1:
            folder.update()
    return _one_gguf(folder.name, files, tag)


def _fetch_gguf(folder: Folder, name: str) -> GgufCheckpoint:
    parts = []
    for part in split_names(name):
        if not (path := folder.find(part)):
            raise ModelError(f"{folder.name} has no {part}")
        parts.append(path)
    return GgufCheckpoint(parts[0], folder)


def _one_gguf(home: str, files: Sequence[str], tag: str) -> str:
    matches = gguf_models(files, tag)
    if len(matches) == 1:
        return matches[0]
    if not (choices := matches or gguf_models(files, "")):
        raise ModelError(f"{home} has no GGUF file")
    problem = (
        f"several GGUF files{f' for {tag}' * bool(tag)}" if matches else f"no GGUF file for {tag}"
    )
    raise ModelError(f"{home} has {problem}; name one of {brief(choices, 600)}")
