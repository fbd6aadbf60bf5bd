"""PyTorch's devices, as `plancha devices` and `plancha check` see them."""

import time
from typing import cast

import torch

from plancha import topology
from plancha.backends.batch import Backend
from plancha.backends.config import DeviceConfig
from plancha.backends.loading import Bare
from plancha.backends.torch.backend import TorchBackend
from plancha.backends.torch.device import Device, choose_device, usable_devices
from plancha.backends.torch.program import TorchProgram
from plancha.graph.nodes import Graph
from plancha.weights.settings import Settings

_LEAST_ERROR = 2e-5
_GRAPH_ROWS = 16
_COPIED_BYTES = 1 << 29


def devices() -> dict[str, str]:
    return {name: Device(torch.device(name), torch.float32).hardware() for name in usable_devices()}


def build(graph: Graph, device: DeviceConfig, pages: int, rows: int) -> Bare:
    chosen = choose_device(device.device, device.dtype, Settings("", {}))
    program, threads = TorchProgram(graph, chosen), device.threads or topology.default_threads()
    if chosen.target.type == "cpu":
        torch.set_num_threads(threads)
    pages = pages * len(program.cache.windows) + program.states.pages
    backend = TorchBackend(program, pages=pages, threads=threads)
    error = max(_LEAST_ERROR, 2 * torch.finfo(chosen.dtype).eps)
    return Bare(backend, f"{chosen}, PyTorch {torch.__version__}", error)


def prepare_timing(backend: Backend, context: int) -> float:
    own = cast(TorchBackend, backend)
    if own.device.uses_triton:
        own.capture(_GRAPH_ROWS, context)
    source = torch.ones(_COPIED_BYTES // 4, device=own.device.target)
    target = torch.empty_like(source)

    def seconds(copies: int = 5) -> float:
        started = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()  # which waits for the device
        return (time.perf_counter() - started) / copies

    return 2 * source.nbytes / min(seconds() for _ in range(3))
