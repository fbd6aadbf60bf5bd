"""A GGUF model's tensors in Hugging Face's terms, so that models know only one set of names."""

import re
from dataclasses import replace

import numpy as np

from plancha.errors import ModelError, brief
from plancha.weights.gguf_families import read_family
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_NAME = re.compile(r"^(?:blk\.(\d{1,9})\.)?((.*?)(\.weight|\.bias)?)$")
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
# A key with no suffix stands for a weight and its bias.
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
    "attn_sinks.weight": "self_attn.sinks",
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
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
}


def translate_tensors(
    metadata: Settings, config: Settings, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    family = read_family(metadata)
    names = _TENSOR_NAMES | family.names
    queries = config.size("num_attention_heads")
    keys = config.size("num_key_value_heads", queries)
    # The heads that RoPE turns, and those that follow them unturned.
    heads = {"attn_q": (queries, 0), "attn_k": (keys, 0), "attn_qkv": (queries + keys, keys)}
    own = metadata.under(metadata.text("general.architecture") + ".")
    has_drafts, translated = own.values.get("nextn_predict_layers"), {}
    for stored, tensor in tensors.items():
        if stored in ROPE_TENSORS:
            continue
        layer, whole, role, suffix = _NAME.findall(stored)[0] if stored.isprintable() else [""] * 4
        name, prefix = stored, f"{family.layers}.{layer}." if layer else ""
        if has_drafts and layer and (draft := int(layer) - config.size("num_hidden_layers")) >= 0:
            name = (prefix := f"mtp.layers.{draft}.") + whole
        if whole in names:
            name = prefix + names[whole]
        elif role in names:
            name = prefix + names[role] + suffix
        if name in translated:
            raise ModelError(
                f"{metadata.origin} has the tensor {brief(stored)}, whose place another has taken"
            )
        if family.pairs_adjacent and role in heads:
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
