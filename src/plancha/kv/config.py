"""The settings of the KV cache, and what each of its policies and tiers needs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from plancha.address import Address
from plancha.backends.kv_layout import KV_FORMATS, KV_POLICIES
from plancha.capabilities import Capability, Feature, FromBackend, FromPolicy, FromSetting
from plancha.errors import ModelError, brief
from plancha.flags import PartConfig, Rule, flag, json_object, number, size, whole

MIN_KEY_LENGTH = 16

_PAGE = "kv-cache.md"
_FLEET_PAGE = "fleets.md"
_BUDGETED = (FromPolicy.BUDGET, FromPolicy.ROLLBACK, FromPolicy.SHARED_PAGES)
# What each policy needs, and what it provides.
_POLICIES: dict[str, tuple[Sequence[Capability], Sequence[Capability]]] = {
    "full": ([], [each for each in FromPolicy if each is not FromPolicy.BUDGET]),
    "prefix-sliding": ([FromBackend.RETENTION], [*_BUDGETED, FromPolicy.PORTABLE_PAGES]),
    "h2o": ([FromBackend.ATTENTION_SCORES], [FromPolicy.BUDGET]),
    "infinigen": (
        [FromSetting.CALIBRATION, FromSetting.DISK, FromBackend.ATTENTION_SCORES],
        [*_BUDGETED, FromSetting.CALIBRATION_USER],
    ),
}
# What a format needs of a back end, by what is fitted for it.
_CALIBRATIONS = {
    "mean": [],
    "basis": [FromBackend.FITTED_CODING],
    "centroids": [FromBackend.FITTED_CODING, FromBackend.ALL_HEADS],
}
_SHARING = (FromPolicy.SHARED_PAGES, FromSetting.PREFIX_CACHING)


def budget(text: str | float) -> float:
    """Tokens, or a share such as 20% or 0.2."""
    if str(text).endswith("%"):
        return float(str(text)[:-1]) / 100
    return float(text) if re.fullmatch(r"\d*\.\d+", str(text)) else size(str(text))


@dataclass(frozen=True, kw_only=True)
class CacheConfig(PartConfig):
    kv_cache_memory_bytes: int | None = flag(
        None,
        "The size of the KV cache.",
        parse=size,
        rule=whole(1, 1 << 50),
        default_text="half of what the weights leave",
        page="serving.md#memory",
    )
    gpu_memory_utilization: float | None = flag(
        None,
        "Or the share of available RAM, or of a GPU's memory, for the weights and the cache.",
        parse=float,
        metavar="SHARE",
        rule=number("above 0 and at most 1", lambda share: 0 < share <= 1),
        page="gpu.md#flags",
    )
    enable_prefix_caching: bool = flag(True, "Reuse what earlier requests computed.")
    kv_cache_dtype: str = flag(
        "auto", "How keys and values are stored.", choices=tuple(KV_FORMATS), page=_PAGE
    )
    kv_calibration: str | PathLike[str] | None = flag(
        None, "A file from `plancha kv calibrate`.", metavar="FILE", page=_PAGE
    )
    kv_statistics: bool = flag(False, "Gather from traffic for `plancha kv calibrate`.", page=_PAGE)
    kv_policy: str = flag(
        "full",
        "Which tokens are kept or read. All but `full` are lossy.",
        choices=KV_POLICIES,
        page=_PAGE,
    )
    kv_budget: int | float | None = flag(
        None,
        "For that policy: 512 tokens, say, or 20%.",
        parse=budget,
        metavar="TOKENS|SHARE",
        rule=Rule(
            "a number of tokens or a share",
            lambda x: 0 < x <= 1 if isinstance(x, float) else whole(1, 1 << 30).holds(x),
        ),
        default_text="the policy's",
    )
    kv_host_bytes: int | None = flag(
        None,
        "Keep a GPU's pages in this much RAM too.",
        parse=size,
        rule=whole(1, 1 << 50),
        page="gpu.md",
    )
    kv_disk_dir: str | PathLike[str] | None = flag(
        None, "Keep pages in this folder too, across restarts.", metavar="FOLDER", page=_PAGE
    )
    kv_disk_bytes: int = flag(
        8 << 30, "The most that it may hold.", parse=size, rule=whole(1, 1 << 60), default_text="8G"
    )
    kv_peer_address: str | None = flag(
        None, "Serve cached pages to peers here.", metavar="HOST:PORT", page=_FLEET_PAGE
    )
    kv_peers: Sequence[str] = flag(
        (),
        "Servers to fetch cached pages from.",
        metavar="HOST:PORT",
        rule=Rule("a list of addresses", lambda peers: not isinstance(peers, str)),
    )
    kv_peer_key: str | None = flag(
        None, "The secret that peers share.", variable="PLANCHA_KV_PEER_KEY", is_secret=True
    )
    kv_events_config: Mapping[str, Any] | None = flag(
        None, "Tell routers what is cached.", parse=json_object, page=_FLEET_PAGE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_policy == "prefix-sliding" and isinstance(share := self.kv_budget, float):
            raise ModelError(f"kv_budget must be the window's length in tokens, not {brief(share)}")
        for address in filter(None, (self.kv_peer_address, *self.kv_peers)):
            Address.parse(address)
        if self.has_peers and len(self.kv_peer_key or "") < MIN_KEY_LENGTH:
            raise ModelError(f"KV peers need a kv_peer_key of at least {MIN_KEY_LENGTH} characters")

    @property
    def has_peers(self) -> bool:
        return bool(self.kv_peer_address or self.kv_peers)

    @property
    def publishes_events(self) -> bool:
        config = self.kv_events_config
        return config is not None and config.get("enable_kv_cache_events") is not False

    @property
    def shares_pages(self) -> bool:
        _, provides = _POLICIES[self.kv_policy]
        return self.enable_prefix_caching and FromPolicy.SHARED_PAGES in provides

    @property
    def has_slow_tier(self) -> bool:
        """Whether the policy keeps part of each page on the disk, which is then no cache."""
        needs, _ = _POLICIES[self.kv_policy]
        return FromSetting.DISK in needs

    def features(self) -> Iterator[Feature]:
        yield Feature(f"kv_policy {self.kv_policy}", *_POLICIES[self.kv_policy], decides=FromPolicy)
        if KV_FORMATS[self.kv_cache_dtype].kernel != KV_FORMATS["auto"].kernel:
            yield Feature(f"kv_cache_dtype {self.kv_cache_dtype}", [FromBackend.KV_CODING])
        if fitted := KV_FORMATS[self.kv_cache_dtype].calibration:
            name, needs = f"kv_cache_dtype {self.kv_cache_dtype}", _CALIBRATIONS[fitted]
            yield Feature(name, [FromSetting.CALIBRATION, *needs], [FromSetting.CALIBRATION_USER])
        if self.kv_calibration:
            yield Feature(
                "kv_calibration", [FromSetting.CALIBRATION_USER], [FromSetting.CALIBRATION]
            )
        if self.kv_budget is not None:
            yield Feature("kv_budget", [FromPolicy.BUDGET])
        if self.kv_statistics:
            yield Feature("kv_statistics", [FromBackend.TAPS])
        if self.enable_prefix_caching:
            yield Feature("prefix caching", provides=[FromSetting.PREFIX_CACHING])
        if self.kv_disk_dir:
            yield Feature(
                "kv_disk_dir",
                [FromBackend.WHOLE_PAGES, *(() if self.has_slow_tier else _SHARING)],
                [FromSetting.DISK, FromSetting.LOWER_TIER],
            )
        if self.kv_host_bytes:
            yield Feature(
                "kv_host_bytes", [*_SHARING, FromBackend.HOST_MEMORY], [FromSetting.LOWER_TIER]
            )
        if self.has_peers:
            name = "kv_peers" if self.kv_peers else "kv_peer_address"
            yield Feature(name, [FromPolicy.PORTABLE_PAGES, *_SHARING, FromBackend.WHOLE_PAGES])
        if self.publishes_events:
            yield Feature("kv_events_config", _SHARING)
