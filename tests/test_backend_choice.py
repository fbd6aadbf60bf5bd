import logging
import sys
import warnings

import pytest
import torch
from click.testing import CliRunner

from plancha import LLM, ModelError, machine
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.torch import device, fitting
from plancha.backends.torch.backend import TorchBackend
from plancha.backends.torch.plain import rows
from plancha.cli import plancha
from plancha.weights.settings import Settings
from tests.support.engine_checks import engine_of


@pytest.fixture
def gpu(monkeypatch):
    """A machine that seems to have one. What is sent there runs on the CPU."""
    monkeypatch.delenv("PLANCHA_NO_GPU")
    monkeypatch.setattr(machine, "may_have_gpu", lambda: True)
    monkeypatch.setattr(fitting, "usable_devices", lambda: ["cuda", "cpu"])
    monkeypatch.setattr(
        fitting, "choose_device", lambda _, *rest: device.choose_device("cpu", *rest)
    )


def backend_of(model, **options):
    return type(engine_of(LLM(model, **options)).backend)


def test_a_gpu_is_taken_unasked_and_said_to_be_untried(tiny_model, gpu, caplog):
    assert backend_of(tiny_model) is TorchBackend
    assert "CUDA and Metal paths have not yet run on hardware" in caplog.text


@pytest.mark.parametrize("options", [{"backend": "cpu"}, {"device": "cpu"}])
def test_a_gpu_can_be_declined(tiny_model, gpu, options):
    assert backend_of(tiny_model, **options) is CpuBackend


def test_a_gpu_is_passed_over_by_the_variable_or_without_the_extra(tiny_model, gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PLANCHA_NO_GPU", "1")
        assert backend_of(tiny_model) is CpuBackend
    monkeypatch.setitem(sys.modules, "torch", None)
    assert backend_of(tiny_model) is CpuBackend
    with pytest.raises(ModelError, match=r"pip install 'plancha\[gpu\]'"):
        LLM(tiny_model, backend="torch")


def test_what_only_the_cpu_can_do_goes_there_aloud(tiny_model, gpu, caplog):
    assert backend_of(tiny_model, kv_policy="h2o") is CpuBackend
    assert "not on the GPU: kv_policy h2o cannot be used with the torch back end" in caplog.text


def test_a_gpu_that_pytorch_cannot_use_is_passed_over_aloud(tiny_model, gpu, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "usable_devices", lambda: ["cpu"])
    assert backend_of(tiny_model) is CpuBackend
    assert "not on the GPU: PyTorch cannot use it" in caplog.text


def test_metal_is_taken_only_when_asked_for(tiny_model, gpu, monkeypatch):
    monkeypatch.setattr(fitting, "usable_devices", lambda: ["mps", "cpu"])
    assert backend_of(tiny_model) is CpuBackend
    assert backend_of(tiny_model, backend="torch") is TorchBackend


def fail(*_, **__):
    raise RuntimeError("CUDA error: no kernel image\nCompile with TORCH_USE_CUDA_DSA")


def not_numbers(backend):
    return (backend._logits * torch.nan).numpy()


def by_the_batch(backend):
    return (backend._logits + len(backend._logits)).numpy()


def warn_of_the_driver():
    warnings.warn("The NVIDIA driver on your system is too old\nSee its site", stacklevel=1)
    return ["cpu"]


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (fitting, "usable_devices", warn_of_the_driver, "driver on your system is too old"),
        (fitting, "usable_devices", fail, "no kernel image"),
        (fitting, "choose_device", fail, "no kernel image"),
        (TorchBackend, "run", fail, "no kernel image"),
        (TorchBackend, "logits", property(by_the_batch), "would depend on the batch"),
        (TorchBackend, "logits", property(not_numbers), "not numbers"),
    ],
)
def test_a_gpu_that_fails_to_start_is_left_with_one_line(
    tiny_model, gpu, monkeypatch, caplog, owner, name, fault, reason
):
    monkeypatch.setattr(owner, name, fault)
    monkeypatch.setattr(torch.cuda, "empty_cache", fail)
    assert backend_of(tiny_model, max_model_len=8) is CpuBackend
    [line] = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert line.startswith("Running on the CPU") and reason in line and "\n" not in line
    if owner is TorchBackend:
        with pytest.raises(ModelError, match=reason):
            LLM(tiny_model, backend="torch", max_model_len=8)


