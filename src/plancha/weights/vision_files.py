"""A model's image tower: within its checkpoint, or in an mmproj file beside its GGUF."""

import re
from dataclasses import dataclass

from plancha.weights.folder_checkpoint import FolderCheckpoint
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_HOMES = re.compile(
    r"(model\.)?((vision_tower|vision_model|visual|vision_embedder|embed_vision|multimodal_embedder"
    r"|multi_modal_projector|connector)\.)+(?!head\.|vision_model\.)"
)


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
