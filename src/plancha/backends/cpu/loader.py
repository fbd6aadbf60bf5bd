"""Fitting a model to this machine's CPU and memory."""

import logging

from plancha import machine, topology
from plancha._native import instruction_sets
from plancha.backends.config import ENCODER_STEP_TOKENS, DeviceConfig
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.packing import packed_bytes
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.backends.sizing import (
    IMAGE_CACHE_BYTES,
    Needs,
    Room,
    context_of,
    log_memory,
    size_pool,
)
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
        FromBackend.TOWERS,
        FromBackend.WHOLE_PAGES,
    ]
    return Feature("the cpu back end", provides=provides, decides=FromBackend)


def probe(device: DeviceConfig) -> None:
    _check_instruction_set(device.instruction_set, instruction_sets())


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    device, target = workload.device, neighbours.target
    instruction_set = choose_instruction_set(device.instruction_set, instruction_sets())
    threads = device.threads or topology.default_threads()
    plans, needs = plan_for(model, workload)
    plan = plans[0]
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
    towers = [
        CpuBackend(
            own,
            pages=pages,
            max_tokens=tower.max_positions,
            threads=threads,
            instruction_set=instruction_set,
            schedule=backend.schedule,
            thread_pools=neighbours.thread_pools,
            decoder=backend,
        )
        for tower, own in zip(model.towers, plans[1:], strict=True)
    ]
    warn_of_gpu_options(device)
    logger.info("Kernels: %s, threads: %d", instruction_set, backend.schedule.threads(threads))
    log_memory(needs, (x.format.name for each in plans for x in each.matrices), backend, context)
    if mapped := sum(each.weight_bytes for each in plans) - needs.weight_bytes:
        logger.info("Mapped: %s more of weights, in %s", format_bytes(mapped), device.offload_dir)
    if needs.slow_page_bytes:
        size = format_bytes(pages * needs.slow_page_bytes)
        logger.info("Slow tier: %s in %s, until exit", size, workload.slow_folder)
    kv_bytes = backend.kv_bytes
    return LoadedBackend(backend, context, step_tokens, kv_bytes, kv_bytes, towers=towers)


def plan_for(model: LoadedModel, workload: Workload) -> tuple[list[CpuPlan], Needs]:
    """The network's plan comes first, and then those of its towers."""
    plan, folder = CpuPlan(model.graph_with_images(), workload.layout), workload.device.offload_dir
    sparse = sum(map(packed_bytes, plan.sparse_matrices))
    mapped = sparse if folder else 0
    if folder and not mapped:
        raise ModelError("offload_dir needs a model with experts or large embeddings")
    towers = {CpuPlan(record(each)): each.max_positions for each in model.towers}
    plans = {plan: _step_size(model, workload)[1]} | towers
    return list(plans), Needs(
        sum(each.weight_bytes for each in plans) - mapped,
        plan.page_bytes,
        plan.kv.slow_page_bytes,
        sum(each.activation_bytes(rows) for each, rows in plans.items())
        + IMAGE_CACHE_BYTES * bool(model.vision),
        plan.state.pages,
        sparse - mapped,
        -(-plan.graph.memory_tokens // PAGE_TOKENS),
    )


def _step_size(model: LoadedModel, workload: Workload) -> tuple[int, int]:
    """A step's budget of tokens, and the most that it can have, as whole inputs may overrun."""
    if not model.is_encoder:
        return workload.step_tokens, workload.step_tokens + workload.longest_span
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
