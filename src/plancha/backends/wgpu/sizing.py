"""Fitting a model's steps and its cache to a GPU's memory, and to the size of its bindings."""

import logging
from dataclasses import replace
from typing import NamedTuple

from plancha import machine
from plancha.backends.config import ENCODER_STEP_TOKENS
from plancha.backends.loading import Neighbours, Workload
from plancha.backends.sizing import (
    CARD_SHARE,
    DRAFT_KV_SHARE,
    OVERHEAD_BYTES,
    Needs,
    Room,
    context_of,
    size_pool,
)
from plancha.backends.wgpu.device import Device
from plancha.backends.wgpu.kernels import build_program
from plancha.backends.wgpu.pool import MOST_SLABS
from plancha.backends.wgpu.program import Program, Settings
from plancha.errors import ModelError
from plancha.graph.nodes import Graph
from plancha.graph.ops import record
from plancha.progress import format_bytes

logger = logging.getLogger(__name__)

_MOST_ROWS = 65535  # as a dispatch has no more workgroups along one axis
# Mesa 22's software driver leaves a shader's loops after 65,535 turns in all, and says nothing.
_MOST_SOFTWARE_ROWS = 512
_MOST_MEMORY = 1 << 40
# An integrated GPU's buffers take the host's memory at once, and not as they are written.
_SHARED_MEMORY_CONTEXTS = 8


class Fit(NamedTuple):
    settings: Settings
    step_tokens: int
    needs: Needs


def fit(
    graph: Graph,
    longest: int,
    device: Device,
    workload: Workload,
    neighbours: Neighbours,
    is_half: bool,
) -> Fit:
    """`longest` is the model's own context."""
    adapter, context = device.adapter, context_of(longest, workload)
    settings = Settings(adapter, 1, context, 1, adapter.binding_bytes, is_half, workload.speculates)
    sketch = build_program(graph, settings)
    budget, rows = _step_size(sketch, workload)
    workload, needs = replace(workload, max_num_batched_tokens=budget), _needs(sketch, rows)
    promised = 0  # to a draft model, which is loaded next
    if neighbours.draft:
        guest = _needs(build_program(record(neighbours.draft), settings), rows)
        promised = guest.weight_bytes + guest.working_bytes + OVERHEAD_BYTES

    def sized(room: Room, own: Workload, most: int) -> tuple[int, int]:
        pages, context = size_pool(longest, sketch.pool.windows, needs, room, own)
        if pages <= most:
            return pages, context
        own = replace(own, kv_cache_memory_bytes=max(1, most * needs.page_bytes))
        if workload.kv_cache_memory_bytes:
            size = format_bytes(most * needs.page_bytes)
            logger.warning("Lowering kv_cache_memory_bytes to %s, all that this GPU can bind", size)
        return size_pool(longest, sketch.pool.windows, needs, room, own)

    most, wanted = MOST_SLABS * sketch.pool.slab_pages, _MOST_MEMORY
    if adapter.kind != "discrete":
        if not (workload.kv_cache_memory_bytes or workload.gpu_memory_utilization):
            one = workload.sequence_pages(sketch.pool.windows, context) + needs.fixed_pages
            most = min(most, _SHARED_MEMORY_CONTEXTS * one)
        room = Room(machine.available_memory(), promised + neighbours.reserved_bytes)
        pages, context = sized(room, workload, most)
        wanted = promised + needs.weight_bytes + needs.working_bytes + pages * needs.page_bytes
    # An integrated GPU may be allowed only a part of the host's memory.
    free = wanted if adapter.kind == "software" else device.free_bytes(wanted)
    if adapter.kind == "discrete" or free < wanted:
        room = _own_room(free, workload, needs, promised)
        pages, context = sized(room, replace(workload, gpu_memory_utilization=1), most)
    return Fit(replace(settings, rows=rows, context=context, pages=pages), budget, needs)


def _step_size(sketch: Program, workload: Workload) -> tuple[int, int]:
    """A step's budget of tokens, and the most that it can have, as whole inputs may overrun."""
    binding, asked = sketch.settings.adapter.binding_bytes, workload.max_num_batched_tokens
    most = min(_MOST_ROWS, binding // max(each.size for each in sketch.working))
    wanted, overrun = workload.step_tokens, 0
    if sketch.graph.is_encoder:
        wanted, overrun = asked or ENCODER_STEP_TOKENS, sketch.settings.context
    elif sketch.settings.adapter.kind == "software":
        most = min(most, _MOST_SOFTWARE_ROWS)
    if most <= overrun:
        raise ModelError(
            f"this GPU's bindings of {format_bytes(binding)} hold the activations of only "
            f"{most} tokens; lower max_model_len"
        )
    budget = min(wanted, most - overrun)
    if asked and budget < asked:
        logger.warning("Lowering max_num_batched_tokens to %d, all that this GPU can take", budget)
    return budget, budget + overrun


def _needs(sketch: Program, rows: int) -> Needs:
    weights = sum(each.nbytes for each in sketch.matrices.values())
    # Results are read back through a buffer of their own.
    results = sum(4 * each.width for each in sketch.graph.results)
    working = rows * (results + sum(each.size for each in sketch.working))
    return Needs(weights, sketch.pool.page_bytes, 0, working, sketch.pool.state_pages)


def _own_room(free: int, workload: Workload, needs: Needs, promised: int) -> Room:
    """All of it is for the caches, as nothing else there needs it."""
    if not workload.kv_cache_memory_bytes:
        free = int(free * (workload.gpu_memory_utilization or CARD_SHARE))
    caches = max(0, free - promised - needs.weight_bytes - needs.working_bytes)
    share = DRAFT_KV_SHARE / (1 + DRAFT_KV_SHARE) if promised else 0
    return Room(free, promised + int(caches * share))