def test_a_draft_model_follows_the_main_one_to_the_cpu(tiny_model, gpu):
    llm = LLM(tiny_model, kv_statistics=True, speculative_config={"model": str(tiny_model)})
    assert type(engine_of(llm).speculator.sources[-1].drafter._backend) is CpuBackend


def test_the_cpus_own_tools_keep_to_it(tiny_model, gpu):
    arguments = ["bench", "profile", str(tiny_model), "--case", "decode", "--seconds", "0"]
    arguments += ["--streams", "1"]
    assert CliRunner().invoke(plancha, arguments, catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"kv_policy": "h2o"}, "h2o cannot be used with the torch back end"),
        ({"kv_policy": "infinigen", "kv_calibration": "f", "kv_disk_dir": "d"}, "infinigen cannot"),
        ({"kv_cache_dtype": "int4-kmeans", "kv_calibration": "f"}, "int4-kmeans cannot be"),
        ({"kv_cache_dtype": "int4-hessian", "kv_calibration": "f"}, "int4-hessian cannot be"),
        ({"kv_statistics": True}, "kv_statistics cannot be used with the torch"),
        ({"tensor_parallel_size": 2}, "tensor parallelism cannot be used with the torch"),
        ({"instruction_set": "avx2"}, "instruction_set cannot be used with the torch"),
        ({"schedule": "tuned.json"}, "tuned schedule cannot be used with the torch"),
        ({"dtype": "int8"}, "dtype must be one of auto, bfloat16"),
        ({"device": "tpu"}, "device must be one of auto, cpu, cuda, mps"),
        ({"backend": "cpu", "device": "cuda"}, "device cuda .* needs the torch back end"),
        ({"backend": "auto", "device": "cuda"}, "finds no cuda device"),
        ({"backend": "cpu", "kv_host_bytes": 1 << 20}, "kv_host_bytes .* needs a GPU"),
        ({"kv_host_bytes": 1}, "kv_host_bytes must lie between"),
        ({"kv_host_bytes": 1 << 49}, "kv_host_bytes must lie between"),
        ({"kv_host_bytes": 1 << 20, "enable_prefix_caching": False}, "needs prefix caching"),
        ({"kv_cache_memory_bytes": 1 << 49}, "do not fit"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(tiny_model, monkeypatch, options, complaint):
    monkeypatch.setattr(device, "usable_devices", lambda: ["cpu"])
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model, **{"backend": "torch"} | options)


def test_an_old_pytorch_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ModelError, match=r"PyTorch 2\.9\.1\+cu128 is too old"):
        LLM(tiny_model, backend="torch")


def test_a_device_whose_sums_follow_the_batch_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(rows, "by_tiles", lambda function, x: function(x))
    with pytest.raises(ModelError, match="answers would depend on the batch"):
        LLM(tiny_model, backend="torch", device="cpu", dtype="float32")


def test_a_dtype_leaves_the_cpu_back_end_as_it_is(tiny_model, caplog):
    caplog.set_level(logging.WARNING)
    assert backend_of(tiny_model, dtype=torch.float16, enforce_eager=True) is CpuBackend
    assert caplog.text.count("has no effect on the cpu back end") == 2


@pytest.mark.parametrize(
    ("capability", "dtype", "config", "expected"),
    [
        ((9, 0), "auto", {"dtype": "bfloat16"}, (torch.bfloat16, True)),
        ((8, 0), "auto", {"torch_dtype": "float16"}, (torch.float16, True)),
        ((8, 6), "auto", {"dtype": "float32"}, (torch.bfloat16, True)),
        ((9, 0), "auto", {"dtype": "float16", "model_type": "gemma3"}, (torch.bfloat16, True)),
        ((9, 0), "Half", {}, (torch.float16, True)),
        ((9, 0), torch.float32, {}, (torch.float32, False)),
        ((7, 5), "auto", {"dtype": "bfloat16"}, (torch.float16, False)),
        ((7, 5), "auto", {"model_type": "gemma3_text"}, (torch.float32, False)),
        ((7, 5), "bfloat16", {}, "older than Ampere"),
        ((9, 0), "float16", {"model_type": "gemma3_text"}, "overflow float16"),
    ],
)
def test_the_dtype_and_kernels_suit_the_card(monkeypatch, capability, dtype, config, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(device, "find_spec", bool)
    if isinstance(expected, str):
        with pytest.raises(ModelError, match=expected):
            device.choose_device("auto", dtype, Settings("", config))
    else:
        found = device.choose_device("auto", dtype, Settings("", config))
        assert (found.target.type, found.dtype, found.uses_triton) == ("cuda", *expected)
