"""Write GGUF files in the shapes of large models, with random weights, for speed alone.

Each has a quarter of its model's layers, in the formats of Q4_K_M. SmolLM2's vocabulary is a third
of the real one, so the output head keeps about its share. Run get_peers.sh first.
"""

from dataclasses import dataclass
from pathlib import Path

import click
import gguf
import numpy as np

from plancha.weights.formats import FORMATS

_HEAD_DIM = 128
_SPREAD = 0.03  # the weights' standard deviation


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    experts: int = 0
    chosen: int = 0


SHAPES = {
    "8B": Shape(9, 4096, 32, 8, 12288),  # Qwen3-8B
    "A3B": Shape(12, 2048, 32, 4, 768, experts=128, chosen=8),  # Qwen3-30B-A3B
}


def random_weights(rng: np.random.Generator, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """Uniform codes around zero. Off centre, every token would choose the same experts."""
    block = FORMATS[kind].block
    blocks = np.frombuffer(rng.bytes(np.prod(shape) // 256 * block.itemsize), block).copy()
    if kind == "Q4_K":
        blocks["factors"] = 0xFFFFFFFF
        blocks["scale"] = step = _SPREAD / 4.6 / 63
        blocks["depth"] = 7.5 * step
    else:
        blocks["scale"] = _SPREAD / 18.5 / 74
    return blocks.view(np.uint8).reshape(*shape[:-1], -1)


def tensors_of(shape: Shape, vocabulary: int) -> dict[str, tuple[str | float, tuple[int, ...]]]:
    """Each has its format, or the value that fills it, and its shape."""
    width, inner = shape.width, shape.inner
    queries, keys = shape.heads * _HEAD_DIM, shape.kv_heads * _HEAD_DIM
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    tensors = {
        "token_embd": ("Q4_K", (vocabulary, width)),
        "output_norm": (0.1, (width,)),
        "output": ("Q6_K", (vocabulary, width)),
    }
    for layer in range(shape.layers):
        sensitive = "Q6_K" if layer % 2 else "Q4_K"
        own = {
            # Small norms keep each token's own embedding on top, so routing varies with it.
            "attn_norm": (0.002, (width,)),
            "attn_q": ("Q4_K", (queries, width)),
            "attn_k": ("Q4_K", (keys, width)),
            "attn_v": (sensitive, (keys, width)),
            "attn_q_norm": (1.0, (_HEAD_DIM,)),
            "attn_k_norm": (1.0, (_HEAD_DIM,)),
            "attn_output": ("Q4_K", (width, queries)),
            "ffn_norm": (0.02, (width,)),
            f"ffn_gate{suffix}": ("Q4_K", (*stack, inner, width)),
            f"ffn_up{suffix}": ("Q4_K", (*stack, inner, width)),
            f"ffn_down{suffix}": (sensitive, (*stack, width, inner)),
        } | ({"ffn_gate_inp": ("F32", (shape.experts, width))} if shape.experts else {})
        tensors |= {f"blk.{layer}.{name}": each for name, each in own.items()}
    return tensors


def write(path: Path, shape: Shape, tokenizer: dict[str, gguf.ReaderField]) -> None:
    architecture = "qwen3moe" if shape.experts else "qwen3"
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    sizes = {
        "block_count": shape.layers,
        "context_length": 32768,
        "embedding_length": shape.width,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": _HEAD_DIM,
        "attention.value_length": _HEAD_DIM,
        "expert_count": shape.experts,
        "expert_used_count": shape.chosen,
        "expert_feed_forward_length": shape.experts and shape.inner,
    }
    for key in filter(sizes.get, sizes):
        writer.add_uint32(f"{architecture}.{key}", sizes[key])
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    for key, field in tokenizer.items():
        writer.add_key_value(key, field.contents(), *field.types)

    vocabulary = len(tokenizer["tokenizer.ggml.tokens"].data)
    for name, (kind, size) in tensors_of(shape, vocabulary).items():
        if kind == "F32":
            writer.add_tensor(f"{name}.weight", rng.standard_normal(size, np.float32))
        elif isinstance(kind, str):
            weights = random_weights(rng, kind, size)
            writer.add_tensor(f"{name}.weight", weights, raw_dtype=gguf.GGMLQuantizationType[kind])
        else:
            writer.add_tensor(f"{name}.weight", np.full(size, kind, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(SHAPES)))
def main(peers: Path, names: tuple[str, ...]) -> None:
    fields = gguf.GGUFReader(peers / "gguf/360M-Q4_0.gguf").fields
    tokenizer = {key: field for key, field in fields.items() if key.startswith("tokenizer.")}
    for name in names or SHAPES:
        path, partial = peers / f"gguf/{name}-Q4_K_M.gguf", peers / "gguf/partial"
        click.echo(f"Writing {path}")
        write(partial, SHAPES[name], tokenizer)
        partial.rename(path)


if __name__ == "__main__":
    main()
