"""The share of each layer's attention that a fifth of the keys can cover, as they are chosen.

It is taken in transformers, at the answers of `plancha kv compare`. It needs the extra `dev`.
"""

from pathlib import Path
from typing import Any

import click
import torch
import transformers

from plancha.backends.calibration import hadamard_matrix
from plancha.tuning.kv_trials import RecallTest

_PROMPT, _SHARE, _RECENT = 1024, 0.2, 16


def in_4_bits(x: torch.Tensor) -> torch.Tensor:
    least = x.amin(-1, keepdim=True)
    step = (x.amax(-1, keepdim=True) - least) / 15
    return ((x - least) / step).round() * step + least


def covers(
    queries: torch.Tensor, keys: torch.Tensor, rows: torch.Tensor
) -> dict[str, torch.Tensor]:
    """For each query head. The queries are [KV head, group, token, dim]."""
    dim, back = keys.shape[-1], rows[:, None] - torch.arange(keys.shape[1])
    sample, asked = queries[:, :, :_PROMPT].flatten(1, 2), queries[:, :, rows]
    skew = torch.linalg.eigh(sample.mT @ sample).eigenvectors[..., -dim // 4 :]
    turn, mean = torch.tensor(hadamard_matrix(dim)), keys[:, :_PROMPT].mean(1, keepdim=True)

    def scores(seen: torch.Tensor) -> torch.Tensor:
        return (asked @ seen[:, None].mT / dim**0.5).masked_fill(back < 0, -torch.inf)

    def cover(promise: torch.Tensor) -> torch.Tensor:
        promise = promise + 10 * ((back >= 0) & (back < _RECENT))
        chosen = promise.topk(int(_SHARE * keys.shape[1])).indices[:, None]
        return true.take_along_dim(chosen, -1).sum(-1).mean(-1)

    def by_sketch(seen: torch.Tensor) -> torch.Tensor:
        return cover((scores(seen) - scores(seen).amax(-1, keepdim=True)).exp().amax(1))

    true = scores(keys).softmax(-1)
    return {
        "the best choice": cover(true.sum(1)),
        "4 bits": by_sketch(in_4_bits((keys - mean) @ turn) @ turn),
        "a quarter of the columns": by_sketch(keys @ skew @ skew.mT),
    }


@click.command(help=__doc__)
@click.argument("model")
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@torch.no_grad()
def main(model: str, text: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    test = RecallTest.of(encode(text.read_text()), encode, _PROMPT, 1024)
    rows = torch.tensor([position - 1 for answer in test.answers for position in answer])

    def attend(layer: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> tuple[Any, None]:
        found = covers(q[0].unflatten(0, (k.shape[1], -1)), k[0], rows).items()
        shown = (f"{name} {x.mean():.1%} (worst head {x.min():.0%})" for name, x in found)
        click.echo(f"layer {layer.layer_idx:2}: {', '.join(shown)}")
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2), None

    transformers.AttentionInterface.register("observed", attend)
    options = {"dtype": torch.float32, "attn_implementation": "observed"}
    transformers.AutoModel.from_pretrained(model, **options)(torch.tensor([test.tokens]))


if __name__ == "__main__":
    main()
