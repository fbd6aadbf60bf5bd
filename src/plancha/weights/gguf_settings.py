"""The settings that no one key of a GGUF file gives, worked out for each architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plancha.errors import ModelError
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_GEMMA3_27B_LAYERS = 62
MAX_LAYERS = 4096
POOLING_MODES = {0: None, 1: "mean", 2: "cls", 3: "lasttoken", 4: None}
GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}


@dataclass(frozen=True)
class Header:
    """A file's keys, less their architecture's name, and the config that they have given so far."""

    keys: Settings
    tensors: Mapping[str, Tensor]
    config: Settings

    def layer_types(self, marks: Mapping[str, str], otherwise: str) -> list[str]:
        """Each layer's, by the first of some tensors that it has."""
        layers = range(min(self.config.size("num_hidden_layers"), MAX_LAYERS))
        return [
            next(
                (marks[role] for role in marks if f"blk.{at}.{role}.weight" in self.tensors),
                otherwise,
            )
            for at in layers
        ]

    def most(self, key: str) -> int:
        """Of a number that may be given for each layer."""
        return int(max(self.keys.items(key, int), default=0))

    def value_dim(self) -> int:
        return self.keys.size("ssm.inner_size") // self.keys.size("ssm.time_step_rank")


def gemma3(header: Header) -> dict[str, Any]:
    """The files leave the scale out. It is by the size of a head in all but the largest model."""
    config = header.config
    share = config.size("hidden_size") // config.size("num_attention_heads")
    is_largest = config.size("num_hidden_layers") == _GEMMA3_27B_LAYERS
    return {"query_pre_attn_scalar": share if is_largest else config.size("head_dim", share)}


def two_ropes(header: Header) -> dict[str, Any]:
    local = {"rope_theta": header.keys.number("rope.freq_base_swa", 1e4)}
    full = header.config.section("rope_parameters").values | {
        "rope_theta": header.keys.number("rope.freq_base")
    }
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def gemma4(header: Header) -> dict[str, Any]:
    keys, kinds = header.keys, header.config.items("layer_types", str)
    keys.expect("rope.dimension_count_swa", keys.size("attention.key_length_swa"))
    heads, widths = (
        keys.items(key, int) or [0] for key in ("attention.head_count_kv", "feed_forward_length")
    )
    full_dim = keys.size("attention.key_length")
    marks = {"attn_v": "value", "attn_k": "key"}
    return two_ropes(header) | {
        "head_dim": keys.size("attention.key_length_swa"),
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            str(at): {"num_key_value_heads": heads[at % len(heads)]}
            | ({"head_dim": full_dim} if kind == "full_attention" else {})
            for at, kind in enumerate(kinds)
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": "key" in header.layer_types(marks, ""),
        "enable_moe_block": bool(keys.values.get("expert_count")),
    }


def qwen35(header: Header) -> dict[str, Any]:
    kinds = header.layer_types({"ssm_out": "linear_attention"}, "full_attention")
    return {"layer_types": kinds, "linear_value_head_dim": header.value_dim()}


def qwen4(header: Header) -> dict[str, Any]:
    layers, own = header.keys.items("ple.layers", int, []), {}
    if layers:
        heads = len(header.keys.items("ple.head_offsets", int))
        own["ple_embed_dim"] = heads * header.keys.size("embedding_length_per_layer_input")
    ratio = header.most("attention.compress_ratios")
    return (
        qwen35(header)
        | own
        | {"ple_layer_ids": [at + 1 for at in layers], "indexer_compress_ratio": ratio}
    )


def lfm2(header: Header) -> dict[str, Any]:
    kinds = header.layer_types({"shortconv.conv": "conv"}, "")
    windows = header.config.items("layer_types", str, []) + ["full_attention"] * len(kinds)
    return {
        "layer_types": [kind or window for kind, window in zip(kinds, windows, strict=False)],
        "num_key_value_heads": header.most("attention.head_count_kv"),
    }


def lfm2_moe(header: Header) -> dict[str, Any]:
    header.keys.expect("expert_gating_func", 2)  # sigmoids
    return lfm2(header)


