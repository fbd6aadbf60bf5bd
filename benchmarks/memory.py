"""Calculates the table in docs/memory.md from models' shapes. It downloads and loads nothing."""

import torch
import transformers

from plancha._native import slab_bytes
from plancha.weights.formats import BF16
from plancha.weights.quantize import METHODS

CONTEXT, PAGE_TOKENS, GIB = 8192, 32, 1 << 30
KEYS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers "
    "num_attention_heads num_key_value_heads head_dim tie_word_embeddings"
)
SHAPES = {
    "SmolLM2-135M": ("llama", 49_152, 576, 1536, 30, 9, 3, 64, True),
    "SmolLM2-360M": ("llama", 49_152, 960, 2560, 32, 15, 5, 64, True),
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128, True),
    "SmolLM2-1.7B": ("llama", 49_152, 2048, 8192, 24, 32, 32, 64, True),
    "SmolLM3-3B": ("smollm3", 128_256, 2048, 11_008, 36, 16, 4, 128, True),
    "Llama-3.1-8B": ("llama", 128_256, 4096, 14_336, 32, 32, 8, 128, False),
    "Qwen3-8B": ("qwen3", 151_936, 4096, 12_288, 36, 32, 8, 128, False),
    "Qwen3-30B-A3B": ("qwen3_moe", 151_936, 2048, 6144, 48, 32, 4, 128, False),
    "Llama-3.3-70B": ("llama", 128_256, 8192, 28_672, 80, 64, 8, 128, False),
}


def weight_bytes(model, layers, vocabulary):
    total = 0
    for name, weight in model.named_parameters():
        form = layers if ".layers." in name else vocabulary
        if weight.ndim == 1 or name.endswith(".gate.weight"):  # norms and routers stay as they are
            form = BF16
        total += weight.shape[:-1].numel() * form.row_bytes(weight.shape[-1])
    return total


def row(name, model_type, *sizes):
    shape = dict(zip(KEYS.split(), sizes, strict=True))
    config = transformers.AutoConfig.for_model(model_type, **shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    weights = [
        weight_bytes(model, *forms) for forms in [(BF16, BF16), METHODS["q8"], METHODS["q4"]]
    ]
    heads = config.num_hidden_layers * config.num_key_value_heads
    cache = heads * slab_bytes("INT16", config.head_dim) * CONTEXT // PAGE_TOKENS
    figures = [model.num_parameters() / 1e9, *(size / GIB for size in [*weights, cache])]
    return " | ".join(["", name, *(f"{figure:.2f}" for figure in figures), ""]).strip()


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        print(row(name, *shape))
