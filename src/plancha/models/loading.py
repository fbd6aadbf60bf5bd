"""From a model's source to a network that a back end can run."""

import logging
from dataclasses import dataclass

from plancha.graph.ops import Model
from plancha.models import build_model, text_config
from plancha.models.rope import with_overrides
from plancha.weights.checkpoint import Checkpoint, open_checkpoint
from plancha.weights.config import ModelConfig
from plancha.weights.folder_checkpoint import POOLING_FILE, FolderCheckpoint

logger = logging.getLogger(__name__)

# Ways of sampling that a model's files may recommend, each with the value that turns it off.
_UNUSED_DEFAULTS: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "mirostat": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
    "xtc_probability": 0,
}


@dataclass(frozen=True)
class LoadedModel:
    """A checkpoint that fits its architecture. No matrix is read until a back end asks."""

    source: str  # with `config`, what a worker needs to load the same model
    config: ModelConfig
    checkpoint: Checkpoint
    network: Model


def load_model(source: str, config: ModelConfig, memory: int | None = None) -> LoadedModel:
    """Weights that would take more bytes than `memory` are not downloaded."""
    checkpoint = open_checkpoint(source, config.revision, memory)
    checkpoint.config = with_overrides(checkpoint.config, config.hf_overrides or {})
    if memory is not None and isinstance(checkpoint, FolderCheckpoint):
        text_config(checkpoint.name, checkpoint.config)  # the better reason, if there are two
        checkpoint.check_size(memory, config.quantization)
    # An embedding model may have no head, and its logits go unused.
    network = build_model(
        checkpoint, config.quantization, config.max_model_len, needs_head=not config.only_pools
    )
    if not config.only_pools:
        _warn_of_unused_defaults(checkpoint)
    elif isinstance(checkpoint, FolderCheckpoint):
        checkpoint.find(POOLING_FILE)  # if it cannot be had, it is better known now
    return LoadedModel(source, config, checkpoint, network)


def _warn_of_unused_defaults(checkpoint: Checkpoint) -> None:
    sampling = checkpoint.generation_config()
    for key, neutral in _UNUSED_DEFAULTS.items():
        if sampling.values.get(key, neutral) != neutral:
            logger.warning("%s sets %s, which is not applied", sampling.origin, key)
