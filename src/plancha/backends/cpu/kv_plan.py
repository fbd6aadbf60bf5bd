"""Where each layer's keys and values go in a page, and the native op that attends to them."""

from typing import NamedTuple

import numpy as np

from plancha._native import LEDGER_BYTES, slab_bytes
from plancha.backends.calibration import hadamard_matrix, sketch_columns
from plancha.backends.kv_layout import KvLayout
from plancha.errors import ModelError
from plancha.graph.ops import AttentionState
from plancha.weights.formats import Floats

_NOTHING = np.empty(0, np.float32)
# A sketch predicts poorly in the first layers, whose attention is spread widely.
_UNSKETCHED_LAYERS = 2


class LayerPlan(NamedTuple):
    method: str
    place: tuple[str, int, int, Floats, Floats]
    further_arguments: tuple[object, ...]
    basis: Floats | None  # for the queries and keys, after their rotation


class _Page:
    def __init__(self) -> None:
        self._used = 0
        self._alignment = 64

    @property
    def size(self) -> int:
        """An odd multiple of about a slab.

        At a multiple of a large power of two, one head's keys from all pages would compete for the
        same few cache sets.
        """
        return self._alignment * (-(-self._used // self._alignment) | 1) if self._used else 0

    def allot(self, heads: int, slab: int) -> int:
        self._alignment = min(8192, 1 << slab.bit_length() - 1)
        self._used += heads * slab
        return self._used - heads * slab


class KvPlan:
    def __init__(self, layout: KvLayout) -> None:
        self.layout = layout
        self.page, self.slow_page = _Page(), _Page()
        self._layers = 0

    def add(self, state: AttentionState) -> LayerPlan:
        policy, kernel = self.layout.policy, self.layout.format.kernel
        if state.window and policy in ("h2o", "infinigen"):
            raise ModelError(f"kv_policy {policy} cannot be used with sliding-window layers")
        fitted, dim = self._calibration(state), state.head_dim
        heads = state.kv_heads if self._layers in self.layout.layers else 0
        self._layers += 1

        page = self.slow_page if policy == "infinigen" else self.page
        offset = page.allot(heads, slab_bytes(kernel, dim) + LEDGER_BYTES * (policy == "h2o"))
        used = self.layout.format.calibration
        mean, centroids = (
            fitted[part] if used == part else _NOTHING for part in ("mean", "centroids")
        )
        place, basis = (
            (kernel, dim, offset, mean, centroids),
            fitted["basis"] if used == "basis" else None,
        )
        if policy != "infinigen":
            return LayerPlan(
                "attend_heavy_hitters" if policy == "h2o" else "attend", place, (), basis
            )

        columns, is_sketched = sketch_columns(dim), self._layers > _UNSKETCHED_LAYERS
        # Unsketched layers take a place too, so that a page is never empty.
        offset = self.page.allot(
            state.kv_heads if is_sketched else 1, slab_bytes("SKETCH", columns)
        )
        sketch = "SKETCH", columns, offset, _NOTHING, _NOTHING
        skews = fitted["skews"] if is_sketched else _NOTHING
        return LayerPlan("attend_fetched", place, (sketch, skews), basis)

    def finish(self) -> None:
        if self.layout.calibration:
            self.layout.calibration.check_layer_count(self._layers)

    def _calibration(self, state: AttentionState) -> dict[str, Floats]:
        """The next layer's, for keys as the kernels will see them."""
        if not (found := self.layout.calibration):
            return {}
        layer, dim, form = self._layers, state.head_dim, self.layout.format
        found.check_layer(layer, state.kv_heads, dim)
        # In float64, so that the order in which BLAS adds all but never shows.
        turn = hadamard_matrix(dim).astype(np.float64) if form.is_rotated else np.eye(dim)
        key_turn = turn @ found.bases[layer] if form.calibration == "basis" else turn
        parts = {
            "mean": found.mean_keys[layer] @ turn,
            "centroids": found.centroids[layer] @ turn,
            "basis": found.bases[layer],
            "skews": key_turn.T @ found.skews[layer],
        }
        return {name: part.astype(np.float32).ravel() for name, part in parts.items()}
