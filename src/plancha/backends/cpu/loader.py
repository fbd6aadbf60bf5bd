"""Fitting a model to this machine's CPU and memory."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from plancha import machine, topology
from plancha._native import instruction_sets
from plancha.backends.batch import Batch, Chunk, LogitsRequest, state_of, tables_of
from plancha.backends.config import DRAFT_ROWS, ENCODER_STEP_TOKENS, DeviceConfig
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.packing import packed_bytes
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.cpu.schedule import Schedule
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
from plancha.weights.formats import Q8_0
from plancha.weights.tensor import Tensor

logger = logging.getLogger(__name__)


def capabilities(device: DeviceConfig) -> Feature:
    provides = [
        FromBackend.ALL_HEADS,
        FromBackend.ATTENTION_SCORES,
        FromBackend.DRAFTERS,
        FromBackend.ENCODERS,
        FromBackend.FITTED_CODING,
        FromBackend.KV_CODING,
        FromBackend.MAPPED_WEIGHTS,
        FromBackend.NATIVE_KERNELS,
        FromBackend.RETENTION,
        FromBackend.TAPS,
        FromBackend.TOWERS,
        FromBackend.WHOLE_PAGES,
    ]
    return Feature("the cpu back end", provides=provides, decides=FromBackend)


def probe(device: DeviceConfig) -> None:
    _check_instruction_set(device.instruction_set, instruction_sets())


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    device, target = workload.device, neighbours.target
    threads = device.threads or topology.default_threads()
    plans, needs = plan_for(model, workload)
    usable = instruction_sets()
    if model.is_encoder and any(each.format is Q8_0 for each in plans.own.matrices):
        # VNNI's int8 activations triple an embedding's error, so they have to be asked for.
        usable.sort(key=lambda name: "vnni" in name)
    instruction_set = choose_instruction_set(device.instruction_set, usable)
    step_tokens, rows = _step_size(model, workload)
    room, windows = (
        Room(machine.available_memory(), neighbours.reserved_bytes),
        plans.own.kv.windows,
    )
    pages, context = size_pool(model.network.max_positions, windows, needs, room, workload)
    folder = user_path(device.offload_dir) if device.offload_dir else None
    build = partial(
        CpuBackend,
        pages=pages,
        threads=threads,
        instruction_set=instruction_set,
        thread_pools=neighbours.thread_pools,
    )
    backend = build(
        plans.own,
        max_tokens=rows,
        # A schedule sets the number of threads, so a draft model takes its target's.
        schedule=target.schedule if isinstance(target, CpuBackend) else device.schedule,
        slow_folder=workload.slow_folder,
        offload_folder=folder,
    )
    beside = partial(build, schedule=backend.schedule, host=backend)
    towers = [beside(plan, max_tokens=size) for plan, size in plans.towers.items()]
    drafter = None
    if plans.drafter:
        drafter = beside(plans.drafter, max_tokens=DRAFT_ROWS, offload_folder=folder)
        if device.schedule == "auto":
            _choose_streams(drafter)
    warn_of_gpu_options(device)
    logger.info("Kernels: %s, threads: %d", instruction_set, backend.schedule.threads(threads))
    log_memory(needs, (each.format.name for each in plans.matrices), backend, context)
    if mapped := sum(map(packed_bytes, plans.matrices)) - needs.weight_bytes:
        logger.info("Mapped: %s more of weights, in %s", format_bytes(mapped), device.offload_dir)
    if needs.slow_page_bytes:
        size = format_bytes(pages * needs.slow_page_bytes)
        logger.info("Slow tier: %s in %s, until exit", size, workload.slow_folder)
    kv_bytes = backend.kv_bytes
    return LoadedBackend(
        backend, context, step_tokens, kv_bytes, kv_bytes, towers=towers, drafter=drafter
    )


def _choose_streams(drafter: CpuBackend) -> None:
    """The best count differs among CPUs, and a tuned schedule suits only the model's formats."""
    chunk = Chunk([0], 0, tables_of([0], len(drafter.windows)), state=state_of(drafter))
    step, seconds = Batch([chunk], [LogitsRequest(0)]), dict[Schedule, float]()
    for schedule in [replace(drafter.schedule, streams=count) for count in (1, 2, 3, 4)] * 3:
        drafter.use(schedule)
        drafter.run(step)
        seconds[schedule] = min(drafter.last_seconds, seconds.get(schedule, math.inf))
    drafter.use(min(seconds, key=seconds.__getitem__))


class Plans(NamedTuple):
    own: CpuPlan
    towers: dict[CpuPlan, int]  # each with its rows
    drafter: CpuPlan | None

    @property
    def matrices(self) -> set[Tensor]:
        plans = filter(None, (self.own, *self.towers, self.drafter))
        return {each for plan in plans for each in plan.matrices}

    @property
    def sparse_matrices(self) -> set[Tensor]:
        drafter = set(self.drafter.sparse_matrices if self.drafter else ())
        return drafter.difference(self.own.matrices).union(self.own.sparse_matrices)


def plan_for(model: LoadedModel, workload: Workload) -> tuple[Plans, Needs]:
    graph, draft_graph = model.graphs()
    plan, layout = CpuPlan(graph, workload.layout), replace(workload.layout, is_tapped=False)
    plans = Plans(
        plan,
        {CpuPlan(record(each)): each.max_positions for each in model.towers},
        CpuPlan(draft_graph, layout, target=plan) if draft_graph else None,
    )
    sparse, folder = sum(map(packed_bytes, plans.sparse_matrices)), workload.device.offload_dir
    mapped = sparse if folder else 0
    if folder and not mapped:
        raise ModelError("offload_dir needs a model with experts or large embeddings")
    rows = {plan: _step_size(model, workload)[1], plans.drafter: DRAFT_ROWS} | plans.towers
    return plans, Needs(
        sum(map(packed_bytes, plans.matrices)) - mapped,
        plan.page_bytes,
        plan.kv.slow_page_bytes,
        sum(each.activation_bytes(count) for each, count in rows.items() if each)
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
