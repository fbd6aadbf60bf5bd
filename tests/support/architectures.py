"""Small configs that use what is particular to each architecture."""

from tests.support.models import TINY, write_model

WINDOW = {"sliding_window": 45}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 9.0, 9.5],
}
GEMMA = WINDOW | {
    "head_dim": 32,
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 32,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 96,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 32,
}
QWEN4 = DELTA | {
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "rope_parameters": DELTA["rope_parameters"] | {"partial_rotary_factor": 0.25},
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # so many that no two groups tie at a score of zero
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ple_embed_dim": 128,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}
QWEN_VL = TINY | {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]},
}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 300,
    "final_logit_softcapping": 6.0,
    "pad_token_id": 2,
}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
GRANITE_HYBRID = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 64,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
NEMOTRON = {
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 32,
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.7,
}
LATENT = SIGMOID_EXPERTS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}

ARCHITECTURES = {
    "llama": ("llama", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}),
    "qwen3_moe_partly_dense": (
        "qwen3_moe",
        EXPERTS | {"moe_intermediate_size": 40, "mlp_only_layers": [0]},
    ),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gemma3_multimodal": (
        "gemma3",
        {
            "text_config": TINY | GEMMA | {"query_pre_attn_scalar": 20},
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
        },
    ),
    "phi3": ("phi3", WINDOW | {"original_max_position_embeddings": 1024}),
    "phi4_mini": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 700}),
    "gpt_oss": (
        "gpt_oss",
        WINDOW
        | EXPERTS
        | {"head_dim": 16, "swiglu_limit": 2.0, "rope_parameters": YARN | {"truncate": False}},
    ),
    "gpt2": ("gpt2", {"num_key_value_heads": 6}),
    "qwen3_5": (
        "qwen3_5",
        {"text_config": TINY | DELTA | {"linear_num_value_heads": 6}, "vision_config": QWEN_VISION},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA | QWEN_EXPERTS | {"rope_parameters": None}),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4_moe": (
        "qwen4_exp_text",
        QWEN4 | QWEN_EXPERTS | NGRAMS | {"output_gate_type": "sigmoid"},
    ),
    "gemma4_shared": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "global_head_dim": 512,
        },
    ),
    "gemma4_moe": (
        "gemma4",
        {
            "text_config": TINY
            | GEMMA4
            | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 6}
            | {"top_k_experts": 2, "moe_intermediate_size": 64}
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        },
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4),
    "lfm2": ("lfm2", LFM | {"block_multiple_of": 32}),
    "lfm2_moe": (
        "lfm2_moe",
        LFM
        | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 64},
    ),
    "lfm3": (
        "lfm3",
        WINDOW
        | {"num_hidden_layers": 3, "head_dim": 32}
        | {"layer_types": ["conv", "sliding_attention", "full_attention"]},
    ),
    "granite": ("granite", GRANITE),
    "granite_hybrid": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "granite_hybrid_moe": (
        "granitemoehybrid",
        GRANITE_HYBRID | EXPERTS | {"intermediate_size": 64, "position_embedding_type": "rope"},
    ),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M-M*", "num_hidden_layers": 4},
    ),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | SIGMOID_EXPERTS
        | {
            "hybrid_override_pattern": "ME*E",
            "num_hidden_layers": 4,
            "moe_shared_expert_intermediate_size": 32,
        },
    ),
    "ministral3": (
        "mistral3",
        {
            "text_config": TINY
            | {"model_type": "ministral3", "head_dim": 32}
            | {"rope_parameters": YARN | MSCALES | {"llama_4_scaling_beta": 0.3}},
            "vision_config": VISION,
        },
    ),
    "qwen3_vl": ("qwen3_vl", {"text_config": QWEN_VL, "vision_config": QWEN_VISION}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        {"text_config": QWEN_VL | QWEN_EXPERTS, "vision_config": QWEN_VISION},
    ),
    "olmo3": (
        "olmo3",
        WINDOW
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": YARN,
            "rope_theta": 5e5,
        },
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "q_lora_rank": None}
        | {"rope_parameters": YARN | MSCALES},
    ),
}


def write_architecture(folder, name, **changes):
    model_type, config = ARCHITECTURES[name]
    return write_model(folder, model_type, **config | changes)
