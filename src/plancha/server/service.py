"""What every protocol is served from: the model, its adapters, and the threads that do the work."""

import itertools
import time
from collections.abc import Sequence

from plancha.engine.adapters import Adapter, LoRARequest
from plancha.errors import RequestError, brief
from plancha.server.config import ServerConfig
from plancha.server.errors import Json, NotFoundError
from plancha.server.helpers import Helpers
from plancha.server.response_store import ResponseStore
from plancha.server.runner import Runner
from plancha.text.choice import Choice
from plancha.text.generator import Generator

MAX_ADAPTERS = 4096


class Service:
    def __init__(self, generator: Generator, options: ServerConfig) -> None:
        self.generator = generator
        self.options = options
        self.runner = Runner(generator, options)
        self.responses = ResponseStore() if options.enable_responses_store else None
        self.started = time.time()
        self._adapters: dict[str, LoRARequest] = {}
        self._loads = itertools.count(1)
        self.aside = Helpers(lambda: self.runner.unfinished > 0).run
        for name, path in options.lora_modules:
            self.load_adapter(name, path)

    def timings(self, choices: Sequence[Choice]) -> Json | None:
        """A finished reply's `metrics`. Those of several choices would say nothing."""
        if not self.options.enable_per_request_metrics or len(choices) > 1:
            return None
        return self.runner.metrics.requests.timings(choices[0])

    def model_name(self, asked: str | None) -> str:
        if asked in self._adapters or asked in self.options.names:
            return str(asked)
        if asked and asked != "tgi":  # what TGI's clients send for whichever model it has
            raise self._no_model(asked)
        return self.options.names[0]

    def adapter(self, asked: str | None) -> Adapter | None:
        request = self._adapters.get(asked or "")
        if request is None:
            self.model_name(asked)
            return None
        return self.generator.engine.adapters.get(request)

    def load_adapter(self, name: str, path: str, *, replace: bool = False) -> None:
        if name in (*self.options.names, "tgi") or (name in self._adapters and not replace):
            raise RequestError(f"the name {brief(name)} is already in use", "lora_name")
        if not (name.isprintable() and 0 < len(name) <= 256) or "," in name:
            raise RequestError(
                "an adapter's name must be 1 to 256 characters, with no comma", "lora_name"
            )
        if len(self._adapters) >= MAX_ADAPTERS and name not in self._adapters:
            raise RequestError(f"there are already {MAX_ADAPTERS} adapters, which is the limit")
        cache, request = self.generator.engine.adapters, LoRARequest(name, next(self._loads), path)
        cache.get(request)
        if old := self._adapters.get(name):
            cache.forget(old)
        self._adapters[name] = request

    def unload_adapter(self, name: str) -> None:
        if not (request := self._adapters.pop(name, None)):
            raise NotFoundError(f"there is no adapter {brief(name)}", "lora_name")
        self.generator.engine.adapters.forget(request)

    def model_card(self, name: str) -> Json:
        for card in self.model_cards():
            if card["id"] == name:
                return card
        raise self._no_model(name)

    def model_cards(self) -> list[Json]:
        names = self.options.names
        card = {
            "object": "model",
            "created": int(self.started),
            "owned_by": "plancha",
            "max_model_len": self.generator.engine.max_model_len,
            "permission": [],
        }
        places: list[tuple[str, str, str | None]] = [
            (name, self.options.source, None) for name in names
        ]
        places += [(name, each.lora_path, names[0]) for name, each in self._adapters.copy().items()]
        return [
            {"id": name, "root": root, "parent": parent} | card for name, root, parent in places
        ]

    def _no_model(self, name: str) -> NotFoundError:
        return NotFoundError(
            f"The model {brief(name)} does not exist; this server has {self.options.names[0]}",
            "model",
        )
