"""ONNX Runtime and OpenVINO, in the peers' environment. It reads texts a line, and embeds them."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import nncf
import numpy as np
import onnxruntime
import openvino
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

Feed = dict[str, np.ndarray]
Network = Callable[[Feed], np.ndarray]

_INPUTS = ["input_ids", "attention_mask"]
# Of sizes from 128 to 2,048, batches of about this many tokens were the fastest.
_BATCH_TOKENS = 512


class States(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export(name: str, folder: Path, samples: list[Feed]) -> None:
    plain, axes = folder / "float.onnx", {each: {0: "texts", 1: "tokens"} for each in _INPUTS}
    example = tuple(torch.tensor(samples[0][each]) for each in _INPUTS)
    options = {"input_names": _INPUTS, "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(States(name).eval(), example, plain, **options)
    # Without VNNI, products of whole bytes would saturate.
    quantize_dynamic(plain, folder / "dynamic.onnx", per_channel=True, reduce_range=True)
    blocks = MatMulNBitsQuantizer(str(plain), bits=8, is_symmetric=True, accuracy_level=4)
    blocks.process()
    blocks.model.save_model_to_file(str(folder / "blocks.onnx"))
    read = openvino.Core().read_model
    openvino.save_model(nncf.compress_weights(read(plain)), folder / "weights.xml", False)
    static = nncf.quantize(
        read(plain), nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER
    )
    openvino.save_model(static, folder / "static.xml", False)


def load(peer: str, path: Path, threads: int) -> Network:
    if peer == "OpenVINO":
        compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda feed: compiled(feed)[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def batches(ids: list[list[int]], padding: int) -> Iterator[tuple[list[int], Feed]]:
    """Texts of like lengths go together, as in sentence-transformers, so few tokens are padding."""
    order = sorted(range(len(ids)), key=lambda at: -len(ids[at]))
    while order:
        width = len(ids[order[0]])
        count = max(1, _BATCH_TOKENS // width)
        places, order = order[:count], order[count:]
        tokens = np.array([ids[at] + [padding] * (width - len(ids[at])) for at in places])
        yield places, dict(zip(_INPUTS, (tokens, (tokens != padding) * 1), strict=True))


def main() -> None:
    name, folder, threads = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    tokenizer, networks = transformers.AutoTokenizer.from_pretrained(name), {}
    for line in sys.stdin:
        peer, file, texts = json.loads(line)
        started = time.perf_counter()
        feeds = list(batches(tokenizer(texts)["input_ids"], tokenizer.pad_token_id))
        if not (folder / "static.xml").exists():
            export(name, folder, [feed for _, feed in feeds])
        if (peer, file) not in networks:
            networks[peer, file] = load(peer, folder / file, threads)
        vectors = {}
        for places, feed in feeds:
            mask = feed["attention_mask"].astype(np.float32)[:, None]
            sums = (mask @ networks[peer, file](feed))[:, 0]
            vectors.update(zip(places, sums / np.linalg.norm(sums, axis=1)[:, None], strict=True))
        seconds = time.perf_counter() - started
        rows = [vectors[at].tolist() for at in range(len(texts))]
        print("result", json.dumps([seconds, rows]), flush=True)


if __name__ == "__main__":
    main()
