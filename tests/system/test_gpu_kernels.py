"""What can be known of the CUDA path with no GPU, and the command for a machine that has one."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from plancha import LoRARequest, SamplingParams
from plancha.backends.torch.device import Device
from tests.support.adapters import write_adapter
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.conformance import CASES, SERVING_CASES
from tests.support.engine_checks import check_parity_in_16_bits, engine_of, load
from tests.support.logits import answers, open_model
from tests.support.models import random_tokens
from tests.support.programs import CHECKOUT
from tests.support.subjects import on_torch, torch_subject

fake_card = pytest.importorskip("tests.support.fake_card")  # Triton is only for Linux

# In KiB. The first is what Ampere's and Ada's smaller cards have, which run the same code.
SHARED_MEMORY = {80: 99, 90: 227}


@pytest.fixture(scope="module")
def compiled():
    """Triton's own cache spares it the kernels that have not changed."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    def kernels(target):
        command = [sys.executable, "-m", "tests.support.compiling", str(target)]
        lines = subprocess.check_output(command, cwd=CHECKOUT, env=environment).splitlines()
        return list(map(json.loads, lines))

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(kernels, SHARED_MEMORY), strict=True))


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(compiled, target):
    sources = "".join(map(Path.read_text, CHECKOUT.glob("src/plancha/backends/torch/triton/*.py")))
    launched = set(re.findall(r"launch\(\s*(_\w+)", sources))
    assert {kernel["name"] for kernel in compiled[target]} == launched
    for kernel in compiled[target]:
        assert kernel["target"] == f"sm_{target}"
        assert kernel["shared"] <= SHARED_MEMORY[target] << 10, kernel


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_steps_of_every_size_use_the_same_matrix_instruction(compiled, target):
    """The interpreter cannot show this, and another instruction could add in another order."""
    ways = defaultdict(list)
    for kernel in compiled[target]:
        if kernel["name"] in ("_multiply", "_attend"):
            key = kernel["model"], kernel["name"], kernel.get("CODING")
            ways[key].append((kernel["instructions"], kernel["widths"]))
    for key, (first, *others) in ways.items():
        assert first[0] == ["wgmma.mma_async" if target == 90 else "mma.sync"], key
        assert all(other == first for other in others), key


@pytest.mark.parametrize("case", CASES | SERVING_CASES)
def test_op_in_bfloat16_in_the_interpreter(case):
    (CASES | SERVING_CASES)[case](torch_subject(torch.bfloat16, uses_triton=True))


def test_graphs_give_the_bits_of_eager_steps_alone(tmp_path, monkeypatch):
    fake_card.install(monkeypatch)
    folder = write_architecture(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    write_adapter(folder, tmp_path / "adapter", target_modules=["q_proj", "o_proj"])
    options = {"max_model_len": 40, "max_num_batched_tokens": 24, "max_num_seqs": 4}
    options |= {"quantization": "mxfp4", "kv_cache_dtype": "int4"}

    def jobs(engine):
        adapter = engine.adapters.get(LoRARequest("a", 1, str(tmp_path / "adapter")))
        return [
            (random_tokens(length, length), SamplingParams(seed=1, max_tokens=tokens), own)
            for length, tokens, own in [(31, 6, None), (2, 6, None), (9, 5, None), (3, 1, adapter)]
        ]

    llms = load(folder, enforce_eager=True, **options), load(folder, **options)
    (eager, graphed), replays = map(engine_of, llms), fake_card.Graph.replays
    assert answers(graphed, jobs(graphed)) == [answers(eager, [job])[0] for job in jobs(eager)]
    assert fake_card.Graph.replays >= replays + 4


def test_graphs_follow_each_layer_groups_table(tmp_path, monkeypatch):
    """The sliding layer's first page is freed on the way."""
    fake_card.install(monkeypatch)
    folder = write_architecture(tmp_path, "qwen2", sliding_window=4)
    options = {"max_model_len": 40, "max_num_batched_tokens": 40, "max_num_seqs": 2}
    jobs = [(random_tokens(n, n), SamplingParams(seed=1, max_tokens=5)) for n in (33, 2)]
    llms = load(folder, enforce_eager=True, **options), load(folder, **options)
    (eager, graphed), replays = map(engine_of, llms), fake_card.Graph.replays
    assert graphed.backend.windows == [None, 4]
    assert answers(graphed, jobs) == [answers(eager, [job])[0] for job in jobs]
    assert fake_card.Graph.replays >= replays + 4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_matches_transformers_in_the_interpreter(tmp_path, name):
    folder, place = (
        write_architecture(tmp_path, name),
        Device(torch.device("cpu"), torch.float16, True),
    )
    backend = on_torch(open_model(folder), place)
    if backend.device.uses_triton:  # the quick tests have those that run on plain ops
        check_parity_in_16_bits(folder, backend, length=70)


def test_the_gpu_command_needs_no_build_and_none_of_the_servers_libraries(tmp_path):
    absent = (
        "plancha._native",
        "fastapi",
        "gguf",
        "llguidance",
        "prometheus_client",
        "pytest",
        "uvicorn",
    )
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({absent})"
    )
    # On one core it starts one worker, and no thread of PyTorch's waits for another.
    command = ["taskset", "-c", str(max(os.sched_getaffinity(0))), sys.executable]
    command += [CHECKOUT / "benchmarks/gpu.py", "--device", "cpu", "--tiny"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command += ["--tests", "^parity|gpt2|int4$", "--rounds", "1"]
    subprocess.run([*command, "--json", "out"], cwd=tmp_path, env=environment, check=True)
    figures = json.loads((tmp_path / "out").read_text())["figures"]["tiny"]
    assert len(figures) == 7 and all(value > 0 for value in figures.values())
