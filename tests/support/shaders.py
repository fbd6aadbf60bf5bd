"""Running models on the wgpu back end directly, on the best adapter that there is."""

from dataclasses import replace

from plancha.backends.wgpu.device import shared_device
from plancha.backends.wgpu.hardware import bare_backend
from plancha.backends.wgpu.program import Settings
from plancha.graph.ops import record


def on_wgpu(model, pages=80, max_tokens=256, layout=None, has_subgroups=True, **changes):
    device = shared_device("auto")
    adapter = device.adapter._replace(has_subgroups=has_subgroups and device.adapter.has_subgroups)
    settings = Settings(adapter, max_tokens, 32 * pages, pages, adapter.binding_bytes)
    return bare_backend(record(model), device, replace(settings, **changes), threads=1)
