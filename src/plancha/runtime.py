"""The one place that joins the parts: source, checkpoint, model, back end and engine."""

import hashlib
import logging
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, cast
from weakref import WeakValueDictionary

from plancha import machine, media
from plancha.address import Address
from plancha.backends.batch import Backend, LocalBackend
from plancha.backends.calibration import Calibration
from plancha.backends.choice import load_backend, room_for_weights, usable_loaders
from plancha.backends.config import DeviceConfig
from plancha.backends.kv_layout import KV_FORMATS, KvLayout
from plancha.backends.loading import LoadedBackend, Loader, Neighbours, Workload
from plancha.backends.sizing import DRAFT_KV_SHARE
from plancha.capabilities import Feature, FromBackend
from plancha.config import Config
from plancha.drafting import load_draft_model, open_speculator, with_drafter
from plancha.engine.engine import Engine
from plancha.engine.hearing import Hearing, WhisperTokens
from plancha.engine.sight import Sight
from plancha.engine.speculation.config import SpeculationConfig
from plancha.engine.speculation.draft_model import ModelDrafter
from plancha.errors import ModelError, first_line
from plancha.files import user_path
from plancha.graph.ops import Model, record
from plancha.graph.passes import double_cost_position
from plancha.kv.config import CacheConfig
from plancha.kv.disk import DiskStore, private_folder
from plancha.kv.host import HostStore
from plancha.kv.hybrid import manager_for
from plancha.kv.manager import pages_needed
from plancha.kv.peer_server import PeerServer, listen
from plancha.kv.peers import Peers
from plancha.kv.pool import PagePool
from plancha.kv.tiers import Tiers
from plancha.media.sources import MediaSources
from plancha.models.loading import LoadedModel, load_model
from plancha.models.pooler import Pooler, read_pooler
from plancha.models.vision import NO_IMAGES, load_vision
from plancha.models.vision.base import Vision
from plancha.models.whisper import Whisper
from plancha.progress import format_bytes
from plancha.text.generator import Generator, sampling_defaults
from plancha.text.images import ImageReader
from plancha.text.tokenizer import Tokenizer
from plancha.text.vocabulary import Vocabulary, read_vocabulary
from plancha.weights.checkpoint import open_tokenizer
from plancha.weights.config import ModelConfig

if TYPE_CHECKING:
    from plancha._native import Threads
    from plancha.backends.torch.backend import TorchBackend
    from plancha.kv.events import KvEvents

logger = logging.getLogger(__name__)

_ENCODER = Feature("an encoder", [FromBackend.ENCODERS])
_WHISPER = Feature("Whisper", [FromBackend.TOWERS])


@dataclass
class _Holding:
    """What one model has taken."""

    cleanup: ExitStack
    reserved_bytes: int = 0


