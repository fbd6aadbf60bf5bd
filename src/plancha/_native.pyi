import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

PANEL: int
PAGE_TOKENS: int
TILE_CHANNELS: int
CENTROIDS: int
LEDGER_BYTES: int

_Floats: TypeAlias = NDArray[np.float32]

class Finish(enum.Enum):
    STORE = 0
    ADD = 1
    ACTIVATE = 2
    GATE = 3

def kept_rows_bytes(width: int, /) -> int: ...
def slab_bytes(kv_format: str, head_dim: int, /) -> int: ...
def instruction_sets() -> list[str]: ...
def interleave(
    rows: NDArray[np.uint8], fields: Sequence[tuple[int, int]], out: NDArray[np.uint8], /
) -> None: ...
def set_grids(words: NDArray[np.uint32], /) -> None: ...
def place_memory(memory: NDArray[np.uint8], nodes: Sequence[int], /) -> None: ...
def search_q4_scales(groups: _Floats, scales: _Floats, /) -> None: ...

class Threads:
    def __init__(self, placements: Sequence[object], is_simulated: bool = False) -> None: ...
    def take_task_times(self) -> list[list[float]]: ...
    def ceilings(
        self, instruction_set: str, memory: NDArray[np.uint8], /
    ) -> tuple[float, float, float]: ...

class Adapter:
    def __init__(self, layers: Sequence[tuple[_Floats, _Floats] | None], /) -> None: ...

class Program:
    """The methods that record ops are called by name. csrc/bindings.cpp has them."""

    def __init__(
        self,
        instruction_set: str,
        threads: Threads,
        schedule: object,
        max_tokens: int,
        pool: NDArray[np.uint8],
        slow_tier: NDArray[np.uint8],
        /,
    ) -> None: ...
    def set_vocabulary(self, size: int, /) -> None: ...
    def sample(self, logits: _Floats, /) -> None: ...
    def profile(self, batch: object, /) -> Sequence[tuple[str, float, float, float, bool]]: ...
    def accept_drafts(self, batch: object, /) -> None: ...
    def run(self, batch: object, /) -> Sequence[tuple[Any, ...]]: ...
