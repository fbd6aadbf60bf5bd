"""The settings that `LLM` and the command line share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from plancha.backends.kv_layout import KV_FORMATS, KV_POLICIES, KvLayout
from plancha.errors import ModelError, brief
from plancha.files import user_path
from plancha.kv.peer_protocol import MIN_KEY_LENGTH, Address

BACKENDS = ("auto", "cpu", "torch")
DEVICES = ("auto", "cpu", "cuda", "mps")
STEP_TOKENS = 256

_LIMITS = {
    "max_model_len": 1 << 30,
    "max_num_seqs": 1 << 16,
    "max_num_batched_tokens": 1 << 16,
    "kv_cache_memory_bytes": 1 << 50,
    "threads": 1024,
    "max_loras": 1 << 16,
    "kv_host_bytes": 1 << 50,
    "kv_disk_bytes": 1 << 60,
    "pipeline_parallel_size": 256,
    "tensor_parallel_size": 64,
}
_CHOICES = {
    "backend": BACKENDS,
    "device": DEVICES,
    "runner": ("auto", "generate", "pooling"),
    "kv_cache_dtype": tuple(KV_FORMATS),
    "kv_policy": KV_POLICIES,
    "scheduling_policy": ("fcfs", "priority", "slo"),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None means to choose from the model and the machine."""

    backend: str = "auto"
    device: str = "auto"
    dtype: object = "auto"  # a name, or one of PyTorch's types
    enforce_eager: bool = False
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None  # vLLM's name; on a CPU it applies to RAM
    enable_prefix_caching: bool = True
    seed: int | None = None
    threads: int | None = None
    instruction_set: str | None = None
    max_loras: int = 8
    tokenizer: str | None = None
    hf_overrides: Mapping[str, Any] | None = None
    runner: str = "auto"
    speculative_config: Mapping[str, Any] | None = None
    schedule: str = "auto"
    kv_cache_dtype: str = "auto"
    kv_calibration: str | PathLike[str] | None = None
    kv_statistics: bool = False
    kv_policy: str = "full"
    kv_budget: int | float | None = None  # tokens, or a share
    kv_host_bytes: int | None = None
    kv_disk_dir: str | PathLike[str] | None = None
    kv_disk_bytes: int = 8 << 30
    scheduling_policy: str = "fcfs"
    ttft_target: float = 5.0
    tbt_target: float = 0.2
    kv_peer_address: str | None = None
    kv_peers: Sequence[str] = ()
    kv_peer_key: str | None = field(default=None, repr=False)
    kv_events_config: Mapping[str, Any] | None = None
    pipeline_parallel_size: int = 1
    tensor_parallel_size: int = 1
    ray_address: str | None = None
    max_logprobs: int = 20  # -1 is the whole vocabulary

    def __post_init__(self) -> None:
        if type(self.max_logprobs) is not int or self.max_logprobs < -1:
            raise ModelError(
                f"max_logprobs must be a whole number from -1 up, not {brief(self.max_logprobs)}"
            )
        share = self.gpu_memory_utilization
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise ModelError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {brief(share)}"
            )
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ModelError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}")
        for name in ("ttft_target", "tbt_target"):
            if not (isinstance(value := getattr(self, name), int | float) and value > 0):
                raise ModelError(f"{name} must be a positive number of seconds, not {brief(value)}")
        for name, most in _LIMITS.items():
            value = getattr(self, name)
            if value is getattr(EngineOptions, name):
                continue
            if type(value) is not int or not 1 <= value <= most:
                raise ModelError(
                    f"{name} must be a whole number from 1 to {most}, not {brief(value)}"
                )
        self._check_budget()
        self._check_combinations()
        self._check_fleet()
        self._check_backend()

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or STEP_TOKENS

    @property
    def asks_for_torch(self) -> bool:
        return self.backend == "torch" or self.device in ("cuda", "mps")

    @property
    def is_on_ray(self) -> bool:
        return self.pipeline_parallel_size * self.tensor_parallel_size > 1

    @property
    def has_peers(self) -> bool:
        return bool(self.kv_peer_address or self.kv_peers)

    @property
    def publishes_events(self) -> bool:
        config = self.kv_events_config
        return config is not None and config.get("enable_kv_cache_events") is not False

    @property
    def shares_pages(self) -> bool:
        return self.enable_prefix_caching and self.kv_policy != "h2o"

    def kv_layout(self) -> KvLayout:
        from plancha.backends.calibration import Calibration  # NumPy would slow `--help`

        path, form = self.kv_calibration, KV_FORMATS[self.kv_cache_dtype]
        calibration = Calibration.read(user_path(path)) if path else None
        return KvLayout(form, self.kv_policy, calibration, is_tapped=self.kv_statistics)

    def _check_budget(self) -> None:
        if (budget := self.kv_budget) is None:
            return
        if self.kv_policy == "full":
            raise ModelError("kv_budget needs a kv_policy other than full")
        if type(budget) is int and 1 <= budget <= 1 << 30:
            return
        if self.kv_policy == "prefix-sliding":
            raise ModelError(
                f"kv_budget must be the window's length in tokens, not {brief(budget)}"
            )
        if not (isinstance(budget, float) and 0 < budget <= 1):
            raise ModelError(
                f"kv_budget must be a number of tokens or a share, not {brief(budget)}"
            )

    def _check_combinations(self) -> None:
        policy, dtype = f"kv_policy {self.kv_policy}", f"kv_cache_dtype {self.kv_cache_dtype}"
        fetches, evicts = self.kv_policy == "infinigen", self.kv_policy == "h2o"
        is_calibrated, rotates = (
            KV_FORMATS[self.kv_cache_dtype].calibration,
            self.scheduling_policy == "slo",
        )
        faults = {
            f"{policy if fetches else dtype} needs kv_calibration, from `plancha kv calibrate`": (
                (fetches or is_calibrated) and not self.kv_calibration
            ),
            f"kv_calibration has no use with {dtype}; int4-mean is a format that uses it": (
                self.kv_calibration and not (fetches or is_calibrated)
            ),
            f"{policy} needs kv_disk_dir, for its slow tier": fetches and not self.kv_disk_dir,
            f"{policy} cannot take back what a wrong guess evicts, so it cannot speculate": (
                evicts and self.speculative_config is not None
            ),
            f"{policy} shares no pages, so it cannot use kv_disk_dir": evicts and self.kv_disk_dir,
            "kv_disk_dir needs prefix caching": (
                self.kv_disk_dir and not (fetches or self.enable_prefix_caching)
            ),
            "kv_host_bytes needs prefix caching": self.kv_host_bytes and not self.shares_pages,
            f"scheduling_policy slo cannot be used with {policy}": rotates
            and self.kv_policy != "full",
            "scheduling_policy slo needs kv_disk_dir or kv_host_bytes, for paused requests": (
                rotates and not (self.kv_disk_dir or self.kv_host_bytes)
            ),
        }
        _refuse(faults)

    def _check_fleet(self) -> None:
        if isinstance(self.kv_peers, str):
            raise ModelError("kv_peers must be a list of addresses")
        for address in filter(None, (self.kv_peer_address, *self.kv_peers)):
            Address.parse(address)
        whole_pages = {
            "kv_disk_dir": self.kv_disk_dir,
            "kv_host_bytes": self.kv_host_bytes,
            "kv_statistics": self.kv_statistics,
            "KV peers": self.has_peers,
        }
        faults = {
            f"KV peers need a kv_peer_key of at least {MIN_KEY_LENGTH} characters": (
                self.has_peers and len(self.kv_peer_key or "") < MIN_KEY_LENGTH
            ),
            f"KV peers cannot be used with kv_policy {self.kv_policy}": (
                self.has_peers and self.kv_policy in ("h2o", "infinigen")
            ),
            "KV peers and KV events need prefix caching": (
                (self.has_peers or self.publishes_events) and not self.shares_pages
            ),
            "ray_address needs a pipeline_parallel_size or tensor_parallel_size above 1": (
                self.ray_address and not self.is_on_ray
            ),
            "int4-kmeans needs all heads together, so it cannot be split by tensor": (
                self.kv_cache_dtype == "int4-kmeans" and self.tensor_parallel_size > 1
            ),
            "a pipeline cannot speculate": self.speculative_config is not None
            and self.pipeline_parallel_size > 1,
        } | {
            f"a model that is split over workers cannot use {name}": self.is_on_ray and is_used
            for name, is_used in whole_pages.items()
        }
        _refuse(faults)

    def _check_backend(self) -> None:
        if self.backend == "cpu" and self.device in ("cuda", "mps"):
            raise ModelError(f"device {self.device} needs the torch back end")
        lacking = {
            f"kv_policy {self.kv_policy}": self.kv_policy in ("h2o", "infinigen"),
            f"kv_cache_dtype {self.kv_cache_dtype}": (
                KV_FORMATS[self.kv_cache_dtype].calibration in ("centroids", "basis")
            ),
            "kv_statistics": self.kv_statistics,
            "pipeline or tensor parallelism": self.is_on_ray,
            "instruction_set": self.instruction_set,
            "tuned schedules": self.schedule not in ("auto", "default"),
        }
        if self.asks_for_torch:
            _refuse({f"the torch back end has no {name}": used for name, used in lacking.items()})


def _refuse(faults: Mapping[str, object]) -> None:
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise ModelError(fault)
