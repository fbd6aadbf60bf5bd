"""The choices that decide what a KV page holds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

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
