"""The GGUF keys and tensors of published models, in the formats of Q4_K_M."""

from dataclasses import dataclass

# Each has its format, or the value that fills it, and its shape.
Tensors = dict[str, tuple[str | float, tuple[int, ...]]]

SMOLLM_VOCABULARY = 49_152


@dataclass(frozen=True)
class Layout:
    architecture: str
    keys: dict[str, object]
    ends: Tensors
    layers: list[Tensors]


def _sensitive(layer: int) -> str:
    return "Q6_K" if layer % 2 else "Q4_K"


def _keys(width: int, inner: object, heads: int, kv_heads: object, dim: int) -> dict[str, object]:
    return {
        "context_length": 32768,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }


def _expert_keys(experts: int, inner: int) -> dict[str, object]:
    keys = {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": inner}
    return keys if experts else {}


def _ends(vocabulary: int, width: int, is_tied: bool, norm: str = "output_norm") -> Tensors:
    head = "Q6_K", (vocabulary, width)
    ends = {"token_embd": head} if is_tied else {"token_embd": ("Q4_K", head[1]), "output": head}
    return ends | {norm: (0.1, (width,))}


def _attention(layer: int, width: int, heads: int, kv_heads: int, dim: int) -> Tensors:
    return {
        # Small norms keep each token's own embedding on top, so routing varies with it.
        "attn_norm": (0.002, (width,)),
        "attn_q": ("Q4_K", (heads * dim, width)),
        "attn_k": ("Q4_K", (kv_heads * dim, width)),
        "attn_v": (_sensitive(layer), (kv_heads * dim, width)),
        "attn_q_norm": (1.0, (dim,)),
        "attn_k_norm": (1.0, (dim,)),
        "attn_output": ("Q4_K", (width, heads * dim)),
    }


def _mlp(layer: int, width: int, inner: int, experts: int = 0, suffix: str = "") -> Tensors:
    stack, suffix = ((experts,), "_exps") if experts else ((), suffix)
    return {
        f"ffn_gate{suffix}": ("Q4_K", (*stack, inner, width)),
        f"ffn_up{suffix}": ("Q4_K", (*stack, inner, width)),
        f"ffn_down{suffix}": (_sensitive(layer), (*stack, width, inner)),
    } | ({"ffn_gate_inp": ("F32", (experts, width))} if experts else {})


def qwen3(layers: int, width: int, kv_heads: int, inner: int, experts: int = 0) -> Layout:
    return Layout(
        "qwen3moe" if experts else "qwen3",
        _keys(width, inner, 32, kv_heads, 128) | _expert_keys(experts, inner),
        _ends(SMOLLM_VOCABULARY, width, is_tied=False),
        [
            _attention(at, width, 32, kv_heads, 128)
            | {"ffn_norm": (0.02, (width,))}
            | _mlp(at, width, inner, experts)
            for at in range(layers)
        ],
    )


def qwen35(layers: int, width: int, inner: int, vocabulary: int, experts: int = 0) -> Layout:
    heads, value_heads, values = width // 128, width // 64, 2 * width
    channels = 2 * 16 * 128 + values

    def mixer(at: int) -> Tensors:
        if at % 4 == 3:
            gated = {"attn_q": ("Q4_K", (2 * heads * 256, width))}
            return _attention(at, width, heads, 2, 256) | gated
        return {
            "attn_norm": (0.002, (width,)),
            "attn_qkv": (_sensitive(at), (channels, width)),
            "attn_gate": ("Q4_K", (values, width)),
            "ssm_alpha": ("Q4_K", (value_heads, width)),
            "ssm_beta": ("Q4_K", (value_heads, width)),
            "ssm_a": (-0.1, (value_heads,)),
            "ssm_dt.bias": (0.0, (value_heads,)),
            "ssm_conv1d": ("F32", (channels, 4)),
            "ssm_norm": (1.0, (128,)),
            "ssm_out": ("Q4_K", (width, values)),
        }

    def mlp(at: int) -> Tensors:
        own = {"post_attention_norm": (0.02, (width,))} | _mlp(at, width, inner, experts)
        shared = _mlp(at, width, inner, suffix="_shexp") | {"ffn_gate_inp_shexp": ("F32", (width,))}
        return own | shared if experts else own

    keys = {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
        "full_attention_interval": 4,
    } | ({"expert_shared_feed_forward_length": inner} if experts else {})
    return Layout(
        "qwen35moe" if experts else "qwen35",
        _keys(width, inner, heads, 2, 256) | _expert_keys(experts, inner) | keys,
        _ends(vocabulary, width, is_tied=not experts),
        [mixer(at) | mlp(at) for at in range(layers)],
    )


def gemma4_e2b() -> Layout:
    width, vocabulary, inners = 1536, 262_144, [6144] * 15 + [12288] * 20
    slides = [at % 5 != 4 for at in range(35)]
    keys = {
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.shared_kv_layers": 20,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "embedding_length_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "rope.freq_base_swa": 1e4,
    }
    ends = {
        "per_layer_token_embd": ("Q6_K", (vocabulary, 35 * 256)),
        "per_layer_model_proj": ("Q4_K", (35 * 256, width)),
        "per_layer_proj_norm": (1.0, (256,)),
        "rope_freqs": (1.0, (256,)),
    }
    norms = "ffn_norm", "post_attention_norm", "post_ffw_norm", "post_norm"
    own = dict.fromkeys(norms, (0.02, (width,))) | {
        "inp_gate": ("Q4_K", (256, width)),
        "proj": ("Q4_K", (width, 256)),
        "layer_output_scale": (1.0, (1,)),
    }
    return Layout(
        "gemma4",
        _keys(width, inners, 8, 1, 512) | keys,
        _ends(vocabulary, width, is_tied=True) | ends,
        [
            own | _attention(at, width, 8, 1, 256 if slides[at] else 512) | _mlp(at, width, inner)
            for at, inner in enumerate(inners)
        ],
    )


def lfm2_1b() -> Layout:
    width, kv_heads = 2048, [8 * (at in (2, 5, 8, 10, 12, 14)) for at in range(16)]
    convolution = {
        "attn_norm": (0.02, (width,)),
        "shortconv.conv": ("F32", (width, 3)),
        "shortconv.in_proj": ("Q4_K", (3 * width, width)),
        "shortconv.out_proj": ("Q4_K", (width, width)),
    }
    return Layout(
        "lfm2",
        _keys(width, 8192, 32, kv_heads, 64) | {"shortconv.l_cache": 3},
        _ends(65_536, width, is_tied=True, norm="token_embd_norm"),
        [
            (_attention(at, width, 32, 8, 64) if attends else convolution)
            | {"ffn_norm": (0.02, (width,))}
            | _mlp(at, width, 8192)
            for at, attends in enumerate(kv_heads)
        ],
    )
