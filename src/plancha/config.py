"""All the settings of one model, joined from those of its parts."""

from dataclasses import dataclass, field, fields
from typing import Any

from plancha.backends.config import DeviceConfig
from plancha.capabilities import Feature
from plancha.engine.config import SchedulerConfig
from plancha.engine.speculation.config import SpeculationConfig
from plancha.kv.config import CacheConfig
from plancha.weights.config import ModelConfig


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)

    @classmethod
    def of(cls, **options: Any) -> "Config":
        """From flags or `LLM`'s arguments, each of which is a field of one part."""
        parts = {}
        for name, part in PARTS.items():
            own = options.keys() & {each.name for each in fields(part)}
            parts[name] = part(**{key: options.pop(key) for key in own})
        if options:
            raise TypeError(f"there is no option {min(options)!r}")
        return cls(**parts)

    def features(self) -> list[Feature]:
        parts = self.device, self.cache, self.scheduler, self.speculation
        return [feature for part in parts for feature in part.features()]


PARTS: dict[str, Any] = {each.name: each.type for each in fields(Config)}
