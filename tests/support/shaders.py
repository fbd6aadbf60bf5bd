"""Running models on the wgpu back end directly, on the best adapter that there is."""

from functools import cache

from plancha.backends.cpu.sampler import HostSampler
from plancha.backends.wgpu.backend import WgpuBackend
from plancha.backends.wgpu.device import shared_device
from plancha.backends.wgpu.kernels import build_program
from plancha.backends.wgpu.program import Settings
from plancha.graph.ops import record


@cache
def sampler(vocab_size):
    return HostSampler(vocab_size, 1, {})


def on_wgpu(model, pages=80, max_tokens=256, layout=None, subgroups=True, **changes):
    """It has so many pages for each layer group, and those of one recurrent state."""
    device, graph = shared_device("auto"), record(model)
    adapter = device.adapter._replace(has_subgroups=subgroups and device.adapter.has_subgroups)
    settings = {"adapter": adapter, "rows": max_tokens, "context": 32 * pages}
    settings |= {"slab_bytes": adapter.binding_bytes} | changes
    pool = build_program(graph, Settings(pages=1, **settings)).pool
    pages = pages * len(pool.windows) + pool.state_pages
    program = build_program(graph, Settings(pages=pages, **settings))
    return WgpuBackend(program, device, sampler(graph.vocab_size))
