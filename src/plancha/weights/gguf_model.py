"""A GGUF model's tensors in Hugging Face's terms, so that models know only one set of names."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plancha.errors import ModelError, brief
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
_TENSOR_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}


@dataclass(frozen=True)
class Quirks:
    """How one architecture's GGUF files differ from the usual, and from its safetensors."""

    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    layers: str = "model.layers"
    pairs_adjacent: bool = False  # in the rows of the query and key projections


_QUIRKS = {
    "llama": Quirks("llama", pairs_adjacent=True),
    "smollm3": Quirks("smollm3", pairs_adjacent=True),
    "qwen2": Quirks("qwen2"),
    "qwen3": Quirks("qwen3"),
    "qwen3moe": Quirks("qwen3_moe", {"norm_topk_prob": True}),
    "gpt-oss": Quirks("gpt_oss", {"gate_and_up_alternate": False}, {"ffn_gate_inp": "mlp.router"}),
    "phi3": Quirks("phi3", names={"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Quirks(
        "gemma3_text",
        {"norm_weights_include_one": True},
        {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
    ),
    "gpt2": Quirks(
        "gpt2",
        {"matrices_are_by_output": True},
        {
            "token_embd": "wte",
            "position_embd": "wpe",
            "output_norm": "ln_f",
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        layers="h",
    ),
}


def read_quirks(metadata: Settings) -> Quirks:
    architecture = metadata.text("general.architecture")
    if architecture not in _QUIRKS:
        raise ModelError(
            f"{metadata.origin} has the unsupported architecture {brief(architecture)}; "
            f"supported: {', '.join(sorted(_QUIRKS))}"
        )
    return _QUIRKS[architecture]


def translate_tensors(
    metadata: Settings, config: Settings, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    quirks = read_quirks(metadata)
    names = _TENSOR_NAMES | quirks.names
    queries = config.size("num_attention_heads")
    keys = config.size("num_key_value_heads", queries)
    # The heads that RoPE turns, and those that follow them unturned.
    heads = {"attn_q": (queries, 0), "attn_k": (keys, 0), "attn_qkv": (queries + keys, keys)}
    translated = {}
    for stored, tensor in tensors.items():
        if stored in ROPE_TENSORS:
            continue
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.weight|\.bias)", stored)
        layer, role, suffix = match.groups() if match else (None, "", "")
        name = stored
        if role in names:
            prefix = f"{quirks.layers}.{layer}." if layer else ""
            name = prefix + names[role] + ("" if role == "attn_sinks" else suffix)
        if name in translated:
            raise ModelError(
                f"{metadata.origin} has the tensor {brief(stored)}, whose place another has taken"
            )
        if quirks.pairs_adjacent and role in heads:
            tensor = _separate_pairs(tensor, *heads[role])
        translated[name] = replace(tensor, name=name)
    return translated


def _separate_pairs(tensor: Tensor, turned: int, unturned: int) -> Tensor:
    heads = turned + unturned
    outputs = tensor.shape[0] if tensor.nbytes and len(tensor.shape) in (1, 2) else 0
    if not outputs or outputs % (2 * heads):
        raise ModelError(f"{brief(tensor.name)} of shape {tensor.shape} cannot have {heads} heads")
    order = np.arange(outputs).reshape(heads, -1)
    order[:turned] = np.hstack([order[:turned, 0::2], order[:turned, 1::2]])
    return tensor.take(order.ravel())
