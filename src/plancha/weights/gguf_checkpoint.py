"""A model in a GGUF file."""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from plancha.errors import brief
from plancha.weights.folder import Folder, LocalFolder
from plancha.weights.gguf_config import translate_config
from plancha.weights.gguf_file import read_gguf_model
from plancha.weights.gguf_model import translate_tensors
from plancha.weights.gguf_settings import POOLING_MODES
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

logger = logging.getLogger(__name__)

# GGUF has room for few end tokens and files often declare just one, so the rest go by name.
_END_PIECES = {
    "</s>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
}
_NORMAL_TOKEN = 1
_SAMPLING_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_TEMPLATE = "tokenizer.chat_template"


class GgufCheckpoint:
    def __init__(self, path: Path, folder: Folder | None = None) -> None:
        self.name = str(path)
        self.folder = folder or LocalFolder(path.parent)
        self.metadata, self._tensors = read_gguf_model(path)
        # From Mistral's format, the converter writes only a name, such as mistral-v7.
        if (template := self.metadata.text(_TEMPLATE, "")) and "{" not in template:
            logger.warning(
                "%s only names its chat template (%s), so chat needs --chat-template",
                path,
                brief(template),
            )
            self.metadata = self.metadata.with_changes({_TEMPLATE: None})

    @cached_property
    def config(self) -> Settings:
        """The config, read on first use, as a file with only a tokenizer need not have one."""
        return translate_config(self.metadata, self._tensors)

    @property
    def only_drafts(self) -> bool:
        """Whether it has an MTP head, without the layers that the head follows."""
        names = self._tensors
        return any(".nextn." in x for x in names) and not any(x.startswith("blk.0.") for x in names)

    def generation_config(self) -> Settings:
        # The shortest decimal that gives the same float32 is the one that the author wrote.
        sampling = {
            _SAMPLING_KEYS.get(key, key): float(str(np.float32(value)))
            if type(value) is float and abs(value) < 1e38
            else value
            for key, value in self.metadata.under("general.sampling.").values.items()
        }
        suppressed = self.metadata.values.get("tokenizer.ggml.suppress_tokens")
        return Settings(self.name, sampling | {"suppress_tokens": suppressed})

    def end_tokens(self) -> set[int]:
        keys = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
        keys.append("tokenizer.ggml.eos_token_ids")  # Ollama's
        declared = {token for key in keys for token in self.metadata.items(key, int, [])}
        pieces = self.metadata.items("tokenizer.ggml.tokens", str)
        kinds = self.metadata.items("tokenizer.ggml.token_type", int, [])
        named = {
            piece: token
            for token, (piece, kind) in enumerate(zip(pieces, kinds, strict=False))
            if piece in _END_PIECES and kind != _NORMAL_TOKEN
        }
        if "<|return|>" in named:  # in gpt-oss, <|end|> closes only one message of a turn
            return (declared | {*named.values()}) - {named.get("<|end|>", -1)}
        return declared | {*named.values()}

    def pooling_mode(self) -> str | None:
        """In sentence-transformers' words. A classifier's is its head's to say."""
        key = f"{self.metadata.text('general.architecture')}.pooling_type"
        self.metadata.expect(key, *POOLING_MODES)
        return POOLING_MODES[self.metadata.get(key, int, 0)]

    def dense_layers(self) -> dict[str, Tensor]:
        """The tensors of those that follow the pooling."""
        return {name: each for name, each in self._tensors.items() if name.startswith("dense_")}

    def tensors(self) -> dict[str, Tensor]:
        dense = self.dense_layers()
        own = {name: each for name, each in self._tensors.items() if name not in dense}
        return translate_tensors(self.metadata, self.config, own)
