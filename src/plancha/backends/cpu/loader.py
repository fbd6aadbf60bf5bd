"""Fitting a model to this machine's CPU and memory."""

import logging

from plancha import machine, topology
from plancha._native import instruction_sets
from plancha.backends.config import ENCODER_STEP_TOKENS, DeviceConfig
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.packing import packed_bytes
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.backends.sizing import Needs, Room, context_of, log_memory, size_pool
from plancha.capabilities import Feature, FromBackend
from plancha.errors import ModelError, brief
from plancha.files import user_path
from plancha.graph.ops import record
from plancha.models.loading import LoadedModel
from plancha.progress import format_bytes

logger = logging.getLogger(__name__)


def capabilities(device: DeviceConfig) -> Feature:
    provides = [
        FromBackend.ALL_HEADS,
        FromBackend.ATTENTION_SCORES,
        FromBackend.ENCODERS,
        FromBackend.FITTED_CODING,
        FromBackend.MAPPED_WEIGHTS,
        FromBackend.NATIVE_KERNELS,
        FromBackend.TAPS,
        FromBackend.WHOLE_PAGES,
    ]
    return Feature("the cpu back end", provides=provides, decides=FromBackend)


def probe(device: DeviceConfig) -> None:
    _check_instruction_set(device.instruction_set, instruction_sets())


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    device, target = workload.device, neighbours.target
    instruction_set = choose_instruction_set(device.instruction_set, instruction_sets())
    threads = device.threads or topology.default_threads()
    plan, needs = plan_for(model, workload)
    step_tokens, rows = _step_size(model, workload)
    room = Room(machine.available_memory(), neighbours.reserved_bytes)
    pages, context = size_pool(model.network.max_positions, plan.kv.windows, needs, room, workload)
    backend = CpuBackend(
        plan,
        pages=pages,
        max_tokens=rows,
        threads=threads,
        instruction_set=instruction_set,
        # A schedule sets the number of threads, so a draft model takes its target's.
        schedule=target.schedule if isinstance(target, CpuBackend) else device.schedule,
        thread_pools=neighbours.thread_pools,
        slow_folder=workload.slow_folder,
        offload_folder=user_path(device.offload_dir) if device.offload_dir else None,
    )
    warn_of_gpu_options(device)
    logger.info("Kernels: %s, threads: %d", instruction_set, backend.schedule.threads(threads))
    log_memory(needs, (matrix.format.name for matrix in plan.matrices), backend, context)
    if mapped := plan.weight_bytes - needs.weight_bytes:
        logger.info("Mapped: %s more of weights, in %s", format_bytes(mapped), device.offload_dir)
    if needs.slow_page_bytes:
        size = format_bytes(pages * needs.slow_page_bytes)
        logger.info("Slow tier: %s in %s, until exit", size, workload.slow_folder)
    return LoadedBackend(backend, context, step_tokens, backend.kv_bytes, backend.kv_bytes)


def plan_for(model: LoadedModel, workload: Workload) -> tuple[CpuPlan, Needs]:
    plan, folder = CpuPlan(record(model.network), workload.layout), workload.device.offload_dir
    sparse = sum(map(packed_bytes, plan.sparse_matrices))
    mapped = sparse if folder else 0
    if folder and not mapped:
        raise ModelError("offload_dir needs a model with experts or large embeddings")
    return plan, Needs(
        plan.weight_bytes - mapped,
        plan.page_bytes,
        plan.kv.slow_page_bytes,
        plan.activation_bytes(_step_size(model, workload)[1]),
        plan.state.pages,
        sparse - mapped,
    )


def _step_size(model: LoadedModel, workload: Workload) -> tuple[int, int]:
    """A step's budget of tokens, and the most that it can have, as an encoder's may overrun."""
    if not model.is_encoder:
        return workload.step_tokens, workload.step_tokens
    budget = workload.max_num_batched_tokens or ENCODER_STEP_TOKENS
    return budget, budget + context_of(model.network.max_positions, workload)


def choose_instruction_set(wanted: str | None, usable: list[str]) -> str:
    _check_instruction_set(wanted, usable)
    if usable == ["portable"]:
        logger.warning("There are no tuned kernels for this CPU; the portable ones are much slower")
    return wanted or usable[0]


def warn_of_gpu_options(device: DeviceConfig) -> None:
    for name in ("dtype", "enforce_eager"):
        if getattr(device, name) not in (None, getattr(DeviceConfig, name)):
            logger.warning("%s has no effect on the cpu back end", name)


def _check_instruction_set(wanted: str | None, usable: list[str]) -> None:
    if wanted and wanted not in usable:
        raise ModelError(f"this CPU has no {brief(wanted)} kernels; it has {', '.join(usable)}")
