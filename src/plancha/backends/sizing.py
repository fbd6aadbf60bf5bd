"""How large a KV cache, and so how long a context, the memory allows."""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from plancha.backends.batch import Backend
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.loading import Workload
from plancha.errors import ModelError
from plancha.progress import format_bytes

logger = logging.getLogger(__name__)

# Left for Python and requests in flight.
OVERHEAD_BYTES = 256 << 20
# Of the memory that then remains. The prefix cache fills the pool in time, and a laptop has
# other work to do.
_KV_SHARE = 0.5
# For what a model's tower has made of recent images.
IMAGE_CACHE_BYTES = 128 << 20
# A draft model's KV cache, as a share of the main one's bytes.
DRAFT_KV_SHARE = 0.25
# Of a card's memory, unless the user gives another. It is vLLM's default.
CARD_SHARE = 0.92


class Needs(NamedTuple):
    weight_bytes: int
    page_bytes: int
    slow_page_bytes: int = 0
    working_bytes: int = 0
    state_pages: int = 0  # of each sequence
    mappable_bytes: int = 0  # of the weights
    memory_pages: int = 0  # for each sequence's cross attention

    @property
    def fixed_pages(self) -> int:
        """That a sequence takes, whatever its length."""
        return self.state_pages + self.memory_pages


class Room(NamedTuple):
    available: int
    promised: int = 0  # to other models


def context_of(max_positions: int, workload: Workload) -> int:
    context = workload.max_model_len or max_positions
    if context > max_positions:
        raise ModelError(f"max_model_len is {context}, but the model allows {max_positions}")
    return context


def size_pool(
    max_positions: int, windows: Sequence[int | None], needs: Needs, room: Room, workload: Workload
) -> tuple[int, int]:
    """The number of KV pages and the context length."""
    context = context_of(max_positions, workload)
    available = max(0, int(room.available * (workload.gpu_memory_utilization or 1)) - room.promised)
    working = OVERHEAD_BYTES + needs.working_bytes
    spare = available - needs.weight_bytes - working
    kv_bytes = workload.kv_cache_memory_bytes
    if spare < (kv_bytes or needs.page_bytes):
        others = f", beside other models' {format_bytes(room.promised)}" if room.promised else ""
        would_fit = spare + needs.mappable_bytes >= (kv_bytes or needs.page_bytes)
        advice = "; with offload_dir it would run, slowly, from the disk" * would_fit
        raise ModelError(
            f"the weights ({format_bytes(needs.weight_bytes)}), "
            f"the KV cache ({format_bytes(kv_bytes or needs.page_bytes)}) and working space "
            f"({format_bytes(working)}) do not fit the {format_bytes(available)} "
            f"of memory that is available{others}{advice}"
        )
    if not needs.page_bytes:  # an encoder's
        return 1, context

    def pages_for(tokens: int) -> int:
        return workload.sequence_pages(windows, tokens) + needs.fixed_pages

    context_pages = pages_for(context)
    if kv_bytes is None:
        # The share gives way to one whole context, if the user has asked for that length.
        least = min(spare, pages_for(workload.max_model_len or 1) * needs.page_bytes)
        kv_bytes = spare if workload.gpu_memory_utilization else max(int(spare * _KV_SHARE), least)
    tiers = [("KV cache", kv_bytes, needs.page_bytes)]
    if slow_bytes := needs.slow_page_bytes:
        tiers.append(("kv_disk_bytes", workload.kv_disk_bytes, slow_bytes))
    what, size, page_bytes = min(tiers, key=lambda tier: tier[1] // tier[2])
    if (pages := size // page_bytes) >= context_pages:
        return pages, context
    shortage = (
        f"a context of {context} tokens needs {format_bytes(context_pages * page_bytes)} "
        f"of {what}, but there is {format_bytes(size)}"
    )
    fitting = bisect_right(range(1, context), pages, key=pages_for)
    if workload.max_model_len or not fitting:
        raise ModelError(shortage)
    logger.warning("Lowering max_model_len to %d: %s", fitting, shortage)
    return pages, fitting


def log_memory(needs: Needs, formats: Iterable[str], backend: Backend, context: int) -> None:
    """The cache's tokens are those that it holds in every layer, passed windows included."""
    size = format_bytes(backend.pages * needs.page_bytes)
    tokens = backend.pages // len(backend.windows) * PAGE_TOKENS
    logger.info(
        "Memory: %s of weights (%s)%s; context: %d tokens",
        format_bytes(needs.weight_bytes),
        ", ".join(sorted(set(formats))),
        f", and up to {size} of KV cache ({tokens} tokens)" * bool(needs.page_bytes),
        context,
    )
    if state := needs.state_pages * needs.page_bytes:
        logger.info("Recurrent state: %s of that cache for each sequence", format_bytes(state))
