"""A model that a server offers: how to load it, and what is known of it beforehand."""

import hashlib
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from plancha.config import Config
from plancha.engine.adapters import LoRARequest
from plancha.errors import ModelError, PlanchaError, RequestError, brief, first_line
from plancha.files import user_path
from plancha.runtime import Runtime
from plancha.server.config import POOLING_TYPES, ServerConfig
from plancha.survey import Survey, survey
from plancha.text.generator import MODEL_DEFAULTS, Generator
from plancha.weights.catalog import LocalModel
from plancha.weights.settings import Settings, parse_settings, read_text

MAX_ADAPTERS = 4096


@dataclass(eq=False)
class Offer:
    options: ServerConfig
    config: Config = field(default_factory=Config)
    local: LocalModel | None = None  # if its name was looked up on this machine
    chat_template: str | None = None  # or its path
    chat_template_date: datetime | None = None
    context_ceiling: int | None = None  # a max_model_len that other models have too
    adapters: dict[str, LoRARequest] = field(default_factory=dict)  # which outlast its unloading
    created: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        self._loads = itertools.count(1)
        for name, path in self.options.lora_modules:
            self.adapters[name] = self.new_adapter(name, path)

    @property
    def names(self) -> list[str]:
        return [*self.options.names, *self.adapters.copy()]

    @property
    def name(self) -> str:
        return self.options.names[0]

    @property
    def source(self) -> str:
        return str(self.local.path) if self.local else self.options.source

    @property
    def digest(self) -> str:
        """It changes when the model does, but is no hash of its weights."""
        stamp = self.source, self.local and (self.local.size, self.local.modified)
        return hashlib.sha256(ascii(stamp).encode()).hexdigest()

    @cached_property
    def survey(self) -> Survey:
        found = survey(self.source, self.config)
        if self.context_ceiling and self.context_ceiling < found.context:
            model = replace(self.config.model, max_model_len=self.context_ceiling)
            self.config = replace(self.config, model=model)
            found = survey(self.source, self.config)
        return replace(found, template=found.template.changed(self._template_source()))

    def new_adapter(self, name: str, path: str, *, replace: bool = False) -> LoRARequest:
        if name in (*self.options.names, "tgi") or (name in self.adapters and not replace):
            raise RequestError(f"the name {brief(name)} is already in use", "lora_name")
        if not (name.isprintable() and 0 < len(name) <= 256) or "," in name:
            raise RequestError(
                "an adapter's name must be 1 to 256 characters, with no comma", "lora_name"
            )
        if len(self.adapters) >= MAX_ADAPTERS and name not in self.adapters:
            raise RequestError(f"there are already {MAX_ADAPTERS} adapters, which is the limit")
        return LoRARequest(name, next(self._loads), path)

    def load(self, runtime: Runtime, kv_bytes: int | None = None) -> Generator:
        config, template = self.config, self._template_source()
        if kv_bytes:
            config = replace(config, cache=replace(config.cache, kv_cache_memory_bytes=kv_bytes))
        generator = runtime.load(self.source, config)
        try:
            parsers = self.options.tool_call_parser, self.options.reasoning_parser
            generator.use_template(template, *parsers)
            generator.template = replace(generator.template, date=self.chat_template_date)
            _set_defaults(
                generator, self.options.generation_config, self.options.override_generation_config
            )
            _set_pooler(generator, self.options.pooler_config)
        except BaseException:
            runtime.unload(generator)
            raise
        return generator

    def _template_source(self) -> str | None:
        if not self.chat_template or "{" in self.chat_template:
            return self.chat_template
        try:
            return read_text(user_path(self.chat_template))
        except OSError as error:
            raise ModelError(f"cannot read the chat template: {error}") from error


def _set_defaults(generator: Generator, source: str, overrides: Mapping[str, Any]) -> None:
    if source not in ("auto", "model"):
        generator.defaults.clear()
    if source not in ("auto", "model", "vllm", "openai"):
        path = user_path(source) / "generation_config.json"
        try:
            generator.override_defaults(parse_settings(str(path), path.read_bytes()))
        except OSError as error:
            raise PlanchaError(f"cannot use --generation-config: {first_line(error)}") from error
    if unknown := overrides.keys() - {*MODEL_DEFAULTS, "max_new_tokens"}:
        known = ", ".join(MODEL_DEFAULTS)
        raise PlanchaError(f"{brief(min(unknown))} has no default; {known} and max_new_tokens do")
    generator.override_defaults(Settings("--override-generation-config", overrides))


def _set_pooler(generator: Generator, settings: Mapping[str, Any]) -> None:
    if kind := settings.get("pooling_type"):
        if len(generator.pooler.modes) > 1:
            raise ModelError("this model joins several poolings, so pooling_type cannot be set")
        generator.pooler = replace(generator.pooler, modes=[POOLING_TYPES[kind]])
    if "normalize" in settings:
        generator.pooler = replace(generator.pooler, activates=settings["normalize"])
