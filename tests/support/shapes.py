"""Models with real ones' shapes and random weights, which need no file."""

import numpy as np
import torch
import transformers

from plancha.models import build_model
from plancha.tuning.check.weights import sound_blocks
from plancha.weights.formats import BF16, FORMATS
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SHAPES = {
    "Qwen3-0.6B": _QWEN3
    | {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3-8B": _QWEN3
    | {
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
}


def transformers_model(device, dtype=torch.bfloat16, **config):
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


class Borrowed:
    """A checkpoint that reads the weights of a transformers model in bfloat16.

    Given a format, its matrices are random blocks of that instead. Its vocabulary's are then Q8_0,
    as `--quantization` makes them.
    """

    name = "the model"

    def __init__(self, model, format_name=None):
        self.config = Settings("config", model.config.to_dict())
        self._weights = model.state_dict()
        if model.config.tie_word_embeddings:  # as when it is saved
            del self._weights["lm_head.weight"]
        self._format_name = format_name

    def build(self):
        return build_model(self)

    def tensors(self):
        return {name: self._tensor(name, weight) for name, weight in self._weights.items()}

    def _tensor(self, name, weight):
        if weight.is_meta and (weight.ndim == 1 or name.endswith("bias")):
            weight = torch.ones(weight.shape, dtype=torch.bfloat16)
        if not (self._format_name and weight.ndim > 1):
            rows = weight.view(-1, weight.shape[-1]).view(torch.int16)
            read = lambda start, stop: rows[start:stop].cpu().numpy().view(np.uint16)  # noqa: E731
            return Tensor(name, tuple(weight.shape), BF16, read)
        form = FORMATS[self._format_name if ".layers." in name else "Q8_0"]
        blocks, width = sound_blocks(form.name), form.row_blocks(weight.shape[-1])
        read = lambda start, stop: np.resize(np.roll(blocks, start), (stop - start, width))  # noqa: E731
        return Tensor(name, tuple(weight.shape), form, read)
