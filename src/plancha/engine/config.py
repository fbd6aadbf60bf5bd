"""The settings that say what a request may ask for, and how requests take turns."""

from collections.abc import Iterator
from dataclasses import dataclass

from plancha.backends.config import STEP_TOKENS
from plancha.capabilities import Feature, FromPolicy, FromSetting
from plancha.flags import SECONDS, PartConfig, flag, size, whole


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig(PartConfig):
    max_num_seqs: int = flag(
        128, "Sequences that run at once. The rest wait.", rule=whole(1, 1 << 16)
    )
    max_num_batched_tokens: int | None = flag(
        None,
        "The most tokens computed in one step.",
        parse=size,
        rule=whole(1, 1 << 16),
        default_text=f"{STEP_TOKENS}, or 2048 on CUDA",
    )
    scheduling_policy: str = flag(
        "fcfs",
        "By arrival, longest cached prefix, each request's priority, or lag behind the targets.",
        choices=("fcfs", "lpm", "priority", "slo"),
        page="kv-cache.md",
    )
    ttft_target: float = flag(5.0, "Seconds to a first token.", rule=SECONDS)
    tbt_target: float = flag(0.2, "Seconds between tokens.", rule=SECONDS)
    seed: int | None = flag(
        None,
        "Seeds the requests that bring no seed, in their order of arrival.",
        parse=int,
        default_text="random",
    )
    max_loras: int = flag(8, "Adapters kept in memory.", rule=whole(1, 1 << 16), page="adapters.md")
    max_logprobs: int = flag(
        20,
        "The most alternatives for each token, or -1 for all. It raises the limit on a reply too.",
        rule=whole(-1),
        page="http-api.md#limits",
    )

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or STEP_TOKENS

    def features(self) -> Iterator[Feature]:
        if self.scheduling_policy == "slo":
            yield Feature("scheduling_policy slo", [FromPolicy.PAUSING, FromSetting.LOWER_TIER])
