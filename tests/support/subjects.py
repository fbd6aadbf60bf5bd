"""The back ends as the conformance suite sees them. Nothing here needs the native module."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from plancha.backends.torch.backend import TorchBackend
from plancha.backends.torch.device import Device
from plancha.backends.torch.program import TorchProgram
from plancha.graph.ops import record
from tests.support.logits import reference

FLOAT32_ERROR = 2e-5


@dataclass(frozen=True)
class Subject:
    """Errors are shares of a result's largest number."""

    open: Callable  # takes a model, and by name a number of pages and a KV layout
    error: float = FLOAT32_ERROR
    attention_error: float = FLOAT32_ERROR
    serves: bool = True  # so it is batch invariant, and has KV formats and adapters


REFERENCE = Subject(lambda model, pages, **_: reference(model, pages), serves=False)


def on_torch(model, device, pages=80, layout=None):
    program = TorchProgram(record(model), device, layout)
    backend = TorchBackend(
        program, pages=pages * len(program.cache.windows) + program.states.pages, threads=2
    )
    for layer in backend.cache.layers:
        layer.memory.fill_(255)  # NaNs, to show any reading of a slot that was not written
    return backend


def torch_subject(dtype, device="cpu", uses_triton=False):
    device = Device(torch.device(device), dtype, uses_triton)
    error = max(FLOAT32_ERROR, 2 * torch.finfo(dtype).eps)
    return Subject(lambda model, **options: on_torch(model, device, **options), error, error)
