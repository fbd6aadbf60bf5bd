"""The models that a server offers, and finding the one that a request means."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from plancha.errors import PlanchaError, RequestError, brief
from plancha.files import user_path
from plancha.models import is_encoder, transcribes
from plancha.runtime import Runtime
from plancha.server.accounts import Accounts
from plancha.server.config import ServerConfig
from plancha.server.errors import Json, NotFoundError
from plancha.server.helpers import Helpers
from plancha.server.mcp.host import McpHost
from plancha.server.offers import Offer
from plancha.server.reporter import Reporter
from plancha.server.request_record import current
from plancha.server.residency import Residency, Slot
from plancha.server.response_store import ResponseStore
from plancha.server.service import Service
from plancha.server.voices import VoiceOffer, permitted_voices
from plancha.text.generator import Generator
from plancha.weights.catalog import matching
from plancha.weights.checkpoint import Cache

_RESCAN_SECONDS = 1
_SHUTTING_DOWN = "the server is shutting down"
# If no model was trained for a task, one that was trained for the next may do it.
_STAND_INS = {"score": ["embed"], "pool": ["embed", "classify"]}


class Found(NamedTuple):
    slot: Slot
    name: str  # the offer's own, or an adapter's


class Models:
    """It belongs to the event loop."""

    def __init__(
        self,
        options: ServerConfig,
        runtime: Runtime,
        budget: int | None = None,
        discover: Callable[[], list[Offer]] | None = None,
        download_dir: Cache = None,
    ) -> None:
        """`discover` lists what is on disk, for a server that was given no models."""
        self.options = options
        self.download_dir = download_dir
        self.slots: list[Slot] = []
        self.voices: list[VoiceOffer] = []
        self.accounts = Accounts(options)
        self.reporter = Reporter(options, self.accounts)
        self.retired = asyncio.Event()  # once new connections are left to another process
        self.responses = ResponseStore() if options.enable_responses_store else None
        path = options.mcp_servers_config
        self.mcp = McpHost(user_path(path)) if path else None
        self.residency = Residency(runtime, budget, self._serve)
        self.live = 0  # requests that hold a model, or wait for one, other than those of batches
        self._helpers = Helpers(lambda: any(each.runner.unfinished for each in self.services))
        self.aside = self._helpers.run
        self._discover = discover
        self._scanning, self._scanned = asyncio.Lock(), -float(_RESCAN_SECONDS)

    @property
    def services(self) -> list[Service]:
        return [service for slot in self.residency.loaded[:] if (service := slot.service)]

    @property
    def discovers(self) -> bool:
        return self._discover is not None

    @property
    def admitted(self) -> int:
        return self.residency.waiting + sum(each.runner.admitted for each in self.services)

    @property
    def trouble(self) -> str | None:
        """Why no new request should come here, if there is a reason."""
        troubles = (each.runner.trouble for each in self.services)
        return next(filter(None, troubles), self.residency.refusal)

    def preload(self, offers: Sequence[Offer], voices: Sequence[VoiceOffer] = ()) -> None:
        every: list[Offer | VoiceOffer] = [*offers, *voices]
        names = Counter(name for offer in every for name in set(offer.names))
        if twice := [name for name, count in names.items() if count > 1]:
            raise PlanchaError(
                f"two models are called {brief(twice[0])}; in --config, each can have its own "
                "served-model-name and lora-modules"
            )
        self.slots = [Slot(offer, is_pinned=True) for offer in offers]
        self.voices = list(voices)
        self.residency.overhead += sum(each.voice.memory_bytes for each in voices)
        self.residency.preload(self.slots)

    def adopt(self, generator: Generator, offer: Offer) -> None:
        """Serve a model that is loaded already."""
        self.slots.append(slot := Slot(offer, is_pinned=True))
        self.residency.admit(slot, self._serve(generator, offer))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.residency.start()
        try:
            yield
        finally:
            if self.mcp:
                await self.mcp.close()
            await self.residency.stop()
            await asyncio.to_thread(self.reporter.close)

    def drain(self) -> None:
        self.residency.refusal = _SHUTTING_DOWN
        for service in self.services:
            service.runner.is_draining = True

    def fail(self) -> None:
        """End every request with an error."""
        for service in self.services:
            service.runner.fail(_SHUTTING_DOWN)

    async def offered(self, *, afresh: bool = False) -> list[Slot]:
        if not self._discover:
            return self.slots
        async with self._scanning:
            if afresh or time.monotonic() - self._scanned >= _RESCAN_SECONDS:
                self._update(await asyncio.to_thread(self._discover))
                self._scanned = time.monotonic()
        return self.slots

    async def find(self, asked: object, task: str) -> Found:
        """With no name, the first model that was trained for the task."""
        if not isinstance(asked, str | None):
            raise RequestError(f"model must be a name, not {brief(asked)}", "model")
        if not asked or asked == "tgi":  # what TGI's clients send for whichever model it has
            slot = self.default(task)
            return Found(slot, slot.offer.name)
        if not (found := self._named(asked)):
            await self.offered()
        if found := found or self._named(asked):
            return found
        if any(asked in each.names for each in permitted_voices(self.voices)):
            raise RequestError("this model is a voice, for /v1/audio/speech", "model")
        slots = permitted(self.slots)
        listed = ", ".join(slot.offer.name for slot in slots[:8]) + ", ..." * (len(slots) > 8)
        raise NotFoundError(
            f"The model {brief(asked)} does not exist; this server has {listed or 'none'}", "model"
        )

    def has(self, name: str) -> bool:
        return self._named(name) is not None

    def default(self, task: str) -> Slot:
        if self._discover or not (slots := permitted(self.slots)):
            raise RequestError("the request must name a model; /v1/models lists them", "model")
        for wanted in [task, *_STAND_INS.get(task, ())] if len(slots) > 1 else ():
            for slot in slots:
                if wanted in slot.offer.survey.tasks:
                    return slot
        return slots[0]

    @asynccontextmanager
    async def use(self, slot: Slot, *, is_live: bool = True) -> AsyncIterator[Service]:
        """It is loaded if it has to be, and is not unloaded meanwhile."""
        self.live += is_live
        try:
            service = await self.residency.hold(slot)
            try:
                yield service
            finally:
                self.residency.release(slot)
        finally:
            self.live -= is_live

    def keep(self, slot: Slot, seconds: float | None) -> None:
        """Set how long it stays once it is idle. The operator's own choice of models stands."""
        if not slot.is_pinned:
            slot.keep_alive = self.options.keep_alive if seconds is None else seconds

    def cards(self) -> list[Json]:
        cards = []
        for slot in self.slots:
            offer, context = slot.offer, None
            if slot.service:
                context = slot.service.generator.engine.max_model_len
            card = {
                "object": "model",
                "created": int(offer.local.modified if offer.local else offer.created),
                "owned_by": "plancha",
                "max_model_len": context,
                "permission": [],
                "can_generate": _can_generate(slot),
            }
            cards += [
                {"id": name, "root": offer.options.source, "parent": None} | card
                for name in offer.options.names
                if may_use(offer, name)
            ]
            for name, each in offer.adapters.copy().items():
                if may_use(offer, name):
                    cards.append({"id": name, "root": each.lora_path, "parent": offer.name} | card)
        return cards + [each.card() for each in permitted_voices(self.voices)]

    def collect(self) -> Iterator[prometheus.Metric]:
        """Every model's metrics, in one family for each name."""
        families: dict[str, prometheus.Metric] = {}
        for service in self.services:
            for family in service.runner.metrics.collect():
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        yield from families.values()
        labels = ["model_name"]
        loaded = GaugeMetricFamily(
            "plancha:model_loaded", "1 while it is in memory.", labels=labels
        )
        loads = CounterMetricFamily(
            "plancha:model_loads", "Times that it was loaded.", labels=labels
        )
        for slot in self.slots:
            if slot.loads or slot.is_pinned:
                loaded.add_metric([slot.offer.name], slot.service is not None)
                loads.add_metric([slot.offer.name], slot.loads)
        yield from (loaded, loads)
        if budget := self.residency.budget:
            yield GaugeMetricFamily("plancha:memory_budget_bytes", "For the whole process.", budget)
            used = self.residency.used
            yield GaugeMetricFamily("plancha:memory_allotted_bytes", "Of that budget.", used)

    def _serve(self, generator: Generator, offer: Offer) -> Service:
        return Service(generator, offer, self._helpers, self.responses)

    def _named(self, asked: str) -> Found | None:
        owners = {name: slot for slot in self.slots[::-1] for name in slot.offer.names}
        name = asked if asked in owners else matching(asked, owners)
        return Found(owners[name], name) if name and may_use(owners[name].offer, name) else None

    def _update(self, offers: list[Offer]) -> None:
        """A model that has changed on disk is a new one, and the old goes when it falls idle."""
        known = {(slot.offer.name, slot.offer.digest): slot for slot in self.slots}
        self.slots = [
            known.pop(
                (offer.name, offer.digest),
                Slot(offer, is_pinned=False, keep_alive=self.options.keep_alive),
            )
            for offer in offers
        ]
        for gone in known.values():
            gone.keep_alive = 0
            self.residency.expire(gone)


def may_use(offer: Offer, name: str) -> bool:
    """A key that has one of a model's names has the others, and its adapters."""
    return current().account.may_use([name, *offer.options.names])


def permitted(slots: Sequence[Slot]) -> list[Slot]:
    return [slot for slot in slots if may_use(slot.offer, slot.offer.name)]


def _can_generate(slot: Slot) -> bool:
    if slot.service:
        return not (slot.service.generator.only_pools or slot.service.generator.hearing)
    if local := slot.offer.local:
        return not (is_encoder(local.config) or transcribes(local.config))
    return "generate" in slot.offer.survey.tasks
