"""What a feature needs and provides, and the one check that compares them.

No feature names another, so a new one declares itself and leaves the rest as they are.
Each capability's text completes "x needs ...".
"""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import NamedTuple

from plancha.errors import ModelError


class FromBackend(Enum):
    ALL_HEADS = "all heads together"
    ATTENTION_SCORES = "kernels that choose tokens by their attention"
    DRAFTERS = "the cpu back end, in one process, to share its pages"
    ENCODERS = "the cpu or wgpu back end, in one process, for its attention"
    FITTED_CODING = "kernels for fitted centroids and bases"
    GPU = "the torch back end"
    HOST_MEMORY = "a GPU; on a CPU, raise kv_cache_memory_bytes instead"
    KV_CODING = "kernels for keys and values of under 16 bits"
    MAPPED_WEIGHTS = "the cpu back end, in one process"
    NATIVE_KERNELS = "the native kernels"
    RETENTION = "kernels that pass over the middle of a context"
    TAPS = "a view of each step's queries, keys and values"
    TOWERS = "the cpu back end, in one process, for its tower"
    WGPU = "the wgpu back end"
    WHOLE_PAGES = "whole pages in this process"
    WORKERS = "workers on Ray"


class FromPolicy(Enum):
    BUDGET = "a kv_policy other than full"
    PAUSING = "every page of a paused request"
    PORTABLE_PAGES = "pages that are whole in memory, and the same in every server"
    ROLLBACK = "a cache that can take back a wrong guess"
    SHARED_PAGES = "pages that requests share"


class FromSetting(Enum):
    CALIBRATION = "kv_calibration, from `plancha kv calibrate`"
    CALIBRATION_USER = "a format or a policy that uses it, such as kv_cache_dtype int4-mean"
    DISK = "kv_disk_dir, for its slow tier"
    LOWER_TIER = "kv_disk_dir or kv_host_bytes, for paused requests"
    PREFIX_CACHING = "prefix caching"
    SPLIT = "a pipeline_parallel_size or tensor_parallel_size above 1"


Capability = FromBackend | FromPolicy | FromSetting


class Feature(NamedTuple):
    """A back end, a KV policy, or something that a setting turns on."""

    name: str  # in the user's words
    needs: Collection[Capability] = ()
    provides: Collection[Capability] = ()
    # The kind of capability that it alone can provide, and so is to blame for lacking.
    decides: type[Capability] | None = None


def check(features: Sequence[Feature]) -> None:
    """Refuse the first need that nothing provides."""
    provided = {each for feature in features for each in feature.provides}
    deciders = {feature.decides: feature.name for feature in features}
    for feature in features:
        for need in feature.needs:
            if need not in provided:
                other = deciders.get(type(need))
                clash = f" cannot be used with {other}, as it" if other else ""
                raise ModelError(f"{feature.name}{clash} needs {need.value}")
