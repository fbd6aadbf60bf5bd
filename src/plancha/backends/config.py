"""The settings that say what computes a model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

from plancha.capabilities import Feature, FromBackend, FromSetting
from plancha.flags import PartConfig, Rule, flag, whole
from plancha.weights.settings import Settings

STEP_TOKENS = 256  # unless the device or the user says otherwise
ENCODER_STEP_TOKENS = 512
DRAFT_ROWS = 128  # in one step of a drafter. Drafts do not pay in larger batches.

_GPU_PAGE = "gpu.md"
_SPLIT_PAGE = "fleets.md#one-model-over-several-machines"


def dtype_name(dtype: object) -> str:
    return str(dtype or "auto").removeprefix("torch.").lower()


def float16_fault(model: Settings) -> str | None:
    """Why a model with this config cannot be computed in float16, if it cannot."""
    is_gemma = model.text("model_type", "").startswith("gemma")
    return "Gemma's activations overflow float16" if is_gemma else None


def _is_adapter(name: object) -> bool:
    return bool(re.fullmatch(r"(vulkan|metal)\d+", str(name)))


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(PartConfig):
    backend: str = flag(
        "auto",
        "`auto` takes `torch` if there is an NVIDIA GPU and the extra `gpu`.",
        choices=("auto", "cpu", "torch", "wgpu"),
        page=_GPU_PAGE,
    )
    device: str = flag(
        "auto",
        "`cpu`, `cuda` or `mps` for the torch back end, or a name such as `vulkan0` for wgpu.",
        parse=str.lower,
        rule=Rule(
            "one of auto, cpu, cuda, mps, or a name that `plancha devices` lists",
            lambda name: name in ("auto", "cpu", "cuda", "mps") or _is_adapter(name),
        ),
        metavar="NAME",
        page=_GPU_PAGE,
    )
    dtype: object = flag(  # a name, or one of PyTorch's types
        "auto",
        "Of weights and activations on the torch back end, and of products on wgpu.",
        metavar="auto|bfloat16|float16|float32",
    )
    enforce_eager: bool = flag(False, "Use no CUDA graphs.")
    threads: int | None = flag(
        None,
        "Compute threads.",
        parse=int,
        rule=whole(1, 1024),
        default_text="one for each fast core, within the quota",
        page="serving.md#threads",
    )
    instruction_set: str | None = flag(
        None,
        "`avx512vnni`, `avx512`, `avxvnni`, `avx2`, `i8mm`, `neon` or `portable`.",
        metavar="NAME",
        default_text="the best that this CPU has",
    )
    schedule: str = flag(
        "auto",
        "The kernels' schedule. `auto` takes what `plancha tune` has saved.",
        metavar="auto|default|FILE",
        page="measuring.md#schedules-plancha-tune",
    )
    offload_dir: str | PathLike[str] | None = flag(
        None,
        "Keep experts and per-layer embeddings in a mapped file here, not in memory.",
        metavar="FOLDER",
        page="memory.md#models-larger-than-the-memory",
    )
    pipeline_parallel_size: int = flag(
        1, "Workers that share the layers out.", rule=whole(1, 256), page=_SPLIT_PAGE
    )
    tensor_parallel_size: int = flag(
        1, "Workers that share each layer.", rule=whole(1, 64), page=_SPLIT_PAGE
    )
    ray_address: str | None = flag(
        None, "The Ray cluster that runs the workers.", default_text="a local one"
    )

    @property
    def is_split(self) -> bool:
        return self.pipeline_parallel_size * self.tensor_parallel_size > 1

    @property
    def asks_for_torch(self) -> bool:
        return self.backend == "torch" or (self.backend == "auto" and self._names_gpu)

    @property
    def asks_for_wgpu(self) -> bool:
        return self.backend == "wgpu" or (self.backend == "auto" and _is_adapter(self.device))

    @property
    def _names_gpu(self) -> bool:
        return self.device in ("cuda", "mps")

    def features(self) -> Iterator[Feature]:
        if self._names_gpu:
            yield Feature(f"device {self.device}", [FromBackend.GPU])
        if _is_adapter(self.device):
            yield Feature(f"device {self.device}", [FromBackend.WGPU])
        if self.is_split:
            name = "pipeline or tensor parallelism"
            yield Feature(name, [FromBackend.WORKERS], [FromSetting.SPLIT])
        if self.ray_address:
            yield Feature("ray_address", [FromSetting.SPLIT])
        if self.offload_dir:
            yield Feature("offload_dir", [FromBackend.MAPPED_WEIGHTS])
        if self.instruction_set:
            yield Feature("instruction_set", [FromBackend.NATIVE_KERNELS])
        if self.schedule not in ("auto", "default"):
            yield Feature("a tuned schedule", [FromBackend.NATIVE_KERNELS])
