"""Fitting a model to this machine's CPU and memory."""

import logging
from pathlib import Path

from plancha import machine
from plancha._native import instruction_sets
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.trace import Trace
from plancha.engine.options import EngineOptions
from plancha.engine.sizing import Needs, Room, log_memory, size_pool
from plancha.errors import ModelError, brief
from plancha.graph.ops import Model
from plancha.progress import format_bytes

logger = logging.getLogger(__name__)


def load(
    model: Model, options: EngineOptions, slow_folder: Path | None, partner: CpuBackend | None
) -> tuple[CpuBackend, int]:
    """The back end, and the context length that it has room for."""
    if options.kv_host_bytes:
        raise ModelError("kv_host_bytes needs a GPU; here, raise kv_cache_memory_bytes instead")
    instruction_set = choose_instruction_set(options.instruction_set, instruction_sets())
    threads = options.threads or machine.usable_threads()
    trace = Trace(model, options.kv_layout())
    activations = trace.activation_bytes(options.step_tokens)
    needs = Needs(trace.weight_bytes, trace.page_bytes, trace.kv.slow_page.size, activations)
    # A partner's cache is still untouched, so the system counts it as free.
    room = Room(machine.available_memory(), partner.kv_bytes if partner else 0)
    pages, context = size_pool(model.max_positions, needs, room, options)
    backend = CpuBackend(
        trace,
        pages=pages,
        max_tokens=options.step_tokens,
        threads=threads,
        instruction_set=instruction_set,
        schedule=options.schedule,
        partner=partner,
        slow_folder=slow_folder if needs.slow_page_bytes else None,
    )
    warn_of_gpu_options(options)
    logger.info("Kernels: %s, threads: %d", instruction_set, backend.schedule.threads(threads))
    log_memory(needs, (matrix.format.name for matrix in trace.matrices), pages, context)
    if needs.slow_page_bytes:
        size = format_bytes(pages * needs.slow_page_bytes)
        logger.info("Slow tier: %s in %s, until exit", size, options.kv_disk_dir)
    return backend, context


def choose_instruction_set(wanted: str | None, usable: list[str]) -> str:
    if wanted and wanted not in usable:
        raise ModelError(f"this CPU has no {brief(wanted)} kernels; it has {', '.join(usable)}")
    if usable == ["portable"]:
        logger.warning("There are no tuned kernels for this CPU; the portable ones are much slower")
    return wanted or usable[0]


def warn_of_gpu_options(options: EngineOptions) -> None:
    for name in ("dtype", "enforce_eager"):
        if getattr(options, name) not in (None, getattr(EngineOptions, name)):
            logger.warning("%s has no effect on the cpu back end", name)
