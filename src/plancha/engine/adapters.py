"""Fitting LoRA adapters to a model's layers, and keeping the recently used ones in memory."""

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from plancha.backends.batch import Backend, LowRank
from plancha.errors import ModelError, brief, first_line
from plancha.graph.layers import Linear
from plancha.weights.lora import Update, read_lora


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for `LLM` to use: a folder or a Hub id. A new name or number reads it afresh."""

    lora_name: str
    lora_int_id: int
    lora_path: str


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    digest: bytes  # of its values, which is all that cached pages depend on
    prepared: object  # the back end's form of it


class AdapterCache:
    """Any thread may use it. An adapter that drops out lives on until its requests have ended."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self.capacity = capacity
        self._backend = backend
        self._recent: OrderedDict[Hashable, Adapter] = OrderedDict()
        self._alive: WeakValueDictionary[Hashable, Adapter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, request: LoRARequest) -> Adapter:
        adapter = self._alive.get(request) or self._load(request)
        with self._lock:
            adapter = self._recent[request] = self._alive.setdefault(request, adapter)
            self._recent.move_to_end(request)
            if len(self._recent) > self.capacity:
                self._recent.popitem(last=False)
        return adapter

    def forget(self, request: LoRARequest) -> None:
        with self._lock:
            self._recent.pop(request, None)

    def _load(self, request: LoRARequest) -> Adapter:
        source = str(request.lora_path)
        try:
            updates = _fit(source, read_lora(source), self._backend.layers)
        except OSError as error:
            raise ModelError(f"cannot read {brief(source, 300)}: {first_line(error)}") from error
        digest = hashlib.sha256()
        for update in updates:
            digest.update(repr(update and update.down.shape).encode())
            for matrix in update or ():
                digest.update(matrix.tobytes())
        return Adapter(request.lora_name, digest.digest(), self._backend.prepare_adapter(updates))


def _fit(source: str, updates: dict[str, Update], layers: Sequence[Linear]) -> list[LowRank | None]:
    if any(layer.is_rescaled for layer in layers):
        raise ModelError("an encoder that was quantised as it loaded cannot take adapters")
    by_name = {
        _bare(name): update for name, update in updates.items() if "vision_tower." not in name
    }
    known = {_bare(name) for layer in layers for name in (layer.name, layer.fused_name)}
    if strangers := by_name.keys() - known:
        raise ModelError(
            f"{source} adapts {brief(min(strangers))}, which is not among this model's "
            "attention, MLP and output projections"
        )

    def fit(layer: Linear) -> LowRank | None:
        name, outputs = layer.name, layer.weight.rows
        rows: Sequence[int] = range(outputs)
        if layer.fused and _bare(layer.fused_name) in by_name:
            name, rows, outputs = layer.fused
        if not (update := by_name.get(_bare(name))):
            return None
        shape, wanted = (update.up.rows, update.down.columns), (outputs, layer.weight.columns)
        if shape != wanted:
            raise ModelError(f"{source} is for another model: {name} is {shape}, not {wanted}")
        down, up = update.down.values(), update.up.values()[list(rows)] * np.float32(update.scale)
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise ModelError(f"{source} has values in {name} that are not finite")
        order = layer.weight.column_order
        return LowRank(down if order is None else down[:, order], up)

    return list(map(fit, layers))


def _bare(name: str) -> str:
    """A layer's name without those of the wrappers that a model may have been trained in."""
    return re.sub(r"^((model|language_model|transformer|backbone)\.)+", "", name)
