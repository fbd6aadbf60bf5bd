"""Running models on the wgpu back end directly, on the best adapter that there is."""

from dataclasses import replace

import pytest

from plancha.backends.wgpu import shader
from plancha.backends.wgpu.device import shared_device
from plancha.backends.wgpu.hardware import bare_backend
from plancha.backends.wgpu.program import Settings
from plancha.errors import ModelError
from plancha.graph.ops import record


def best_device():
    try:
        return shared_device("auto")
    except ModelError as error:
        pytest.skip(f"{error} Debian's mesa-vulkan-drivers needs no GPU.")


def on_wgpu(model, pages=80, max_tokens=256, layout=None, has_subgroups=True, **changes):
    device = best_device()
    adapter = device.adapter._replace(has_subgroups=has_subgroups and device.adapter.has_subgroups)
    settings = Settings(adapter, max_tokens, 32 * pages, pages, adapter.binding_bytes)
    return bare_backend(record(model), device, replace(settings, **changes), threads=1)


def plant(monkeypatch, file, old, new):
    """Change the shaders that have this file."""
    assemble = shader.assemble

    def changed(names, *rest):
        kernel = assemble(names, *rest)
        assert file not in names or old in kernel.source
        return kernel._replace(source=kernel.source.replace(old, new)) if file in names else kernel

    monkeypatch.setattr(shader, "assemble", changed)
