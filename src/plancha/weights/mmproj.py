"""llama.cpp's mmproj files in Hugging Face's terms, so that towers know only one set of names."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from plancha.errors import ModelError
from plancha.weights.formats import Floats
from plancha.weights.gguf_file import read_gguf
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor
from plancha.weights.vision_files import VisionFiles

# Each is a pattern for the start of a name, and what that becomes.
_SIGLIP = {
    r"v\.patch_embd": "embeddings.patch_embedding",
    r"v\.position_embd": "embeddings.position_embedding",
    r"v\.post_ln": "post_layernorm",
    r"v\.blk\.(\d+)\.attn_(q|k|v|out)": r"encoder.layers.\1.self_attn.\2_proj",
    r"v\.blk\.(\d+)\.ln(\d)": r"encoder.layers.\1.layer_norm\2",
    r"v\.blk\.(\d+)\.ffn_up": r"encoder.layers.\1.mlp.fc1",
    r"v\.blk\.(\d+)\.ffn_down": r"encoder.layers.\1.mlp.fc2",
    r"mm\.model\.fc": "modality_projection.proj",
    r"mm\.soft_emb_norm": "mm_soft_emb_norm",
    r"mm\.input_projection\.weight": "mm_input_projection_weight",
}
_QWEN = {
    r"v\.patch_embd": "patch_embed.proj",
    r"v\.position_embd": "pos_embed",
    r"v\.post_ln": "merger.norm",
    r"v\.blk\.(\d+)\.attn_qkv": r"blocks.\1.attn.qkv",
    r"v\.blk\.(\d+)\.attn_out": r"blocks.\1.attn.proj",
    r"v\.blk\.(\d+)\.ln(\d)": r"blocks.\1.norm\2",
    r"v\.blk\.(\d+)\.ffn_up": r"blocks.\1.mlp.linear_fc1",
    r"v\.blk\.(\d+)\.ffn_down": r"blocks.\1.mlp.linear_fc2",
    r"v\.deepstack\.(\d+)\.norm": r"deepstack_merger_list.\1.norm",
    r"v\.deepstack\.(\d+)\.fc(\d)": r"deepstack_merger_list.\1.linear_fc\2",
    r"mm\.0": "merger.linear_fc1",
    r"mm\.2": "merger.linear_fc2",
}
_GEMMA4 = {
    r"v\.patch_embd": "patch_embedder.input_proj",
    r"v\.position_embd\.weight": "patch_embedder.position_embedding_table",
    r"v\.(std_bias|std_scale)": r"\1",
    r"v\.blk\.(\d+)\.attn_([qkv])": r"encoder.layers.\1.self_attn.\2_proj",
    r"v\.blk\.(\d+)\.attn_out": r"encoder.layers.\1.self_attn.o_proj",
    r"v\.blk\.(\d+)\.attn_([qk])_norm": r"encoder.layers.\1.self_attn.\2_norm",
    r"v\.blk\.(\d+)\.ffn_(gate|up|down)": r"encoder.layers.\1.mlp.\2_proj",
    r"v\.blk\.(\d+)\.ln1": r"encoder.layers.\1.input_layernorm",
    r"v\.blk\.(\d+)\.ln2": r"encoder.layers.\1.pre_feedforward_layernorm",
    r"v\.blk\.(\d+)\.attn_post_norm": r"encoder.layers.\1.post_attention_layernorm",
    r"v\.blk\.(\d+)\.ffn_post_norm": r"encoder.layers.\1.post_feedforward_layernorm",
    r"mm\.input_projection": "embedding_projection",
}
_UNIFIED = {
    r"v\.patch_embd": "patch_dense",
    r"v\.patch_norm\.([12])": r"patch_ln\1",
    r"v\.patch_norm\.3": "pos_norm",
    r"v\.position_embd\.weight": "pos_embedding",
    r"mm\.input_projection": "embedding_projection",
}
# By projector type: the model's type, and its names.
_KINDS = {
    "gemma3": ("gemma3", _SIGLIP),
    "gemma4uv": ("gemma4_unified", _UNIFIED),
    "gemma4v": ("gemma4", _GEMMA4),
    "idefics3": ("idefics3", _SIGLIP),
    "qwen3vl_merger": ("qwen3_vl", _QWEN),
}
_KEYS = {
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "image_size": "image_size",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
}
_SOUND = ("a.", "mm.a.")


def read_mmproj(path: Path, text: Settings) -> VisionFiles:
    metadata, stored = read_gguf(path)
    if metadata.text("general.architecture") != "clip":
        raise ModelError(f"{path} is not an mmproj file")
    own = metadata.under("clip.vision.")
    own = own.with_defaults({"projector_type": metadata.values.get("clip.projector_type")})
    own.expect("projector_type", *_KINDS)
    kind, names = _KINDS[own.text("projector_type")]
    vision = {usual: own.values[key] for key, usual in _KEYS.items() if key in own}
    config: dict[str, Any] = {
        "model_type": kind,
        "text_config": text.values,
        "vision_config": vision,
    }
    processor = {key: own.values.get(key) for key in ("image_mean", "image_std")}
    tensors = {_renamed(x, names): each for x, each in stored.items() if not x.startswith(_SOUND)}

    if kind == "idefics3":
        config["scale_factor"] = own.size("projector.scale_factor", 2)
        side = own.size("image_size")
        processor["size"] = {"longest_edge": own.size("preproc_image_size", side)}
        processor["max_image_size"] = {"longest_edge": side}
    elif kind == "gemma3":
        across = (
            own.size("image_size")
            // own.size("patch_size")
            // own.size("projector.scale_factor", 4)
        )
        config["mm_tokens_per_image"] = across**2
        _change(tensors, "mm_soft_emb_norm.weight", lambda x: x - 1)
    elif kind == "qwen3_vl":
        marks = own.items("is_deepstack_layers", bool, [])
        vision["deepstack_visual_indexes"] = layers = [at for at, each in enumerate(marks) if each]
        tensors = _as_qwen(tensors, layers)
    else:
        # Only the models with an input for each layer keep their attention causal.
        is_causal = text.values.get("hidden_size_per_layer_input")
        config["text_config"] = text.values | {
            "use_bidirectional_attention": None if is_causal else "vision"
        }
        _as_gemma4(tensors)
    if names is _SIGLIP:
        tensors = _unswapped(tensors, own.size("embedding_length"))
    return VisionFiles(
        str(path), Settings(str(path), config), Settings(str(path), processor), tensors
    )


def _renamed(name: str, names: dict[str, str]) -> str:
    changed = (re.subn(rf"^{pattern}(?=\.|$)", usual, name) for pattern, usual in names.items())
    return next((new for new, count in changed if count), name)


def _change(tensors: dict[str, Tensor], name: str, change: Callable[[Floats], Floats]) -> None:
    if name in tensors:
        try:
            tensors[name] = Tensor.holding(name, change(tensors[name].values()))
        except ValueError as error:
            raise ModelError(
                f"the mmproj file gives {name} the shape {tensors[name].shape}"
            ) from error


def _unswapped(tensors: dict[str, Tensor], width: int) -> dict[str, Tensor]:
    """Older files call each of an MLP's layers by the other's name."""
    first = tensors.get("encoder.layers.0.mlp.fc1.weight")
    if not first or first.columns == width:
        return tensors
    other = {"fc1": "fc2", "fc2": "fc1"}
    return {re.sub("fc[12]", lambda x: other[x[0]], name): each for name, each in tensors.items()}


def _as_qwen(tensors: dict[str, Tensor], deepstack: list[int]) -> dict[str, Tensor]:
    if later := tensors.pop("patch_embed.proj.weight.1", None):
        _change(tensors, "patch_embed.proj.weight", lambda x: np.stack([x, later.values()], 2))
    places = {f"list.{layer}.": f"list.{at}." for at, layer in enumerate(deepstack)}
    return {
        re.sub(r"list\.\d+\.", lambda x: places.get(x[0], x[0]), name): each
        for name, each in tensors.items()
    }


def _as_gemma4(tensors: dict[str, Tensor]) -> None:
    """The file has a patch's colours apart, where the model has each pixel's together."""

    def by_pixel(x: Floats) -> Floats:
        return x.reshape(*x.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(x.shape)

    _change(tensors, "patch_embedder.input_proj.weight", lambda x: by_pixel(x.reshape(len(x), -1)))
    for name in ("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias"):
        _change(tensors, name, by_pixel)
    _change(tensors, "pos_embedding", lambda x: x.transpose(1, 0, 2))
