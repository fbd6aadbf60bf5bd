"""Where each layer's keys and values go in a page, and the nodes that its KV format needs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plancha._native import LEDGER_BYTES, kept_rows_bytes, slab_bytes
from plancha.backends.calibration import hadamard_matrix, hadamard_order
from plancha.backends.kv_layout import PAGE_TOKENS, KvLayout
from plancha.graph.layer_groups import layer_groups
from plancha.graph.nodes import (
    Attend,
    AttendAgain,
    AttendMemory,
    ChooseKeys,
    Graph,
    KeepRow,
    Memorise,
    Node,
    PreviousRow,
    RowWise,
    Store,
    Value,
)
from plancha.weights.formats import Floats

_NOTHING = np.empty(0, np.float32)


class CacheSpec(NamedTuple):
    """Where a layer's keys and values go, and in what form."""

    format: str
    head_dim: int
    group: int  # whose page table it uses
    offset: int  # within a page
    mean_keys: Floats = _NOTHING
    centroids: Floats = _NOTHING


class Sketch(NamedTuple):
    """As in csrc/runtime/fetcher.h."""

    cache: CacheSpec
    basis: Floats
    mean_values: Floats


@dataclass(eq=False)
class PagedAttend(Attend):
    cache: CacheSpec
    evicts: bool  # under h2o
    sketch: Sketch | None  # under infinigen


@dataclass(eq=False)
class PagedAttendAgain(AttendAgain):
    cache: CacheSpec


@dataclass(eq=False)
class PagedStore(Store):
    cache: CacheSpec


@dataclass(eq=False)
class PagedKeepRow(KeepRow):
    place: tuple[int, int]  # a layer group, and an offset within its pages


@dataclass(eq=False)
class PagedPreviousRow(PreviousRow):
    place: tuple[int, int]


@dataclass(eq=False)
class PagedMemorise(Memorise):
    cache: CacheSpec


@dataclass(eq=False)
class PagedAttendMemory(AttendMemory):
    cache: CacheSpec


@dataclass(eq=False)
class PagedChooseKeys(ChooseKeys):
    group: int  # whose page table it uses
    offset: int  # of a page's keys, which are floats


@dataclass(eq=False)
class Hadamard(RowWise):
    x: Value
    order: int
    out: Value


