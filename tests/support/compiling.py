"""Compiling a back end's Triton kernels for a GPU that is not here.

Run with a number such as 80, it prints a line of JSON for each kernel. Steps are traced as in
serving, on tensors that have no memory, so the kernels get just the arguments that they would.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from plancha.backends.batch import Batch, Chunk, LogitsRequest
from plancha.backends.kv_layout import KV_FORMATS, KvLayout
from plancha.backends.torch.device import Device
from plancha.backends.torch.program import TorchProgram
from plancha.backends.torch.step import Step
from plancha.graph.ops import record
from tests.support.shapes import SHAPES, Borrowed, transformers_model

ONE_LAYER = {"num_hidden_layers": 1}
LARGE = SHAPES["Qwen3-8B"] | ONE_LAYER
EXPERTS = {"model_type": "qwen3_moe"} | ONE_LAYER
# A config, the format of its weights, the type of its activations, and the format of its cache.
MODELS = [
    (LARGE, None, torch.bfloat16, "auto"),
    (LARGE, "MXFP4", torch.bfloat16, "int4"),
    (LARGE, "INT4_128", torch.float16, "fp8"),
    (EXPERTS, "FP8", torch.float16, "k8v4"),
    ({"model_type": "gemma3_text"} | ONE_LAYER, "Q4_K", torch.bfloat16, "int8"),
    ({"model_type": "gpt_oss"} | ONE_LAYER, None, torch.bfloat16, "float16"),
    ({"model_type": "gpt2", "n_layer": 1}, None, torch.float16, "auto"),
]


def compile_in_place_of_running(capability):
    """Returns the kernels so far, each with its constants."""
    target, kernels, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_only(function, *arguments, grid, warmup, **constants):
        kernels[run(function, *arguments, grid=grid, warmup=True, **constants)] = constants

    triton.JITFunction.run = compile_only
    return kernels


def trace_steps(config, weights, dtype, cache, sizes=(1, 40, 3000)):
    device = Device(torch.device("meta"), dtype, uses_triton=True)
    model = Borrowed(transformers_model("meta", **config), weights).build()
    program = TorchProgram(record(model), device, KvLayout(KV_FORMATS[cache]))
    program.cache.allocate(100)
    for rows in sizes:
        batch = Batch([Chunk([0] * rows, 0, [range(100)])], [LogitsRequest(0)])
        program.run(Step.of(batch, program.tile_tokens, device.target))


def described(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        # Together, these decide the order in which a dot product adds.
        "instructions": sorted({*re.findall(r"\bwgmma\.mma_async|\bmma\.sync", kernel.asm["ptx"])}),
        "widths": sorted({*re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])}),
    }


if __name__ == "__main__":
    kernels = compile_in_place_of_running(int(sys.argv[1]))
    for index, model in enumerate(MODELS):
        kernels.clear()
        trace_steps(*model)
        for kernel, constants in kernels.items():
            print(json.dumps(described(kernel) | constants | {"model": index}))