class Runtime:
    """Holds models, which share its compute threads and this machine's memory."""

    def __init__(self, *, is_budgeted: bool = False) -> None:
        """If it is budgeted, the caller sizes every KV cache, and sees that together they fit."""
        self._is_budgeted = is_budgeted
        self._holdings: dict[Generator, _Holding] = {}
        # A pool's threads end with the last model that uses it.
        self._thread_pools: WeakValueDictionary[int, Threads] = WeakValueDictionary()
        self._loading = threading.Lock()  # each load must see what the last one took

    def load(self, source: str, config: Config) -> Generator:
        with self._loading, ExitStack() as cleanup:
            holding = _Holding(cleanup)
            try:
                generator = self._assemble(source, config, holding)
            except OSError as error:
                raise ModelError(f"cannot read {source}: {first_line(error)}") from error
            cleanup.callback(generator.close)
            self._holdings[generator] = replace(holding, cleanup=cleanup.pop_all())
        machine.dismiss_workers()
        return generator

    def unload(self, generator: Generator) -> None:
        """Its memory and its share of the compute threads go once the caller has dropped it."""
        if holding := self._holdings.pop(generator, None):
            holding.cleanup.close()

    def close(self) -> None:
        for generator in list(self._holdings):
            self.unload(generator)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _assemble(self, source: str, config: Config, holding: _Holding) -> Generator:
        # What can fail quickly comes before the long load.
        loaders = usable_loaders(config.device, config.features())
        model, vocabulary, pooler, config, images = read_parts(
            source, config, room_for_weights(loaders, config.device)
        )
        cache = config.cache
        if model.is_encoder or model.transcribes:
            nature = _ENCODER if model.is_encoder else _WHISPER
            loaders = usable_loaders(config.device, [*config.features(), nature])
        elif model.drafter and config.speculation.drafting():  # its files may have set the method
            loaders = usable_loaders(config.device, config.features())
        workload, events = workload_of(config, model), _open_events(cache)
        folder = user_path(cache.kv_disk_dir) if cache.kv_disk_dir else None
        if events:
            holding.cleanup.callback(events.close)
        listener = None
        if cache.kv_peer_address:
            listener = holding.cleanup.enter_context(listen(Address.parse(cache.kv_peer_address)))

        checkpoint = model.checkpoint
        defaults = {} if model.only_pools else sampling_defaults(checkpoint.generation_config())
        draft = load_draft_model(config, vocabulary.tokenizer)

        guest = draft.network if draft else None
        loaded = self._load_backend(loaders, model, workload, holding, draft=guest)
        scheduler = replace(config.scheduler, max_num_batched_tokens=loaded.step_tokens)
        backend, hearing = loaded.backend, _open_hearing(model, loaded, config)
        pages = hearing.first_page if hearing else backend.pages
        pool = PagePool(pages, backend.page_tokens, prefix_caching=cache.shares_pages)
        pool.eviction.double_cost = double_cost_position(record(model.network))
        tiers = None
        if not cache.has_slow_tier and (folder or cache.has_peers or cache.kv_host_bytes):
            tiers = holding.cleanup.enter_context(closing(Tiers(cast(LocalBackend, backend))))
            _open_tiers(
                tiers, cache, pool, cast(LocalBackend, backend), loaded.towers, folder, listener
            )
        engine = Engine(
            backend,
            manager_for(backend.state_pages, pool, backend.windows, cache, tiers, events),
            scheduler,
            vocab_size=model.network.vocab_size,
            max_model_len=loaded.context,
            end_tokens=checkpoint.end_tokens() | vocabulary.end_tokens(),
            is_encoder=model.is_encoder,
        )
        if model.vision and loaded.towers:
            engine.sight = Sight(model.vision, loaded.towers)
        elif model.vision:
            images = f"to see images, this model needs {FromBackend.TOWERS.value}"
        engine.failure = loaded.failure
        if cache.enable_prefix_caching and not cache.shares_pages:
            logger.info("Prefix caching is off, as %s shares no pages", cache.kv_policy)
        small = None
        if draft:
            small = self._model_drafter(draft, workload.device, loaded, engine, holding)
        engine.speculator = open_speculator(config, model, loaded, engine, small)

        if "max_tokens" in defaults:
            defaults["max_tokens"] = min(defaults["max_tokens"], loaded.context)
        return Generator(
            engine,
            vocabulary,
            defaults,
            checkpoint.config.values,
            pooler=pooler,
            only_pools=model.only_pools,
            hearing=hearing,
            images=images,
        )

    def _model_drafter(
        self,
        draft: LoadedModel,
        device: DeviceConfig,
        target: LoadedBackend,
        engine: Engine,
        holding: _Holding,
    ) -> ModelDrafter:
        """It runs beside its target, or on this machine's CPU if that is split over workers."""
        logger.info("Draft model: %s", draft.source)
        kv_bytes = int(target.kv_bytes * DRAFT_KV_SHARE)
        own = Config.of(
            backend=target.draft_backend,
            device=device.device,
            enforce_eager=device.enforce_eager and target.draft_backend == "torch",
            threads=device.threads,
            instruction_set=device.instruction_set,
            max_num_seqs=engine.config.max_num_seqs,
            max_num_batched_tokens=target.step_tokens,
            kv_cache_memory_bytes=max(kv_bytes, 1 << 20) if kv_bytes else None,
        )
        loaders = usable_loaders(own.device, own.features())
        small = self._load_backend(loaders, draft, workload_of(own), holding, target=target.backend)
        shared = min(draft.network.vocab_size, engine.vocab_size)
        return ModelDrafter(
            small.backend, engine.config, vocab_size=shared, max_model_len=small.context
        )

    def _load_backend(
        self,
        loaders: list[Loader],
        model: LoadedModel,
        workload: Workload,
        holding: _Holding,
        draft: Model | None = None,
        target: Backend | None = None,
    ) -> LoadedBackend:
        reserved = sum(each.reserved_bytes for each in [holding, *self._holdings.copy().values()])
        reserved = 0 if self._is_budgeted else reserved
        neighbours = Neighbours(self._thread_pools, reserved, draft, target)
        loaded = load_backend(loaders, model, workload, neighbours)
        holding.cleanup.callback(loaded.close)
        holding.reserved_bytes += loaded.reserved_bytes
        return loaded


