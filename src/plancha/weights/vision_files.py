"""A model's image tower: within its checkpoint, or in an mmproj file beside its GGUF."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from plancha.errors import ModelError
from plancha.weights.folder_checkpoint import FolderCheckpoint
from plancha.weights.gguf_checkpoint import GgufCheckpoint
from plancha.weights.gguf_file import gguf_models
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_HOMES = re.compile(
    r"(model\.)?((vision_tower|vision_model|visual|vision_embedder|embed_vision|multimodal_embedder"
    r"|multi_modal_projector|connector)\.)+(?!head\.|vision_model\.)"
)
_TAG = re.compile(r"([-._](ud-)?(b?f(16|32)|mxfp4|[it]?q\d)[^/]*)?\.gguf$")


@dataclass(frozen=True)
class VisionFiles:
    name: str
    config: Settings  # the whole model's, with its vision_config
    processor: Settings
    stored: dict[str, Tensor]  # by their names within the tower or its connector

    def tensors(self) -> dict[str, Tensor]:
        return self.stored


def vision_of_folder(checkpoint: FolderCheckpoint) -> VisionFiles:
    processor = checkpoint.settings("processor_config.json").section("image_processor")
    if not processor.values:
        processor = checkpoint.settings("preprocessor_config.json")
    stored = {
        name[home.end() :].replace(".linear.weight", ".weight"): tensor
        for name, tensor in checkpoint.tensors().items()
        if (home := _HOMES.match(name))
    }
    return VisionFiles(checkpoint.name, checkpoint.config, processor, stored)


def find_mmproj(checkpoint: GgufCheckpoint) -> Path | None:
    """One in the model's folder. Among other models' files, it must have this one's name."""
    folder, own = checkpoint.folder, _stem(checkpoint.name)
    files = [each for each in folder.files() if each.lower().endswith(".gguf")]
    is_alone = len({_stem(each) for each in gguf_models(files, "")}) == 1
    fitting = [
        each
        for each in files
        if "mmproj" in (stem := _stem(each))
        and re.sub(r"[-._]?mmproj[-._]?", "", stem) in (own, *("", "model") * is_alone)
    ]
    if not fitting:
        return None
    # Half precision loses nothing that shows, and is half the size of full.
    best = min(fitting, key=lambda each: ("f16" not in each.lower(), each))
    if not (path := folder.find(best)):
        raise ModelError(f"{folder.name} has no {best}")
    return path


def _stem(filename: str) -> str:
    return _TAG.sub("", PurePosixPath(filename).name.lower())
