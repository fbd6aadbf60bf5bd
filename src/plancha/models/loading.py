"""From a model's source to a network that a back end can run."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from plancha.errors import ModelError
from plancha.graph.images import take_images
from plancha.graph.nodes import Graph
from plancha.graph.ops import Model, record
from plancha.models import build_model, is_encoder, text_config, transcribes
from plancha.models.drafters.base import Guest
from plancha.models.heads import classifies
from plancha.models.rope import with_overrides
from plancha.models.tower import Tower
from plancha.models.vision.base import Vision
from plancha.models.whisper import Whisper
from plancha.weights.checkpoint import Checkpoint, open_checkpoint
from plancha.weights.config import ModelConfig
from plancha.weights.folder import UnknownFileError
from plancha.weights.folder_checkpoint import FolderCheckpoint
from plancha.weights.sentence_files import Stage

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
    only_pools: bool = False
    is_encoder: bool = False
    vision: Vision | None = None
    drafter: Guest | None = None

    @property
    def transcribes(self) -> bool:
        return isinstance(self.network, Whisper)

    def graphs(self) -> tuple[Graph, Graph | None]:
        """Its own, with what its images and its drafter add, and that drafter's."""
        graph = record(self.network)
        if self.vision:
            graph = take_images(graph, self.vision.image_input)
        return self.drafter.graphs(graph) if self.drafter else (graph, None)

    @property
    def towers(self) -> Sequence[Tower]:
        if isinstance(self.network, Whisper):
            return [self.network.tower]
        return self.vision.towers if self.vision else ()


def load_model(source: str, config: ModelConfig, memory: int | None = None) -> LoadedModel:
    """Weights that would take more bytes than `memory` are not downloaded."""
    checkpoint = open_checkpoint(source, config.revision, memory, config.download_dir)
    checkpoint.config = with_overrides(checkpoint.config, config.hf_overrides or {})
    if memory is not None and isinstance(checkpoint, FolderCheckpoint):
        text_config(checkpoint.name, checkpoint.config)  # the better reason, if there are two
        checkpoint.check_size(memory, config.quantization)
    if transcribes(checkpoint.config):
        return LoadedModel(source, config, checkpoint, _load_whisper(checkpoint, config))
    text, stages = text_config(checkpoint.name, checkpoint.config), _stages(checkpoint)
    cannot_generate = is_encoder(text) or bool(classifies(text))
    if stages and not cannot_generate and not text.flag("tie_word_embeddings", True):
        cannot_generate = not any("lm_head." in name for name in checkpoint.tensors())
    if cannot_generate and config.runner == "generate":
        raise ModelError(f"{checkpoint.name} cannot generate, so its runner must be pooling")
    only_pools = cannot_generate or config.runner == "pooling"
    # An embedding model may have no head, and its logits go unused.
    scores_by_logits = "classifier_from_token" in text or "LogitScore" in dict(stages)
    needs_head = scores_by_logits or not only_pools
    network = build_model(
        checkpoint, config.quantization, config.max_model_len, needs_head=needs_head
    )
    if not only_pools:
        _warn_of_unused_defaults(checkpoint)
    return LoadedModel(source, config, checkpoint, network, only_pools, is_encoder(text))


def _load_whisper(checkpoint: Checkpoint, config: ModelConfig) -> Model:
    heads = checkpoint.generation_config().values.get("alignment_heads")
    checkpoint.config = checkpoint.config.with_defaults({"alignment_heads": heads})
    return build_model(checkpoint, config.quantization)


def _stages(checkpoint: Checkpoint) -> list[Stage]:
    """If they cannot be known, only pooling fails, when it is first asked for."""
    with suppress(UnknownFileError):
        return checkpoint.stages() if isinstance(checkpoint, FolderCheckpoint) else []
    return []


def _warn_of_unused_defaults(checkpoint: Checkpoint) -> None:
    sampling = checkpoint.generation_config()
    for key, neutral in _UNUSED_DEFAULTS.items():
        if sampling.values.get(key, neutral) != neutral:
            logger.warning("%s sets %s, which is not applied", sampling.origin, key)