# The one that every `LLM` uses.
SHARED = Runtime()


class Parts(NamedTuple):
    """All of a model that is read before its weights are."""

    model: LoadedModel
    vocabulary: Vocabulary
    pooler: Pooler | ModelError  # or why a model that generates can give no embeddings
    config: Config  # as it applies to this model
    images: ImageReader | str = NO_IMAGES


def read_parts(source: str, config: Config, memory: int | None) -> Parts:
    model = load_model(source, config.model, memory)
    checkpoint, other = model.checkpoint, config.model.tokenizer
    vocabulary = read_vocabulary(
        open_tokenizer(other, config.model.download_dir) if other else checkpoint
    )
    if not (model.only_pools or vocabulary.tokenizer.keeps_spacing):
        raise ModelError(
            f"{source} has a WordPiece tokenizer, which is not supported for generating"
        )
    if model.transcribes:
        media.require("av", "Whisper")
        refusal = ModelError("this model only transcribes, and gives no embeddings")
        # Its context is short, and any less would cut a window's text off.
        whole = replace(
            config, model=replace(config.model, max_model_len=model.network.max_positions)
        )
        return Parts(
            model, vocabulary, refusal, _without_cache(whole, config.cache.kv_cache_memory_bytes)
        )
    if not model.is_encoder:
        model, config = with_drafter(model, config)
    images = (
        load_vision(checkpoint, model.network, config.model, vocabulary.tokenizer.token_id)
        if not model.only_pools
        else NO_IMAGES
    )
    reader: ImageReader | str
    if isinstance(images, Vision):
        model, reader = (
            replace(model, vision=images),
            _image_reader(images, vocabulary.tokenizer, config.model),
        )
    else:
        reader = images
    try:
        pooler = read_pooler(checkpoint, model.network, vocabulary.tokenizer.token_id)
    except ModelError as error:
        if model.only_pools:
            raise
        return Parts(model, vocabulary, ModelError(str(error)), config, reader)
    length, own = pooler.max_length, config.model
    if model.only_pools and length and length < model.network.max_positions:
        config = replace(config, model=replace(own, max_model_len=own.max_model_len or length))
    return Parts(
        model, vocabulary, pooler, _without_cache(config) if model.is_encoder else config, reader
    )


def _image_reader(vision: Vision, tokenizer: Tokenizer, config: ModelConfig) -> ImageReader:
    folder, hosts = config.allowed_local_media_path, config.allowed_media_domains
    sources = MediaSources(
        [hosts] if isinstance(hosts, str) else hosts, user_path(folder) if folder else None
    )
    token = cast(int, tokenizer.token_id(vision.token))
    return ImageReader(vision, token, sources, config.max_images, config.max_image_pixels)


def _without_cache(config: Config, kv_bytes: int | None = None) -> Config:
    """For a model that has no prefixes to keep, and nothing to guess."""
    cache = CacheConfig(
        enable_prefix_caching=False,
        gpu_memory_utilization=config.cache.gpu_memory_utilization,
        kv_cache_memory_bytes=kv_bytes,
    )
    if config.scheduler.scheduling_policy == "slo":
        config = replace(config, scheduler=replace(config.scheduler, scheduling_policy="fcfs"))
    return replace(config, cache=cache, speculation=SpeculationConfig(speculation=False))


