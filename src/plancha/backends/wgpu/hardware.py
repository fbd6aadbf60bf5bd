"""Vulkan's and Metal's devices, as `plancha devices` and `plancha check` see them."""

from dataclasses import replace
from importlib.metadata import version
from typing import cast

from plancha import topology
from plancha.backends.batch import Backend
from plancha.backends.config import DeviceConfig
from plancha.backends.cpu.sampler import HostSampler
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.loading import Bare
from plancha.backends.wgpu.backend import WgpuBackend
from plancha.backends.wgpu.device import Device
from plancha.backends.wgpu.kernels import build_program
from plancha.backends.wgpu.program import Settings
from plancha.backends.wgpu.starting import is_half, open_device
from plancha.graph.nodes import Graph

_ERROR = 1e-4  # keys and values are rounded to 16 bits
_HALF_ERROR = 2**-8  # 32 products are summed in 11 bits


def devices() -> dict[str, str]:
    return {each.name: str(each) for each in Device().adapters}


def build(graph: Graph, device: DeviceConfig, pages: int, rows: int) -> Bare:
    gpu, in_half = open_device(device), is_half(device)
    sizes = rows, pages * PAGE_TOKENS, pages, gpu.adapter.binding_bytes
    backend = bare_backend(graph, gpu, Settings(gpu.adapter, *sizes, in_half), device.threads)
    description = f"WGSL in float{16 if in_half else 32} on {gpu.adapter}, wgpu {version('wgpu')}"
    return Bare(backend, description, _HALF_ERROR if in_half else _ERROR)


def bare_backend(
    graph: Graph, device: Device, settings: Settings, threads: int | None = None
) -> WgpuBackend:
    """The settings' pages are those of each layer group."""
    pool = build_program(graph, settings).pool
    settings = replace(settings, pages=settings.pages * len(pool.windows) + pool.state_pages)
    sampler = HostSampler(graph.vocab_size, threads or topology.default_threads(), {})
    return WgpuBackend(build_program(graph, settings), device, sampler)


def prepare_timing(backend: Backend, context: int) -> float:
    own = cast(WgpuBackend, backend)
    own.compile()
    return float(own.device.call("bandwidth"))
