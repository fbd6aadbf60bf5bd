"""Writing a Llama folder as a GGUF file, with the gguf package."""

import json
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

from plancha.weights.formats import FORMATS, GGUF_FORMATS

Type = gguf.GGMLQuantizationType


def random_blocks(type_name, rows, columns, seed=0):
    """Bytes that use every code of a type, in weights of the usual size. Few have an encoder."""
    return _random_blocks(type_name, rows, columns, seed).copy()


@cache
def _random_blocks(type_name, rows, columns, seed):
    rng = np.random.default_rng(seed)
    if type_name in GGUF_FORMATS or type_name not in FORMATS:
        block_columns, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
        decode = partial(gguf.dequantize, qtype=Type[type_name])
    else:
        ours = FORMATS[type_name]
        block_columns, block_bytes = ours.block_columns, ours.block.itemsize
        decode = lambda data: ours.decode(data.view(ours.block))  # noqa: E731
    wanted = rows * columns // block_columns
    found = np.empty((0, block_bytes), np.uint8)
    while len(found) < wanted:
        blocks = rng.integers(0, 256, (8 * wanted, block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(decode(blocks))
        peaks, has_subnormal = sizes.max(axis=1), ((sizes > 0) & (sizes < 2**-126)).any(axis=1)
        found = np.concatenate([found, blocks[(peaks > 0.1) & (peaks < 0.3) & ~has_subnormal]])
    return found[:wanted].reshape(rows, -1)


def write_gguf(
    folder,
    path,
    matrix_type="F32",
    vocabulary_type=None,
    pre="gpt-2",
    edit=None,
    fuse_qkv=False,
    **split,
):
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama", **split)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    add_vocabulary(writer, folder, config, pre)

    # Phi-3's files name the fused projection as Llama's do, and older packages know only theirs.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    names.mapping |= gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.PHI3, config["num_hidden_layers"]
    ).mapping
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):
            values = (
                values.reshape(count, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            )
        tensors[name] = values
    for name in [name for name in tensors if fuse_qkv and "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv_proj")] = np.concatenate(parts)
    for name, values in tensors.items():
        kind = matrix_type if ".layers." in name else vocabulary_type or matrix_type
        kind = kind if values.ndim == 2 else "F32"
        try:
            data = gguf.quantize(values, Type[kind])
        except NotImplementedError:
            data = random_blocks(kind, *values.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=Type[kind])
    if edit:
        edit(writer)
    return finish(writer, path)


def add_vocabulary(writer, folder, config, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    pieces = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(pieces)
    writer.add_token_types([3 if token in special else 1 for token in range(len(pieces))])
    writer.add_add_bos_token("TemplateProcessing" in json.dumps(tokenizer["post_processor"]))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
