"""Judging a model on the Hub before its weights are downloaded."""

import re
from collections.abc import Sequence

from plancha.errors import ModelError
from plancha.progress import format_bytes
from plancha.weights.folder import RemoteFolder
from plancha.weights.gguf_families import read_family
from plancha.weights.gguf_file import gguf_models, read_architecture, split_names
from plancha.weights.quantize import METHODS
from plancha.weights.settings import Settings

# The architecture is among a file's first keys.
_PEEKED_BYTES = 64 << 10
# Image towers and draft layers are not loaded, so this share of a checkpoint is sure to be.
_TEXT_SHARE = 0.75
QUANT_TAG = re.compile(
    r"(?:UD-)?(?:I?Q\d|B?F\d|MXFP)\w*(?=(?:-\d{5}-of-\d{5})?\.gguf$)", re.IGNORECASE
)


def check_gguf(folder: RemoteFolder, name: str, memory: int | None) -> None:
    parts = split_names(name)
    if not folder.must_fetch(parts):
        return
    if architecture := read_architecture(name, folder.peek(name, _PEEKED_BYTES)):
        read_family(Settings(f"{folder.name}/{name}", {"general.architecture": architecture}))
    if memory is not None and (size := _total(folder, parts)) > memory:
        raise _too_large(f"{folder.name}/{name}", size, memory, _fitting_gguf(folder, memory))


def check_safetensors(
    folder: RemoteFolder, memory: int, bits: int | None, method: str | None
) -> None:
    """`bits` are those of a weight, unless the checkpoint is quantised already."""
    if not folder.must_fetch(files := _safetensors(folder)):
        return

    def size_with(method: str | None) -> int:
        if not (bits and method in METHODS):
            return _total(folder, files)
        format = METHODS[str(method)][0]
        return 8 * _total(folder, files) // bits * format.block.itemsize // format.block_columns

    if size_with(method) * _TEXT_SHARE > memory:
        fitting = (f"-q {each}" for each in ("q8", "q4") if size_with(each) <= memory)
        remedy = next(fitting, None) or _fitting_gguf(folder, memory)
        raise _too_large(folder.name, size_with(method), memory, remedy)


def weight_sizes(folder: RemoteFolder, tag: str) -> dict[str, int]:
    """Of its safetensors and of each GGUF quant, or of those that the tag names. 0 is not known."""
    files = folder.files()
    sizes = {gguf_tag(files, x): _total(folder, split_names(x)) for x in gguf_models(files, tag)}
    whole = [] if tag else _safetensors(folder)
    return ({"Safetensors": _total(folder, whole)} if whole else {}) | sizes


def _safetensors(folder: RemoteFolder) -> list[str]:
    files = [name for name in folder.files() if re.fullmatch(r"model[^/]*\.safetensors", name)]
    return ["model.safetensors"] if "model.safetensors" in files else files


def _total(folder: RemoteFolder, files: Sequence[str]) -> int:
    return sum(folder.sizes().get(name, 0) for name in files)


def _fitting_gguf(folder: RemoteFolder, memory: int) -> str | None:
    """The largest."""
    sizes = {name: _total(folder, split_names(name)) for name in gguf_models(folder.files(), "")}
    fitting = [name for name, size in sizes.items() if 0 < size <= memory]
    if not (best := max(fitting, key=sizes.__getitem__, default=None)):
        return None
    return f"{folder.name}:{gguf_tag(folder.files(), best)} ({format_bytes(sizes[best])})"


def gguf_tag(files: Sequence[str], name: str) -> str:
    """What names one of a repository's models: its quant, if that is enough."""
    found = QUANT_TAG.search(name)
    return found[0] if found and gguf_models(files, found[0]) == [name] else name


def _too_large(name: str, size: int, memory: int, remedy: str | None) -> ModelError:
    advice = f"{remedy} would fit" if remedy else "nothing in its repository would fit"
    return ModelError(
        f"{name} has {format_bytes(size)} of weights, but there is memory for "
        f"{format_bytes(max(0, memory))}, so it was not downloaded; {advice}"
    )
