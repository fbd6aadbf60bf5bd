"""The choices that decide what a KV page holds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from plancha.errors import ModelError
from plancha.graph.nodes import Graph

if TYPE_CHECKING:
    from plancha.backends.calibration import Calibration

# The native kernels are built for it.
PAGE_TOKENS = 32


class KvFormat(NamedTuple):
    kernel: str
    is_rotated: bool = False  # by a Hadamard matrix, which spreads a head's few large dimensions
    calibration: Literal["mean", "centroids", "basis"] | None = None
    is_float16: bool = False  # even beside activations of another type


KV_FORMATS = {
    "auto": KvFormat("INT16"),
    "float16": KvFormat("INT16", is_float16=True),
    "fp8": KvFormat("FP8"),
    "fp8_e4m3": KvFormat("FP8"),
    "int8": KvFormat("INT8", is_rotated=True),
    "k8v4": KvFormat("K8V4", is_rotated=True),
    "int4": KvFormat("INT4", is_rotated=True),
    "int4-plain": KvFormat("INT4"),
    "int4-mean": KvFormat("INT4", is_rotated=True, calibration="mean"),
    "int4-kmeans": KvFormat("INT4_RESIDUAL", is_rotated=True, calibration="centroids"),
    "int4-hessian": KvFormat("INT4", is_rotated=True, calibration="basis"),
}
KV_POLICIES = ("full", "prefix-sliding", "h2o", "infinigen")


@dataclass(frozen=True)
class KvLayout:
    format: KvFormat = KV_FORMATS["auto"]
    policy: str = "full"
    calibration: "Calibration | None" = None
    is_tapped: bool = False  # whether a step's queries, keys and values can be read after it

    def check(self, graph: Graph) -> None:
        """Refuse what cannot apply to the model."""
        if self.policy != "full" and graph.is_recurrent:
            raise ModelError(f"kv_policy {self.policy} cannot be used with recurrent layers")
        if self.policy in ("h2o", "infinigen") and any(each.window for each in graph.states):
            raise ModelError(f"kv_policy {self.policy} cannot be used with sliding-window layers")
        if self.policy in ("h2o", "infinigen") and graph.shares_caches:
            raise ModelError(
                f"kv_policy {self.policy} cannot be used with layers that share a cache"
            )
        own = graph.own_states
        if self.is_tapped and len({(each.kv_heads, each.head_dim) for each in own}) != 1:
            raise ModelError("kv_statistics needs attention layers whose heads are all alike")
        if self.calibration:
            self.calibration.check_layer_count(len(own))
