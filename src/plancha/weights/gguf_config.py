"""A GGUF model's metadata as a config. Each of its architecture's keys is used or refused."""

import math
from typing import Any

from plancha.errors import ModelError, brief
from plancha.weights.gguf_families import Family, read_family
from plancha.weights.gguf_model import ROPE_TENSORS
from plancha.weights.gguf_settings import MAX_LAYERS, Header
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_CONFIG_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.rope_pattern": "no_rope_layers",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.global.freq_base": "rope_theta",  # Ollama's names for the last two
    "rope.local.freq_base": "rope_local_base_freq",
}
_ROPE_KEYS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.dimension_count": "rotary_dim",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Those that the functions below read, and the pooling, which is read when it is needed.
_INTERPRETED_KEYS = {
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "pooling_type",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
}
# By their beginnings: keys that restate what the tensors show, or do not bear on text.
_HARMLESS_KEYS = (
    "attention.value_length",
    "classifier.",
    "embedding_length_out",
    "expert_shared_feed_forward_length",
    "mm.",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "use_parallel_residual",  # Qwen1.5's files have it, to no effect
    "vision.",
    "vocab_size",
)
# What is not implemented, with the values that ask for none of it. Any other key must be 0,
# which is llama.cpp's way to leave a thing out.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "attention.causal": [True],
    "embedding_scale": [0, 1],
    "expert_gating_func": [0, 1, 3],  # softmax, before or after the choice
    "expert_group_count": [0, 1],
    "expert_group_used_count": [0, 1],
    "expert_weights_norm": [True],
    "expert_weights_scale": [0, 1],
    "logit_scale": [0, 1],
    "residual_scale": [0, 1],
    "rope.scaling.yarn_ext_factor": [-1, 1],
    "tensor_data_layout": ["reference", "Meta AI original pth"],
}


def translate_config(metadata: Settings, tensors: dict[str, Tensor]) -> Settings:
    metadata.expect("general.type", "model")
    family = read_family(metadata)
    own = metadata.under(metadata.text("general.architecture") + ".")
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.origin} has no token embedding, so it is no language model")
    metadata.expect("prism.hadamard.version")  # the weights are rotated
    _refuse_unread_keys(own, family)

    keys = _CONFIG_KEYS | family.keys
    config = family.config | {
        ours: own.values[key] for key, ours in keys.items() if ours and key in own
    }
    config |= _windows(own, family)
    config |= {
        "model_type": family.model_type,
        "vocab_size": tensors["token_embd.weight"].rows,
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": _rope(own, tensors, family),
    }
    if "rope.scaling.original_context_length" in own:
        config["original_max_position_embeddings"] = None  # or Phi-3's default would prevail
    if "nextn_predict_layers" in family.keys:  # the last blocks only draft tokens
        config["num_hidden_layers"] = own.size("block_count") - own.get(
            "nextn_predict_layers", int, 0
        )
    usual = Settings(metadata.origin, config)
    return usual.with_changes(family.derive(Header(own, tensors, usual)))


def _refuse_unread_keys(own: Settings, family: Family) -> None:
    known = _CONFIG_KEYS.keys() | _ROPE_KEYS.keys() | _INTERPRETED_KEYS
    for key, value in own.values.items():
        if key in family.keys:
            continue
        if key in _NEUTRAL_VALUES:
            own.expect(key, *_NEUTRAL_VALUES[key])
        elif not (key in known or key.startswith(_HARMLESS_KEYS) or _is_zero(value)):
            raise ModelError(
                f"{own.origin} sets {brief(key)} to {brief(value)}, which is not supported"
            )
    # These have a meaning here in only some architectures.
    if "rope.freq_base_swa" not in family.keys:
        own.expect("rope.freq_base_swa", own.values.get("rope.freq_base"))
    if family.model_type != "smollm3" and not all(own.items("attention.rope_pattern", bool, [])):
        own.expect("attention.rope_pattern")
    if family.pairs_adjacent:
        share = own.size("embedding_length") // own.size("attention.head_count")
        own.expect("rope.dimension_count", own.size("attention.key_length", share))


def _is_zero(value: object) -> bool:
    return type(value) in (int, float) and value == 0


def _windows(own: Settings, family: Family) -> dict[str, Any]:
    if not (window := own.values.get("attention.sliding_window")):
        return {"sliding_window": None}
    # A Mistral has the architecture llama, and its window in every layer.
    match own.values.get(
        "attention.sliding_window_pattern",
        0 if family.model_type in ("llama", "ministral3") else None,
    ):
        case list(slides):
            pass
        case int(period):  # the last layer of each period has none
            layers = range(1, min(own.size("block_count"), MAX_LAYERS) + 1)
            slides = [not period or layer % period for layer in layers]
        case None if family.model_type in ("gemma3_text", "gpt_oss", "modernbert", "phi3"):
            return {"sliding_window": window}
        case None if own.size("attention.sliding_window") >= own.size("context_length"):
            return {"sliding_window": None}
        case _:
            raise ModelError(
                f"{own.origin} sets attention.sliding_window, but does not say for which layers"
            )
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return {"sliding_window": window, "layer_types": kinds}


def _rope(own: Settings, tensors: dict[str, Tensor], family: Family) -> dict[str, Any]:
    rope = {ours: own.values[key] for key, ours in _ROPE_KEYS.items() if key in own}
    for name, ours in ROPE_TENSORS.items():
        if name in tensors and tensors[name].nbytes:
            rope[ours] = tensors[name].values().tolist()
    if family.model_type == "gpt_oss":
        rope.setdefault("truncate", False)  # its first files had no key for this

    kind = own.text("rope.scaling.type", "linear")
    factor = own.values.get("rope.scaling.factor", own.values.get("rope.scale_linear"))
    is_off = kind == "none" or (kind in ("linear", "yarn") and not factor)
    rope |= {"rope_type": "default"} if is_off else {"rope_type": kind, "factor": factor or None}
    if "long_factor" in rope:
        rope["attention_factor"] = own.values.get("rope.scaling.attn_factor")
        return rope
    own.expect("rope.scaling.attn_factor", 1)
    if rope["rope_type"] == "yarn":
        rope["attention_factor"] = _yarn_magnitude(own, factor)
    return rope


def _yarn_magnitude(own: Settings, factor: object) -> float | None:
    """YaRN's attention factor, or None for the default.

    The converter writes one key for both `attention_factor`, which replaces the usual magnitude,
    and `attn_factor`, which transformers and llama.cpp ignore. DeepSeek sets the second to the
    reciprocal of the usual magnitude, by which it can be told.
    """
    key = "rope.scaling.yarn_attn_factor"
    if own.values.get(key, -1) == -1 or not isinstance(factor, int | float):
        return None
    usual = 1 + 0.1 * math.log(max(1, factor))
    return None if math.isclose(own.number(key) * usual, 1, rel_tol=1e-6) else own.number(key)
