"""Fitting a model to a GPU, or to whichever device PyTorch is given."""

import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from plancha import machine, topology
from plancha.backends.config import DeviceConfig
from plancha.backends.invariance import fault_in, whole_and_apart
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.backends.sizing import (
    CARD_SHARE,
    DRAFT_KV_SHARE,
    OVERHEAD_BYTES,
    Needs,
    Room,
    log_memory,
    size_pool,
)
from plancha.backends.torch.backend import TorchBackend
from plancha.backends.torch.device import Device, choose_device, usable_devices
from plancha.backends.torch.graphs import graph_sizes
from plancha.backends.torch.program import TorchProgram
from plancha.backends.torch.sampler import ROWS_AT_ONCE
from plancha.errors import ModelError, first_line
from plancha.graph.ops import record
from plancha.models.loading import LoadedModel
from plancha.progress import format_bytes
from plancha.weights.settings import Settings

logger = logging.getLogger(__name__)

_CUDA_STEP_TOKENS = 2048  # vLLM's default
# What a step holds at once, for each number of its widest activation and each sampled logit.
_ACTIVATION_BYTES = 24
_SAMPLING_BYTES = 64
# Between them, these reach every shape of tile and both ways of splitting a sum.
_TRIAL_CHUNKS = (1, 7, 40, 47, 1)


def probe(config: DeviceConfig) -> None:
    if config.asks_for_torch:
        with _explained("the GPU"):
            choose_device(config.device, config.dtype, Settings("", {}))
        return
    # Metal is never taken unasked, as it expands quantised weights.
    # A driver that is too old is reported in a warning, which belongs in the one line that we log.
    with warnings.catch_warnings(record=True) as remarks, _explained("cuda"):
        warnings.simplefilter("always")
        is_found = "cuda" in usable_devices()
    if not is_found:
        remark = f": {remarks[0].message}" if remarks else ""
        raise ModelError(f"PyTorch cannot use it{remark}".splitlines()[0])


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    config, draft, target = workload.device, neighbours.draft, neighbours.target
    with _explained("the GPU"):
        device = (
            target.device
            if isinstance(target, TorchBackend)
            else choose_device(config.device, config.dtype, model.checkpoint.config)
        )
    threads = config.threads or topology.default_threads()
    if device.target.type == "cpu":
        torch.set_num_threads(threads)
    if device.is_cuda and not workload.max_num_batched_tokens:
        workload = replace(workload, max_num_batched_tokens=_CUDA_STEP_TOKENS)

    with _explained(device.target):
        program = TorchProgram(record(model.network), device, workload.layout)
        if program.device != device and not (config.asks_for_torch or target):
            raise ModelError("this model has only plain GPU ops, which --backend torch runs")
        device, needs = program.device, _needs(program, workload)
        guest = _needs(TorchProgram(record(draft), device), workload) if draft else None
        room = _room(device, workload, needs, guest, neighbours.reserved_bytes)
        # All of a GPU's room is the cache's, as nothing else there needs it.
        sized = replace(workload, gpu_memory_utilization=1) if device.is_cuda else workload
        pages, context = size_pool(
            model.network.max_positions, program.cache.windows, needs, room, sized
        )
        backend = TorchBackend(program, pages=pages, threads=threads)
        if rows := _graph_rows(device, workload):
            logger.info(
                "Compiling kernels and capturing CUDA graphs; the first start takes longest"
            )
            backend.capture(rows, context)
        if device.uses_triton:
            backend.warm_up(workload.step_tokens)
        trial = whole_and_apart(
            backend, program.graph, _TRIAL_CHUNKS, workload.step_tokens, context
        )
        if fault := fault_in(*trial):
            raise ModelError(f"{device} {fault}; try another dtype, or the cpu back end")
    if not target:
        logger.warning("The torch back end's CUDA and Metal paths have not yet run on hardware")
    logger.info("Kernels: %s", device)
    formats = (
        stack[0].format.name if matrix.coding != "dense" else device.dtype_name
        for stack, matrix in program.matrices.items()
    )
    log_memory(needs, formats, backend, context)
    reserved = backend.kv_bytes if device.target.type == "cpu" else 0
    return LoadedBackend(
        backend, context, workload.step_tokens, backend.kv_bytes, reserved, draft_backend="torch"
    )


def release_memory() -> None:
    """That of a model which was dropped, or which failed to start."""
    gc.collect()
    with suppress(RuntimeError):  # after a kernel's fault, every call to CUDA fails
        torch.cuda.empty_cache()


@contextmanager
def _explained(device: torch.device | str) -> Iterator[None]:
    """Drivers, compilers and allocators each have errors of their own."""
    try:
        yield
    except ModelError:
        raise
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"{device} ran out of memory while starting; "
            "lower gpu_memory_utilization or max_num_batched_tokens"
        ) from error
    except Exception as error:
        raise ModelError(f"cannot start on {device}: {first_line(error)}") from error


def _graph_rows(device: Device, workload: Workload) -> int:
    if not device.uses_triton or workload.device.enforce_eager:
        return 0
    if workload.speculates:
        return workload.step_tokens
    return min(workload.max_num_seqs, workload.step_tokens)


def _needs(program: TorchProgram, workload: Workload) -> Needs:
    tokens, vocabulary = workload.step_tokens, program.graph.vocab_size
    # Scoring a prompt takes logits for a whole step, and plain ops copy them.
    logit_rows = tokens * (1 if program.device.uses_triton else 2)
    logit_rows += sum(graph_sizes(_graph_rows(program.device, workload)))
    working = tokens * program.widest * _ACTIVATION_BYTES + 4 * logit_rows * vocabulary
    working += min(tokens, ROWS_AT_ONCE) * vocabulary * _SAMPLING_BYTES
    return Needs(program.weight_bytes, program.cache.page_bytes, 0, working, program.states.pages)


def _room(
    device: Device,
    workload: Workload,
    needs: Needs,
    guest: Needs | None,
    reserved_bytes: int,
) -> Room:
    """`guest` is what a draft model will need, once this one has been loaded."""
    if device.is_cuda:
        available = _cuda_room(workload)
    elif device.target.type == "mps":
        spare = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        available = min(spare, machine.available_memory())
    else:
        available = machine.available_memory() - reserved_bytes
    if not guest:
        return Room(available)
    promised = guest.weight_bytes + guest.working_bytes + OVERHEAD_BYTES
    caches = max(0, available - promised - needs.weight_bytes - needs.working_bytes)
    share = DRAFT_KV_SHARE / (1 + DRAFT_KV_SHARE) if device.is_cuda else 0
    return Room(available, promised + int(caches * share))


def _cuda_room(workload: Workload) -> int:
    """As in vLLM, the share is of the card's whole memory, and a cache size overrides it."""
    release_memory()
    free, total = torch.cuda.mem_get_info()
    if workload.kv_cache_memory_bytes:
        return free
    wanted = int(total * (workload.gpu_memory_utilization or CARD_SHARE))
    if workload.gpu_memory_utilization and wanted > free:
        raise ModelError(
            f"gpu_memory_utilization asks for {format_bytes(wanted)} of the GPU's "
            f"{format_bytes(total)}, but only {format_bytes(free)} is free"
        )
    return min(wanted, free)
