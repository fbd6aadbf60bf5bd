"""Fitting a model to a GPU's memory and to the size of its bindings."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from plancha import machine, topology
from plancha.backends.config import ENCODER_STEP_TOKENS, DeviceConfig
from plancha.backends.cpu.sampler import HostSampler
from plancha.backends.invariance import fault_in, whole_and_apart
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.backends.sizing import (
    DRAFT_KV_SHARE,
    OVERHEAD_BYTES,
    Needs,
    Room,
    context_of,
    log_memory,
    size_pool,
)
from plancha.backends.wgpu.backend import WgpuBackend
from plancha.backends.wgpu.device import Device, DeviceError, shared_device
from plancha.backends.wgpu.kernels import build_program
from plancha.backends.wgpu.messages import Adapter
from plancha.backends.wgpu.pool import MOST_SLABS
from plancha.backends.wgpu.products import FEW_ROWS
from plancha.backends.wgpu.program import Program, Settings
from plancha.errors import ModelError
from plancha.graph.nodes import Graph
from plancha.graph.ops import record
from plancha.models.loading import LoadedModel
from plancha.progress import format_bytes

logger = logging.getLogger(__name__)

_LEAST_BINDINGS = 8 + MOST_SLABS
_MOST_ROWS = 65535  # as a dispatch has no more workgroups along one axis
_MOST_MEMORY = 1 << 40
_CARD_SHARE = 0.92
# A GPU's buffers take the host's memory at once, and not as they are written.
_SHARED_MEMORY_CONTEXTS = 8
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
    return _dtype_name(config) in ("float16", "half")


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    config, graph, device = workload.device, record(model.network), open_device(workload.device)
    if is_half(config) and model.checkpoint.config.text("model_type", "").startswith("gemma"):
        raise ModelError("dtype cannot be float16: Gemma's activations overflow float16")
    if not neighbours.target:
        _warn(config, device.adapter)
    with _starting(), ExitStack() as cleanup:
        settings, step_tokens, needs = _fit(model, graph, device, workload, neighbours)
        threads = config.threads or topology.default_threads()
        sampler = HostSampler(graph.vocab_size, threads, neighbours.thread_pools)
        backend = WgpuBackend(build_program(graph, settings), device, sampler)
        cleanup.callback(backend.close)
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
        backend.compile()
        return fault_in(*whole_and_apart(backend, graph, *sizes))

    if not fault():
        return
    backend.has_one_tiling = True
    if found := fault():
        raise ModelError(f"{settings.adapter} {found}; try another dtype, or the cpu back end")
    logger.warning("This driver's tilings differ in their bits, so prompts take the slower one too")


def _fit(
    model: LoadedModel, graph: Graph, device: Device, workload: Workload, neighbours: Neighbours
) -> tuple[Settings, int, Needs]:
    """With a step's budget of tokens."""
    adapter, longest = device.adapter, model.network.max_positions
    settings = Settings(
        adapter=adapter,
        rows=1,
        context=context_of(longest, workload),
        pages=1,
        slab_bytes=adapter.binding_bytes,
        is_half=is_half(workload.device),
        has_drafts=workload.speculates,
    )
    sketch = build_program(graph, settings)
    budget, rows = _step_size(sketch, workload)
    workload, needs = replace(workload, max_num_batched_tokens=budget), _needs(sketch, rows)
    guest = None
    if neighbours.draft:
        guest = _needs(build_program(record(neighbours.draft), settings), rows)
    room, windows = _room(device, workload, needs, guest, neighbours), sketch.pool.windows
    is_card = adapter.kind == "discrete"
    sized = replace(workload, gpu_memory_utilization=1) if is_card else workload
    pages, context = size_pool(longest, windows, needs, room, sized)
    most = MOST_SLABS * sketch.pool.slab_pages
    if not (is_card or workload.kv_cache_memory_bytes or workload.gpu_memory_utilization):
        one = workload.sequence_pages(windows, context) + needs.fixed_pages
        most = min(most, _SHARED_MEMORY_CONTEXTS * one)
    elif pages > most and workload.kv_cache_memory_bytes:
        size = format_bytes(most * needs.page_bytes)
        logger.warning(
            "Lowering kv_cache_memory_bytes to %s, the most that this GPU can bind", size
        )
    if pages > most:
        sized = replace(sized, kv_cache_memory_bytes=max(1, most * needs.page_bytes))
        pages, context = size_pool(longest, windows, needs, room, sized)
    return replace(settings, rows=rows, context=context, pages=pages), budget, needs


def _step_size(sketch: Program, workload: Workload) -> tuple[int, int]:
    """A step's budget of tokens, and the most that it can have, as whole inputs may overrun."""
    binding, asked = sketch.settings.adapter.binding_bytes, workload.max_num_batched_tokens
    most = min(_MOST_ROWS, binding // max(each.size for each in sketch.working))
    wanted, overrun = workload.step_tokens, 0
    if sketch.graph.is_encoder:
        wanted, overrun = asked or ENCODER_STEP_TOKENS, sketch.settings.context
    if most <= overrun:
        raise ModelError(
            f"this GPU's bindings of {format_bytes(binding)} hold the activations of only "
            f"{most} tokens; lower max_model_len"
        )
    budget = min(wanted, most - overrun)
    if asked and budget < asked:
        logger.warning(
            "Lowering max_num_batched_tokens to %d, the most that this GPU can bind", budget
        )
    return budget, budget + overrun


def _needs(sketch: Program, rows: int) -> Needs:
    weights = sum(each.nbytes for each in sketch.matrices.values())
    # Results are read back through a buffer of their own.
    results = sum(4 * each.width for each in sketch.graph.results)
    working = rows * (results + sum(each.size for each in sketch.working))
    return Needs(weights, sketch.pool.page_bytes, 0, working, sketch.pool.state_pages)


def _room(
    device: Device, workload: Workload, needs: Needs, guest: Needs | None, neighbours: Neighbours
) -> Room:
    """`guest` is what a draft model will need, once this one has been loaded."""
    promised = guest.weight_bytes + guest.working_bytes + OVERHEAD_BYTES if guest else 0
    if device.adapter.kind != "discrete":
        return Room(machine.available_memory(), promised + neighbours.reserved_bytes)
    free = device.call("free_bytes", _MOST_MEMORY)
    if not workload.kv_cache_memory_bytes:
        free = int(free * (workload.gpu_memory_utilization or _CARD_SHARE))
    caches = max(0, free - promised - needs.weight_bytes - needs.working_bytes)
    return Room(free, promised + int(caches * bool(guest) * DRAFT_KV_SHARE / (1 + DRAFT_KV_SHARE)))


def _dtype_name(config: DeviceConfig) -> str:
    return str(config.dtype or "auto").removeprefix("torch.").lower()


def _warn(config: DeviceConfig, adapter: Adapter) -> None:
    if adapter.kind == "software":
        logger.warning("%s is no GPU, and is far slower than --backend cpu", adapter.model)
    else:
        logger.warning("The wgpu back end has not yet run on a GPU; `plancha check` tests yours")
    if not (is_half(config) or _dtype_name(config) in ("auto", "float32", "float")):
        logger.warning("Only the dtype float16 has an effect on the wgpu back end")
    if config.enforce_eager:
        logger.warning("enforce_eager has no effect on the wgpu back end")


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise ModelError(f"cannot start the wgpu back end: {error}") from error
