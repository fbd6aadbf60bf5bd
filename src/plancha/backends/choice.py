"""Choosing the back end that runs a model."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import cast

from plancha import machine
from plancha.backends.config import DeviceConfig
from plancha.backends.loading import Hardware, LoadedBackend, Loader, Neighbours, Workload
from plancha.backends.sizing import OVERHEAD_BYTES
from plancha.backends.torch import loader as torch_loader
from plancha.backends.wgpu import loader as wgpu_loader
from plancha.capabilities import Feature, check
from plancha.errors import ModelError
from plancha.models.loading import LoadedModel

logger = logging.getLogger(__name__)


def usable_loaders(device: DeviceConfig, features: Sequence[Feature]) -> list[Loader]:
    """Those that have the features and can run on this machine, the best first."""
    candidates, usable, refusal = _candidates(device), [], ""
    for loader in candidates:
        try:
            check([loader.capabilities(device), *features])
            loader.probe(device)
            usable.append(loader)
        except ModelError as error:
            refusal = str(error)
    if not usable:
        raise ModelError(refusal)
    if usable[0] is not candidates[0]:
        _warn_of_fallback(refusal)
    return usable


def hardware_of(name: str) -> Hardware:
    """Of a back end, whose extra may be missing."""
    if name != "cpu":
        {"torch": torch_loader, "wgpu": wgpu_loader}[name].require_extra()
    return cast(Hardware, import_module(f"plancha.backends.{name}.hardware"))


def name_of(loader: Loader) -> str:
    return "torch" if loader is torch_loader else "wgpu" if loader is wgpu_loader else "cpu"


def room_for_weights(loaders: Sequence[Loader], device: DeviceConfig) -> int | None:
    """In bytes. It is None unless all of them have to be in this machine's memory."""
    if torch_loader in loaders or wgpu_loader in loaders or device.is_split or device.offload_dir:
        return None
    return machine.available_memory() - OVERHEAD_BYTES


def load_backend(
    loaders: Sequence[Loader], model: LoadedModel, workload: Workload, neighbours: Neighbours
) -> LoadedBackend:
    """With the first that can."""
    for loader in loaders[:-1]:
        try:
            return loader.load(model, workload, neighbours)
        except ModelError as error:
            _warn_of_fallback(str(error))
        release_memory()
    return loaders[-1].load(model, workload, neighbours)


def release_memory() -> None:
    """Hand the system what dropped back ends held."""
    gc.collect()
    machine.trim_heap()
    if fitting := sys.modules.get("plancha.backends.torch.fitting"):
        fitting.release_memory()


def _candidates(device: DeviceConfig) -> list[Loader]:
    """Unasked, a GPU is only tried, and the CPU takes what it cannot run.

    wgpu is never taken unasked, as it has run on no kind of GPU, and software adapters are slow.
    """
    if device.asks_for_wgpu:
        return [wgpu_loader]
    if device.asks_for_torch:
        return [torch_loader]
    # Only these need the native module, so the torch back end runs from a checkout with no build.
    from plancha.backends.cluster import loader as cluster_loader
    from plancha.backends.cpu import loader as cpu_loader

    if device.is_split:
        return [cluster_loader]
    is_left_open = device.backend == device.device == "auto" and not os.getenv("PLANCHA_NO_GPU")
    if is_left_open and torch_loader.is_worth_trying():
        return [torch_loader, cpu_loader]
    return [cpu_loader]


def _warn_of_fallback(reason: str) -> None:
    logger.warning("Running on the CPU, and not on the GPU: %s", reason)
