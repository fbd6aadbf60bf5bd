"""Starting a model on the wgpu back end, and checking that its bits can be trusted."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from plancha import topology
from plancha.backends.config import DeviceConfig, dtype_name, float16_fault
from plancha.backends.cpu.sampler import HostSampler
from plancha.backends.invariance import fault_in, whole_and_apart
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.backends.sizing import log_memory
from plancha.backends.wgpu.backend import WgpuBackend
from plancha.backends.wgpu.device import Device, DeviceError, shared_device
from plancha.backends.wgpu.kernels import build_program
from plancha.backends.wgpu.messages import Adapter
from plancha.backends.wgpu.pool import MOST_SLABS
from plancha.backends.wgpu.products import FEW_ROWS
from plancha.backends.wgpu.sizing import fit
from plancha.errors import ModelError
from plancha.graph.ops import record
from plancha.models.loading import LoadedModel

logger = logging.getLogger(__name__)

_LEAST_BINDINGS = 8 + MOST_SLABS
# Between them, these reach every tiling.
_TRIAL_CHUNKS = (1, 3, FEW_ROWS + 1)


def open_device(config: DeviceConfig) -> Device:
    with _starting():
        device = shared_device(config.device)
    if device.adapter.bindings < _LEAST_BINDINGS:
        raise ModelError(
            f"{device.adapter} gives a shader {device.adapter.bindings} buffers, "
            f"and the wgpu back end needs {_LEAST_BINDINGS}"
        )
    if is_half(config) and not device.adapter.has_f16:
        raise ModelError(f"dtype cannot be float16, which {device.adapter} lacks")
    return device


def is_half(config: DeviceConfig) -> bool:
    return dtype_name(config.dtype) in ("float16", "half")


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    config, graph, device = workload.device, record(model.network), open_device(workload.device)
    if is_half(config) and (fault := float16_fault(model.checkpoint.config)):
        raise ModelError(f"dtype cannot be float16: {fault}")
    if not neighbours.target:
        _warn(config, device.adapter)
    with _starting(), ExitStack() as cleanup:
        settings, step_tokens, needs = fit(
            graph, model.network.max_positions, device, workload, neighbours, is_half(config)
        )
        threads = config.threads or topology.default_threads()
        sampler = HostSampler(graph.vocab_size, threads, neighbours.thread_pools)
        backend = WgpuBackend(build_program(graph, settings), device, sampler)
        cleanup.callback(backend.close)
        backend.compile()
        _ensure_invariance(backend)
        cleanup.pop_all()
    number = "float16" if settings.is_half else "float32"
    logger.info("Kernels: WGSL in %s on %s, %s", number, device.adapter.name, device.adapter)
    formats = (stack[0].format.name for stack in backend.program.matrices)
    log_memory(needs, formats, backend, settings.context)
    sizes = settings.context, step_tokens, backend.kv_bytes
    return LoadedBackend(
        backend, *sizes, 0, draft_backend="wgpu", failure=device.failure, close=backend.close
    )


def _ensure_invariance(backend: WgpuBackend) -> None:
    """WGSL lets a compiler regroup a sum, and it may do so in one tiling alone."""
    graph, settings = backend.program.graph, backend.program.settings
    sizes = _TRIAL_CHUNKS, settings.rows, settings.context

    def fault() -> str | None:
        return fault_in(*whole_and_apart(backend, graph, *sizes))

    if not fault():
        return
    backend.has_one_tiling = True
    if found := fault():
        raise ModelError(f"{settings.adapter} {found}; try another dtype, or the cpu back end")
    logger.warning("This driver's tilings differ in their bits, so prompts take the slower one too")


def _warn(config: DeviceConfig, adapter: Adapter) -> None:
    if adapter.kind == "software":
        logger.warning("%s is no GPU, and is far slower than --backend cpu", adapter.model)
    else:
        logger.warning("The wgpu back end has not yet run on a GPU; `plancha check` tests yours")
    if not (is_half(config) or dtype_name(config.dtype) in ("auto", "float32", "float")):
        logger.warning("Only the dtype float16 has an effect on the wgpu back end")
    if config.enforce_eager:
        logger.warning("enforce_eager has no effect on the wgpu back end")


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise ModelError(f"cannot start the wgpu back end: {error}") from error