def granite(header: Header) -> dict[str, Any]:
    """As in llama.cpp, 0 stands for the usual value."""
    config, keys = header.config, GRANITE_KEYS.values()
    if config.text("model_type") == "granite":
        header.keys.expect("rope.scaling.finetuned", True)  # which here means that it has RoPE
    dim = config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))
    usual = dict.fromkeys(keys, 1) | {"attention_multiplier": max(1, dim) ** -0.5}
    return {key: config.values.get(key) or usual[key] for key in keys}


def granite_hybrid(header: Header) -> dict[str, Any]:
    has_rope = header.keys.flag("rope.scaling.finetuned", True)
    return granite(header) | {
        "layer_types": header.layer_types({"ssm_out": "mamba"}, "attention"),
        "mamba_d_head": header.value_dim(),
        "num_key_value_heads": header.most("attention.head_count_kv") or None,
        "num_local_experts": header.keys.get("expert_count", int, 0),
        "position_embedding_type": "rope" if has_rope else "nope",
    }


def nemotron_h(header: Header) -> dict[str, Any]:
    marks = {"ssm_out": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}
    epsilon = header.config.values.get("rms_norm_eps")
    return {
        "layers_block_type": header.layer_types(marks, "mlp"),
        "layer_norm_epsilon": header.config.values.get("layer_norm_epsilon", epsilon),
        "mamba_head_dim": header.value_dim(),
        "num_key_value_heads": header.most("attention.head_count_kv") or None,
        "rope_parameters": None,
    }


def _with_rope(header: Header, **changes: object) -> dict[str, Any]:
    return {"rope_parameters": header.config.section("rope_parameters").values | changes}


def ministral3(header: Header) -> dict[str, Any]:
    own = header.keys.values
    gain, beta = own.get("rope.scaling.yarn_log_multiplier"), own.get("attention.temperature_scale")
    return _with_rope(header, mscale=1, mscale_all_dim=gain, llama_4_scaling_beta=beta)


def deepseek(header: Header) -> dict[str, Any]:
    keys = header.keys
    keys.expect("expert_gating_func", 2)  # sigmoids
    suffix = "_mla" if "attention.key_length_mla" in keys else ""  # older files lack these
    turned, gain = (
        keys.size("rope.dimension_count"),
        keys.get("rope.scaling.yarn_log_multiplier", float, 0),
    )
    return _with_rope(header, mscale=10 * gain, mscale_all_dim=10 * gain) | {
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}") - turned,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
    }


def olmo3(header: Header) -> dict[str, Any]:
    header.keys.expect("rope.freq_base_swa", header.keys.values.get("rope.freq_base"))
    return {}


def classifier(header: Header) -> dict[str, Any]:
    if "cls.output.weight" not in header.tensors:
        return {}
    labels = header.keys.items("classifier.output_labels", str, [])
    return {
        "architectures": ["ForSequenceClassification"],
        "id2label": {str(at): label for at, label in enumerate(labels)},
    }


def bert(header: Header) -> dict[str, Any]:
    """RoBERTa's unused positions were cut off. DistilBERT is known by having no token types."""
    types = header.tensors.get("token_types.weight")
    if "cls.output.weight" in header.tensors and "cls.weight" not in header.tensors:
        raise ModelError(
            f"{header.keys.origin} has lost the first layer of its classifier in conversion, "
            "so its scores would be wrong; serve the model's safetensors instead"
        )
    own = {"type_vocab_size": types.rows if types else 0}
    return classifier(header) | own | {"pooler_activation": "tanh" if types else "relu"}


def modern_bert(header: Header) -> dict[str, Any]:
    keys = header.keys
    keys.expect("classifier.pooling_type", 1, 2)
    return classifier(header) | {
        "classifier_activation": keys.text("classifier.activation", "gelu"),
        "classifier_pooling": POOLING_MODES[keys.get("classifier.pooling_type", int, 1)],
        "global_attn_every_n_layers": keys.size("attention.sliding_window_pattern", 3),
        "layer_types": None,  # here the first of each period is global, not the last
        "rope_parameters": None,
    }