def _open_hearing(model: LoadedModel, loaded: LoadedBackend, config: Config) -> Hearing | None:
    if not isinstance(network := model.network, Whisper):
        return None
    tokens = WhisperTokens.read(model.checkpoint.generation_config(), network.vocab_size)
    return Hearing(network, loaded.towers[0], tokens, config.scheduler.max_num_seqs, loaded.context)


def workload_of(config: Config, model: LoadedModel | None = None) -> Workload:
    cache, scheduler, path = config.cache, config.scheduler, config.cache.kv_calibration
    calibration = Calibration.read(user_path(path)) if path else None
    form = KV_FORMATS[cache.kv_cache_dtype]
    folder = None
    if cache.kv_disk_dir:
        folder = private_folder(user_path(cache.kv_disk_dir) / "plancha-drafts")
    return Workload(
        device=config.device,
        layout=KvLayout(form, cache.kv_policy, calibration, is_tapped=cache.kv_statistics),
        max_model_len=config.model.max_model_len,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        max_loras=scheduler.max_loras,
        speculates=config.speculation.speculative_config is not None,
        kv_cache_memory_bytes=cache.kv_cache_memory_bytes,
        gpu_memory_utilization=cache.gpu_memory_utilization,
        kv_disk_bytes=cache.kv_disk_bytes,
        slow_folder=folder if cache.has_slow_tier else None,
        pages_needed=pages_needed,
        longest_span=model.vision.longest_span if model and model.vision else 0,
    )


def _open_events(cache: CacheConfig) -> "KvEvents | None":
    if not cache.publishes_events:
        return None
    if not (find_spec("zmq") and find_spec("msgpack")):
        raise ModelError("KV events need an extra: pip install 'plancha[events]'")
    from plancha.kv.events import KvEvents

    return KvEvents(cache.kv_events_config or {})


def _open_tiers(
    tiers: Tiers,
    cache: CacheConfig,
    pool: PagePool,
    backend: LocalBackend,
    towers: Sequence[Backend],
    folder: Path | None,
    listener: socket.socket | None,
) -> None:
    # Hashing the weights takes seconds, and pages that stay in this process need no such name.
    identity = backend.identity() if folder or cache.has_peers else b""
    for tower in cast(Sequence[LocalBackend], towers) if identity else ():
        identity = hashlib.sha256(identity + tower.identity()).digest()
    key = cache.kv_peer_key or ""
    if cache.kv_host_bytes:
        tiers.host = _open_host(cast("TorchBackend", backend), cache.kv_host_bytes)
    if folder:
        tiers.disk = DiskStore(folder, cache.kv_disk_bytes, identity, backend.page_bytes)
        logger.info("Disk tier: up to %s in %s", format_bytes(cache.kv_disk_bytes), folder)
    if listener:
        tiers.server = PeerServer(listener, key, identity, pool, backend.page)
        logger.info("Pages for peers: %s", tiers.address)
    if names := list(map(Address.parse, cache.kv_peers)):
        tiers.peers = Peers(names, key, identity, backend.page_tokens, backend.page_bytes)


def _open_host(backend: "TorchBackend", size: int) -> HostStore:
    least, most = backend.page_bytes, machine.available_memory()
    if not least <= size <= most:
        raise ModelError(
            f"kv_host_bytes must lie between a page's {format_bytes(least)} "
            f"and the {format_bytes(most)} of memory that is available"
        )
    backend.cache.allocate_host(slots := size // backend.page_bytes)
    tokens = slots // len(backend.windows) * backend.page_tokens
    logger.info("Host tier: %s (%d tokens)", format_bytes(size), tokens)
    if slots <= backend.pages:
        logger.warning("The host tier copies the pool, so it adds little unless it is the larger")
    return HostStore(slots, backend.cache)