@dataclass(eq=False)
class Rebase(RowWise):
    """Multiplies each head by a square matrix."""

    x: Value
    basis: Floats
    head_dim: int
    out: Value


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
    """Its `graph` has a `PagedAttend` for each attention, between the format's rotations."""

    def __init__(self, graph: Graph, layout: KvLayout, target: "KvPlan | None" = None) -> None:
        """A drafter's layers lie where the plan of its target has put them."""
        layout.check(graph)
        self._layout = layout
        groups = layer_groups(graph)
        self.windows = [group.window for group in groups]
        self._groups = {layer: at for at, group in enumerate(groups) for layer in group.layers}
        self._pages, self._slow_page = [_Page() for _ in groups], _Page()
        self._memory_page = _Page()
        self._caches: dict[int, CacheSpec] = {}  # by layer
        self._draft_caches: dict[int, CacheSpec] = target._draft_caches if target else {}
        self._row_place: tuple[int, int] | None = target._row_place if target else None
        self.graph = graph.with_nodes([new for node in graph.nodes for new in self._lower(node)])
        self.page_bytes = max(page.size for page in (*self._pages, self._memory_page))
        self.slow_page_bytes = self._slow_page.size

    def _lower(self, node: Node) -> list[Node]:
        if isinstance(node, Memorise | AttendMemory):
            return [self._lower_memory(node)]
        if isinstance(node, Store | Attend) and node.attention.only_drafts:
            return [self._lower_draft(node)]
        if isinstance(node, KeepRow):
            return [PagedKeepRow(node.x, self._allot_rows(node.x.width))]
        if isinstance(node, PreviousRow):
            return [PagedPreviousRow(node.out, self._allot_rows(node.out.width))]
        if isinstance(node, ChooseKeys):
            group, index = self._groups[node.layer], node.index
            offset = self._pages[group].allot(1, 4 * index.dim * PAGE_TOKENS // index.group_tokens)
            return [PagedChooseKeys(node.queries, node.keys, index, node.layer, group, offset)]
        return self._lower_attention(node) if isinstance(node, Attend | AttendAgain) else [node]

    def _lower_memory(self, node: Memorise | AttendMemory) -> Node:
        rule = node.attention
        offset = self._memory_page.allot(rule.kv_heads, slab_bytes("INT16", rule.head_dim))
        cache = CacheSpec("INT16", rule.head_dim, 0, offset)
        if isinstance(node, Memorise):
            return PagedMemorise(node.keys, node.values, rule, cache)
        return PagedAttendMemory(node.queries, rule, node.out, cache)

    def _lower_draft(self, node: Store | Attend) -> Node:
        """Always in 16 bits, as a calibration knows nothing of a drafter."""
        state, layer, group = node.attention, node.layer, self._groups[node.layer]
        if not (cache := self._draft_caches.get(layer)):
            offset = self._pages[group].allot(state.kv_heads, slab_bytes("INT16", state.head_dim))
            cache = self._draft_caches[layer] = CacheSpec("INT16", state.head_dim, group, offset)
        stored = node.keys, node.values, state, layer
        if isinstance(node, Store):
            return PagedStore(*stored, cache)
        return PagedAttend(node.queries, *stored, node.out, cache, False, None)

    def _allot_rows(self, width: int) -> tuple[int, int]:
        if not self._row_place:
            group = self._groups[max(self._groups)]  # that of the drafter's last layer
            self._row_place = group, self._pages[group].allot(1, kept_rows_bytes(width))
        return self._row_place

    def _lower_attention(self, node: Attend | AttendAgain) -> list[Node]:
        form, dim, fitted = self._layout.format, node.attention.head_dim, self._calibration(node)
        nodes: list[Node] = []

        def prepared(x: Value, is_scored: bool) -> Value:
            if form.is_rotated:
                nodes.append(Hadamard(x, hadamard_order(dim), x := Value(x.width)))
            if is_scored and form.calibration == "basis":
                nodes.append(Rebase(x, fitted["basis"], dim, x := Value(x.width)))
            return x

        queries, policy = prepared(node.queries, True), self._layout.policy
        out = Value(node.out.width) if form.is_rotated else node.out
        if isinstance(node, Attend):
            keys, values = prepared(node.keys, True), prepared(node.values, False)
            cache = self._caches[node.layer] = self._allot(node, fitted)
            paging = cache, policy == "h2o", self._allot_sketch(node, fitted)
            nodes.append(PagedAttend(queries, keys, values, node.state, node.layer, out, *paging))
        else:
            cache = self._caches[node.layer]
            nodes.append(PagedAttendAgain(queries, node.attention, node.layer, out, cache))
        if form.is_rotated:  # the rotation is its own inverse
            nodes.append(Hadamard(out, hadamard_order(dim), node.out))
        return nodes

    def _allot(self, node: Attend, fitted: dict[str, Floats]) -> CacheSpec:
        form, policy, dim = self._layout.format, self._layout.policy, node.state.head_dim
        group = self._groups[node.layer]
        page = self._slow_page if policy == "infinigen" else self._pages[group]
        slab = slab_bytes(form.kernel, dim) + LEDGER_BYTES * (policy == "h2o")
        mean, centroids = (
            fitted[part] if form.calibration == part else _NOTHING for part in ("mean", "centroids")
        )
        offset = page.allot(node.state.kv_heads, slab)
        return CacheSpec(form.kernel, dim, group, offset, mean, centroids)

    def _allot_sketch(self, node: Attend, fitted: dict[str, Floats]) -> Sketch | None:
        if self._layout.policy != "infinigen":
            return None
        dim = node.state.head_dim
        offset = self._pages[0].allot(node.state.kv_heads, slab_bytes("SKETCH", dim))
        cache = CacheSpec("SKETCH", dim, 0, offset, fitted["sketch mean"])
        return Sketch(cache, fitted["sketch basis"], fitted["mean value"])

    def _calibration(self, node: Attend | AttendAgain) -> dict[str, Floats]:
        """The layer's, for keys as the kernels will see them."""
        if not (found := self._layout.calibration):
            return {}
        layer, dim, form = node.layer, node.attention.head_dim, self._layout.format
        found.check_heads(node.attention.kv_heads, dim)
        # In float64, so that the order in which BLAS adds all but never shows.
        turn = hadamard_matrix(dim).astype(np.float64) if form.is_rotated else np.eye(dim)
        key_turn = turn @ found.bases[layer] if form.calibration == "basis" else turn
        sketch_turn = np.eye(dim) if form.is_rotated else hadamard_matrix(dim).astype(np.float64)
        parts = {
            "mean": found.mean_keys[layer] @ turn,
            "mean value": found.mean_values[layer] @ turn,
            "centroids": found.centroids[layer] @ turn,
            "basis": found.bases[layer],
            "sketch mean": found.mean_keys[layer] @ key_turn @ sketch_turn,
            "sketch basis": np.stack([sketch_turn] * node.attention.kv_heads),
        }
        return {name: part.astype(np.float32).ravel() for name, part in parts.items()}
