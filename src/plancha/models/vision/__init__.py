"""Image towers, each of which turns a picture into rows that a language model takes as tokens."""

import logging
from collections.abc import Callable

from plancha import media
from plancha.errors import ModelError
from plancha.files import user_path
from plancha.graph.ops import Model
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.models.vision.base import Vision
from plancha.models.vision.gemma4 import Gemma4Unified, Gemma4Vision
from plancha.models.vision.qwen import QwenVision
from plancha.models.vision.siglip import Gemma3Vision, SmolVlmVision
from plancha.weights.checkpoint import Checkpoint, FolderCheckpoint
from plancha.weights.config import ModelConfig
from plancha.weights.mmproj import read_mmproj
from plancha.weights.side_files import find_side_file
from plancha.weights.vision_files import VisionFiles, vision_of_folder

logger = logging.getLogger(__name__)

NO_IMAGES = "only text content is supported by this model"
# By the whole model's type.
TOWERS: dict[str, type[Vision]] = {
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": Gemma4Unified,
    "idefics3": SmolVlmVision,
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
    "qwen3_vl": QwenVision,
    "qwen3_vl_moe": QwenVision,
    "smolvlm": SmolVlmVision,
}


def load_vision(
    checkpoint: Checkpoint, text: Model, config: ModelConfig, token_id: Callable[[str], int | None]
) -> Vision | str:
    """Or the reason that there is none. Text is served even so, unless a flag asked for images."""
    if not config.max_images:
        return "images are turned off for this model"
    try:
        if not ((files := _files(checkpoint, config)) and isinstance(text, Llama)):
            return NO_IMAGES
        kind, changes = TOWERS[files.config.text("model_type")], config.mm_processor_kwargs or {}
        if unknown := changes.keys() - kind.adjustable:
            allowed = " and ".join(kind.adjustable) or "nothing"
            raise ModelError(
                f"mm_processor_kwargs has {min(unknown)}, but this model takes {allowed}"
            )
        # Fewer bits would blur what a tower sees, and save little.
        is_float = not any(each.format.is_quantised for each in files.stored.values())
        weights = Parameters(files, "q8" if config.quantization and is_float else None, False)
        vision = kind(files.config, files.processor.with_changes(changes), weights, text)
        weights.check_all_used()
        if token_id(vision.token) is None:
            raise ModelError(
                f"the tokenizer has no {vision.token}, so it does not fit {files.name}"
            )
    except ModelError as error:
        if config.mmproj or config.mm_processor_kwargs:
            raise
        logger.warning("Images are off: %s", error)
        is_extra = media.INSTALL in str(error)
        return (
            str(error) if is_extra else "this model's image tower could not be loaded; see the log"
        )
    return vision


def _files(checkpoint: Checkpoint, config: ModelConfig) -> VisionFiles | None:
    if config.mmproj:
        media.require("PIL", "seeing images")
        return read_mmproj(user_path(config.mmproj), checkpoint.config)
    if isinstance(checkpoint, FolderCheckpoint):
        whole = checkpoint.config
        if not (whole.text("model_type") in TOWERS and "vision_config" in whole):
            return None
        media.require("PIL", "seeing images")
        return vision_of_folder(checkpoint)
    if not (path := find_side_file(checkpoint, "mmproj")):
        return None
    media.require("PIL", "seeing images")
    return read_mmproj(path, checkpoint.config)
