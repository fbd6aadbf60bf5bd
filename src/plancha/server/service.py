"""What every protocol is served from: a loaded model, its adapters, and the threads that work."""

from collections.abc import Sequence
from functools import cached_property

from plancha.engine.adapters import Adapter
from plancha.errors import brief
from plancha.server.errors import Json, NotFoundError
from plancha.server.helpers import Helpers
from plancha.server.offers import Offer
from plancha.server.response_store import ResponseStore
from plancha.server.runner import Runner
from plancha.text.choice import Choice
from plancha.text.generator import Generator
from plancha.transcription.listener import Listener


class Service:
    def __init__(
        self, generator: Generator, offer: Offer, helpers: Helpers, responses: ResponseStore | None
    ) -> None:
        self.generator = generator
        self.offer = offer
        self.options = offer.options
        self.runner = Runner(generator.engine, offer.options)
        self.responses = responses
        self.aside = helpers.run
        self._adapters = offer.adapters
        for request in self._adapters.values():  # one that does not fit is better known now
            generator.engine.adapters.get(request)

    @cached_property
    def listener(self) -> Listener:
        return Listener(self.generator.require_hearing())

    def timings(self, choices: Sequence[Choice]) -> Json | None:
        """A finished reply's `metrics`. Those of several choices would say nothing."""
        if not self.options.enable_per_request_metrics or len(choices) > 1:
            return None
        return self.runner.metrics.requests.timings(choices[0])

    def adapter(self, asked: str | None) -> Adapter | None:
        if request := self._adapters.get(asked or ""):
            return self.generator.engine.adapters.get(request)
        if asked and asked not in self.options.names:  # it has been unloaded this very moment
            raise NotFoundError(f"there is no adapter {brief(asked)}", "model")
        return None

    def load_adapter(self, name: str, path: str, *, replace: bool = False) -> None:
        cache = self.generator.engine.adapters
        cache.get(request := self.offer.new_adapter(name, path, replace=replace))
        if old := self._adapters.get(name):
            cache.forget(old)
        self._adapters[name] = request

    def unload_adapter(self, name: str) -> None:
        if not (request := self._adapters.pop(name, None)):
            raise NotFoundError(f"there is no adapter {brief(name)}", "lora_name")
        self.generator.engine.adapters.forget(request)
