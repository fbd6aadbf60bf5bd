"""How each architecture's GGUF files differ from the usual, and from its safetensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from plancha.errors import ModelError, brief
from plancha.weights import gguf_settings
from plancha.weights.gguf_settings import Header
from plancha.weights.settings import Settings


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # of tensors
    # Its own keys, each with the config's name for it, or with none if `derive` reads it.
    keys: dict[str, str] = field(default_factory=dict)
    derive: Callable[[Header], dict[str, Any]] = lambda header: {}
    layers: str = "model.layers"
    pairs_adjacent: bool = False  # in the rows of the query and key projections


def _mlp(
    name: str, suffix: str, roles: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    return {
        f"ffn_{ours}{suffix}": f"{name}.{role}"
        for ours, role in zip(("gate", "up", "down"), roles, strict=True)
    }


def _state_space(name: str) -> dict[str, str]:
    roles = {"ssm_a": "A", "ssm_d": "D", "ssm_dt.bias": "dt_bias", "ssm_conv1d": "conv1d"}
    roles |= {"ssm_in": "in_proj", "ssm_norm": "norm", "ssm_out": "out_proj"}
    return {stored: f"{name}.{role}" for stored, role in roles.items()}


def _state_keys(*ours: str) -> dict[str, str]:
    keys = "ssm.group_count", "ssm.state_size", "ssm.time_step_rank", "ssm.conv_kernel"
    return dict(zip(keys, ours, strict=True)) | {"ssm.inner_size": ""}


_GEMMA_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_SIGMOID_KEYS = {
    "expert_count": "n_routed_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "nextn_predict_layers": "",
}
_SIGMOID_DEFAULTS = {
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1,
}
_QWEN35 = Family(
    "qwen3_5_text",
    {"norm_weights_include_one": True, "value_heads_alternate": True},
    _state_space("linear_attn")
    | _mlp("mlp.shared_expert", "_shexp")
    | {
        "attn_gate": "linear_attn.in_proj_z",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_beta_alpha": "linear_attn.in_proj_b_a",
        "ssm_in": "linear_attn.in_proj_qkvz",
    },
    _state_keys(
        "linear_num_key_heads",
        "linear_key_head_dim",
        "linear_num_value_heads",
        "linear_conv_kernel_dim",
    )
    | dict.fromkeys(
        ("attention.recurrent_layers", "full_attention_interval", "nextn_predict_layers"), ""
    )
    | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    gguf_settings.qwen35,
)
_CONNECTION_ROLES = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
    "down_inject": "down_and_inject",
}
_CONNECTIONS = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
    "nextn.hc_head": "hyper_connection_mixer",
}
_QWEN4 = Family(
    "qwen4_exp_text",
    _QWEN35.config | {"output_gate_type": "sigmoid"},
    _QWEN35.names
    | {
        f"{stored}_{role}": f"{name}.{part}"
        for stored, name in _CONNECTIONS.items()
        for role, part in _CONNECTION_ROLES.items()
    }
    | {f"indexer.{role}_proj": f"self_attn.indexer.{role}_proj" for role in "qk"}
    | {f"indexer.{role}_norm": f"self_attn.indexer.{role}_layernorm" for role in "qk"}
    | {f"ple_{role}": f"ple.{role}" for role in ("norm_key", "norm_query", "norm_conv", "conv1d")}
    | {"ple_key": "ple.key_proj", "ple_value": "ple.value_proj", "per_layer_token_embd": "ngrams"},
    _QWEN35.keys
    | dict.fromkeys(
        (
            "attention.compress_ratios",
            "embedding_length_per_layer_input",
            "ple.image_token_id",
            "ple.layers",
        ),
        "",
    )
    | {
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.eos_token_id": "eos_token_id",
        "ple.head_offsets": "ngram_heads_offsets",
        "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.layer_multipliers": "layer_multipliers",
        "ple.ngram_size": "ngram_size",
    },
    gguf_settings.qwen4,
)
_LFM_ROLES = "w1", "w3", "w2"
_LFM_NAMES = (
    _mlp("feed_forward", "", _LFM_ROLES)
    | {f"shortconv.{role}": f"conv.{role}" for role in ("conv", "in_proj", "out_proj")}
    | dict.fromkeys(("output_norm", "token_embd_norm"), "model.embedding_norm")
    | {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
)
_LFM2 = Family(
    "lfm2",
    names=_LFM_NAMES
    | _mlp("feed_forward.experts", "_exps")
    | {f"attn_{role}_norm": f"self_attn.{role}_layernorm" for role in "qk"}
    | {
        "attn_output": "self_attn.out_proj",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        "ffn_gate_inp": "feed_forward.gate",
        "ffn_gate_up_exps": "feed_forward.experts.gate_up_proj",
    },
    keys={"attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache"},
    derive=gguf_settings.lfm2,
)
_GRANITE_ROLES = "gate_proj", "up_proj", "output_linear"
_NEMOTRON_H = Family(
    "nemotron_h",
    _SIGMOID_DEFAULTS,
    _state_space("mixer")
    | _mlp("mixer", "")
    | _mlp("mixer.experts", "_exps")
    | _mlp("mixer.shared_experts", "_shexp")
    | {f"attn_{role}": f"mixer.{role}_proj" for role in "qkv"}
    | {
        "attn_norm": "norm",
        "attn_output": "mixer.o_proj",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_gate_inp": "mixer.gate",
        "output_norm": "model.norm_f",
        "token_embd": "model.embeddings",
    },
    _state_keys("n_groups", "ssm_state_size", "mamba_num_heads", "conv_kernel") | _SIGMOID_KEYS,
    gguf_settings.nemotron_h,
)
_ENCODER_KEYS = {"attention.causal": "", "attention.layer_norm_epsilon": "layer_norm_eps"}
_BERT = Family(
    "bert",
    names={
        "attn_k": "attention.self.key",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "attn_q": "attention.self.query",
        "attn_qkv": "attention.self.qkv",
        "attn_v": "attention.self.value",
        "cls": "pooler.dense",
        "cls.output": "classifier",
        "ffn_down": "output.dense",
        "ffn_up": "intermediate.dense",
        "layer_output_norm": "output.LayerNorm",
        "position_embd": "embeddings.position_embeddings",
        "token_embd": "embeddings.word_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "token_types": "embeddings.token_type_embeddings",
    },
    keys=_ENCODER_KEYS,
    derive=gguf_settings.bert,
    layers="encoder.layer",
)
_GEMMA3 = Family(
    "gemma3_text",
    {"norm_weights_include_one": True},
    _GEMMA_NAMES,
    {"rope.freq_base_swa": "rope_local_base_freq"},
    gguf_settings.gemma3,
)

_FAMILIES = {
    "bert": _BERT,
    "deepseek2": Family(
        "deepseek_v3",
        _SIGMOID_DEFAULTS | {"first_k_dense_replace": 0},
        _mlp("mlp.shared_experts", "_shexp")
        | {
            f"attn_{role}": f"self_attn.{role}_proj"
            for role in ("q_a", "q_b", "k_b", "v_b", "kv_b")
        }
        | {f"attn_{role}_norm": f"self_attn.{role}_layernorm" for role in ("q_a", "kv_a")}
        | {
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        },
        _SIGMOID_KEYS
        | dict.fromkeys(
            ("attention.key_length_mla", "expert_gating_func", "rope.scaling.yarn_log_multiplier"),
            "",
        )
        | {
            "attention.kv_lora_rank": "kv_lora_rank",
            "attention.q_lora_rank": "q_lora_rank",
            "leading_dense_block_count": "first_k_dense_replace",
        },
        gguf_settings.deepseek,
    ),
    "gemma-embedding": replace(
        _GEMMA3,
        config=_GEMMA3.config | {"use_bidirectional_attention": True},
        keys=_GEMMA3.keys
        | {f"dense_{at}_feat_{side}": "" for at in (2, 3) for side in ("in", "out")}
        | {"attention.causal": ""},
    ),
    "gemma3": _GEMMA3,
    "gemma4": Family(
        "gemma4_text",
        names=_GEMMA_NAMES
        | _mlp("experts", "_exps")
        | {f"post_ffw_norm_{at}": f"post_feedforward_layernorm_{at}" for at in (1, 2)}
        | {
            "ffn_down_exps.scale": "router.per_expert_scale",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_gate_up_exps": "experts.gate_up_proj",
            "inp_gate": "per_layer_input_gate",
            "layer_output_scale.weight": "layer_scalar",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "post_norm": "post_per_layer_input_norm",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "proj": "per_layer_projection",
        },
        keys=dict.fromkeys(
            ("attention.key_length_swa", "rope.dimension_count_swa", "rope.freq_base_swa"), ""
        )
        | {
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            "expert_count": "num_experts",
            "expert_used_count": "top_k_experts",
            "final_logit_softcapping": "final_logit_softcapping",
        },
        derive=gguf_settings.gemma4,
    ),
    "gpt-oss": Family("gpt_oss", {"gate_and_up_alternate": False}, {"ffn_gate_inp": "mlp.router"}),
    "gpt2": Family(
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
    "granite": Family(
        "granite",
        keys=gguf_settings.GRANITE_KEYS,
        derive=gguf_settings.granite,
        pairs_adjacent=True,
    ),
    "granitehybrid": Family(
        "granitemoehybrid",
        names=_state_space("mamba")
        | _mlp("shared_mlp", "", _GRANITE_ROLES)
        | _mlp("shared_mlp", "_shexp", _GRANITE_ROLES)
        | _mlp("block_sparse_moe", "_exps")
        | {
            "ffn_gate_inp": "block_sparse_moe.router.layer",
            "ffn_gate_up_exps": "block_sparse_moe.gate_up_proj",
        },
        keys=gguf_settings.GRANITE_KEYS
        | _state_keys("mamba_n_groups", "mamba_d_state", "mamba_n_heads", "mamba_d_conv")
        | {"expert_shared_feed_forward_length": "shared_intermediate_size"},
        derive=gguf_settings.granite_hybrid,
        pairs_adjacent=True,
    ),
    "lfm2": _LFM2,
    "lfm2moe": replace(
        _LFM2,
        model_type="lfm2_moe",
        config={"num_dense_layers": 0},
        keys=_LFM2.keys
        | {
            "expert_count": "num_experts",
            "expert_gating_func": "",
            "expert_weights_scale": "routed_scaling_factor",
            "leading_dense_block_count": "num_dense_layers",
        },
        derive=gguf_settings.lfm2_moe,
    ),
    "lfm3": Family(
        "lfm3",
        names=_LFM_NAMES
        | {
            "attn_gate": "self_attn.g_proj",
            "post_attention_norm": "post_operator_norm",
            "post_ffw_norm": "post_ffn_norm",
        },
        keys=_LFM2.keys | {"rope.freq_base_swa": ""},
        derive=lambda header: gguf_settings.lfm2(header) | gguf_settings.two_ropes(header),
    ),
    "llama": Family("llama", pairs_adjacent=True),
    "mistral3": Family(
        "ministral3",
        keys=dict.fromkeys(("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"), ""),
        derive=gguf_settings.ministral3,
        pairs_adjacent=True,
    ),
    "modern-bert": Family(
        "modernbert",
        names={
            "attn_norm": "attn_norm",
            "attn_output": "attn.Wo",
            "attn_qkv": "attn.Wqkv",
            "cls": "head.dense",
            "cls.norm": "head.norm",
            "cls.output": "classifier",
            "ffn_down": "mlp.Wo",
            "ffn_norm": "mlp_norm",
            "ffn_up": "mlp.Wi",
            "output_norm": "final_norm",
            "token_embd": "embeddings.tok_embeddings",
            "token_embd_norm": "embeddings.norm",
        },
        keys=_ENCODER_KEYS
        | {
            "attention.sliding_window": "local_attention",
            "hidden_activation": "hidden_act",
            "rope.freq_base": "global_rope_theta",
            "rope.freq_base_swa": "local_rope_theta",
        },
        derive=gguf_settings.modern_bert,
        layers="layers",
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "nomic-bert": replace(
        _BERT,
        model_type="nomic_bert",
        names=_BERT.names
        | _mlp("mlp", "", ("fc12", "fc11", "fc2"))
        | {f"attn_{role}": f"self_attn.{role}_proj" for role in "qkv"}
        | {
            "attn_output": "attn.out_proj",
            "attn_output_norm": "norm1",
            "attn_qkv": "attn.Wqkv",
            "layer_output_norm": "norm2",
        },
        layers="encoder.layers",
    ),
    "olmo2": Family(
        "olmo3",
        names={"post_ffw_norm": "post_feedforward_layernorm"},
        keys={"rope.freq_base_swa": ""},
        derive=gguf_settings.olmo3,
    ),
    "phi3": Family("phi3", names={"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3", names={"cls.output": "score"}, derive=gguf_settings.classifier),
    "qwen35": _QWEN35,
    "qwen35moe": replace(_QWEN35, model_type="qwen3_5_moe_text"),
    "qwen3moe": Family("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3next": replace(
        _QWEN35, model_type="qwen3_next", config={"norm_weights_include_one": True}
    ),
    "qwen3vl": Family("qwen3", keys={"n_deepstack_layers": ""}),
    "qwen3vlmoe": Family("qwen3_moe", {"norm_topk_prob": True}, keys={"n_deepstack_layers": ""}),
    "qwen4exp": _QWEN4,
    "smollm3": Family("smollm3", pairs_adjacent=True),
}


def read_family(metadata: Settings) -> Family:
    architecture = metadata.text("general.architecture")
    if architecture not in _FAMILIES:
        raise ModelError(
            f"{metadata.origin} has the unsupported architecture {brief(architecture)}; "
            f"supported: {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[architecture]
