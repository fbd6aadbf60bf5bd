"""Where a model runs: the device, the type of its numbers, and which kernels there are for them."""

import platform
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from plancha import machine
from plancha.backends.config import dtype_name, float16_fault
from plancha.errors import ModelError, brief
from plancha.weights.settings import Settings

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}
_AMPERE = (8, 0)


@dataclass(frozen=True)
class Device:
    target: torch.device
    dtype: torch.dtype
    uses_triton: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.target.type == "cuda"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def put(self, array: NDArray[Any]) -> torch.Tensor:
        return shared(array).to(self.target)

    def hardware(self) -> str:
        if self.is_cuda:
            return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
        if self.target.type == "mps":
            return f"{machine.processor_name()}, macOS {platform.mac_ver()[0]}"
        return f"{machine.processor_name()}, threads: {torch.get_num_threads()}"

    def __str__(self) -> str:
        kernels = "Triton" if self.uses_triton else "plain PyTorch"
        return f"{kernels} in {self.dtype_name} on {self.target.type} ({self.hardware()})"


def shared(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def usable_devices() -> list[str]:
    """The best first."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [*filter(found.get, found), "cpu"]


def choose_device(device: str, dtype: object, config: Settings) -> Device:
    if device == "auto":
        device = usable_devices()[0]
    elif device not in usable_devices():
        raise ModelError(f"PyTorch {torch.__version__} finds no {device} device on this machine")
    # Older cards have neither bfloat16 nor the matrix instructions that Triton uses.
    is_old = device == "cuda" and torch.cuda.get_device_capability() < _AMPERE
    chosen = _choose_dtype(dtype_name(dtype), config, is_old)
    is_nvidia = device == "cuda" and not torch.version.hip
    uses_triton = is_nvidia and not is_old and chosen != torch.float32
    if uses_triton and not find_spec("triton"):
        raise ModelError("CUDA needs Triton: pip install 'plancha[gpu]'")
    return Device(torch.device(device), chosen, uses_triton)


def _choose_dtype(name: str, config: Settings, is_old: bool) -> torch.dtype:
    """As in vLLM, `auto` is the checkpoint's 16-bit type, or else the device's best."""
    faults = {}
    if is_old:
        faults[torch.bfloat16] = "this GPU is older than Ampere, and has no bfloat16"
    if fault := float16_fault(config):
        faults[torch.float16] = fault
    if name == "auto":
        is_half = "float16" in (config.values.get("dtype"), config.values.get("torch_dtype"))
        choices = [torch.float16] * is_half + [torch.bfloat16, torch.float16, torch.float32]
        return next(each for each in choices if each not in faults)
    if name not in _DTYPES:
        raise ModelError(f"dtype must be one of auto, {', '.join(_DTYPES)}, not {brief(name)}")
    if fault := faults.get(_DTYPES[name]):
        raise ModelError(f"dtype cannot be {name}: {fault}")
    return _DTYPES[name]
