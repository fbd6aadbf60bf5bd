"""Write GGUF files in the shapes of published models, with random weights, for speed alone.

Large models keep a quarter or a fifth of their layers. SmolLM2's vocabulary is a like part of the
real one, so the output head keeps about its share. Run get_peers.sh first.
"""

from pathlib import Path

import click
import gguf
import numpy as np
from layouts import SMOLLM_VOCABULARY, Layout, gemma4_e2b, lfm2_1b, qwen3, qwen35

from plancha.weights.formats import FORMATS

_SPREAD = 0.03  # the weights' standard deviation

SHAPES = {
    "8B": qwen3(9, 4096, 8, 12288),  # Qwen3-8B
    "A3B": qwen3(12, 2048, 4, 768, experts=128),  # Qwen3-30B-A3B
    "Qwen3.5-0.8B": qwen35(24, 1024, 3584, 248_320),
    "Qwen3.5-A3B": qwen35(8, 2048, 512, SMOLLM_VOCABULARY, experts=256),
    "Gemma4-E2B": gemma4_e2b(),
    "LFM2.5-1.2B": lfm2_1b(),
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


def write(path: Path, layout: Layout, tokenizer: dict[str, gguf.ReaderField]) -> None:
    writer, rng = gguf.GGUFWriter(path, layout.architecture), np.random.default_rng(0)
    for key, value in (layout.keys | {"block_count": len(layout.layers)}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        name = f"{layout.architecture}.{key}"
        writer.add_key_value(name, value, kind or gguf.GGUFValueType.get_type(value))
    extra = range(layout.ends["token_embd"][1][0] - SMOLLM_VOCABULARY)
    padding = {"tokens": [f"extra{at}" for at in extra], "token_type": [1] * len(extra)}
    for key, field in tokenizer.items():
        more = padding.get(key.removeprefix("tokenizer.ggml."))
        writer.add_key_value(
            key, field.contents() + more if more else field.contents(), *field.types
        )

    tensors = layout.ends | {
        f"blk.{at}.{name}": each
        for at, layer in enumerate(layout.layers)
        for name, each in layer.items()
    }
    for stem, (kind, size) in tensors.items():
        name = stem if stem.endswith((".ssm_a", ".bias")) else f"{stem}.weight"
        if kind == "F32":
            writer.add_tensor(name, rng.standard_normal(size, np.float32))
        elif isinstance(kind, str):
            weights = random_weights(rng, kind, size)
            writer.add_tensor(name, weights, raw_dtype=gguf.GGMLQuantizationType[kind])
        else:
            writer.add_tensor(name, np.full(size, kind, np.float32))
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
