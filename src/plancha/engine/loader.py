"""Choosing a back end for a model, and starting an engine on it."""

import logging
import os
import re
import socket
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from plancha import machine
from plancha.backends.batch import LocalBackend
from plancha.engine.engine import Engine
from plancha.engine.options import EngineOptions
from plancha.engine.tiers import Tiers
from plancha.errors import ModelError, first_line
from plancha.files import user_path
from plancha.graph.ops import Model
from plancha.kv.disk import DiskStore, private_folder
from plancha.kv.host import HostStore
from plancha.kv.peer_protocol import Address
from plancha.kv.peer_server import PeerServer, listen
from plancha.kv.peers import Peers
from plancha.models import build_model
from plancha.models.rope import with_overrides
from plancha.progress import format_bytes
from plancha.weights.checkpoint import Checkpoint, open_checkpoint
from plancha.weights.folder_checkpoint import POOLING_FILE, FolderCheckpoint
from plancha.weights.settings import Settings

if TYPE_CHECKING:
    from plancha.backends.torch.backend import TorchBackend
    from plancha.engine.torch_loader import Loaded
    from plancha.kv.events import KvEvents

logger = logging.getLogger(__name__)

_LEAST_TORCH = (2, 11)
# Ways of sampling that a model's files may recommend, each with the value that turns it off.
_UNUSED_DEFAULTS: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "mirostat": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
    "xtc_probability": 0,
}


def open_network(model: str, options: EngineOptions) -> tuple[Checkpoint, Model]:
    checkpoint = open_checkpoint(model, options.revision)
    if options.asks_for_torch:  # so that a missing device is found before the weights are fetched
        _torch_loader().choose_place(options.device, options.dtype, checkpoint.config)
    checkpoint.config = with_overrides(checkpoint.config, options.hf_overrides or {})
    # An embedding model may have no head, and its logits go unused.
    generates = options.runner != "pooling"
    network = build_model(
        checkpoint, options.quantization, options.max_model_len, needs_head=generates
    )
    if generates:
        _warn_of_unused_defaults(checkpoint.generation_config())
    elif isinstance(checkpoint, FolderCheckpoint):
        checkpoint.find(POOLING_FILE)  # if it cannot be had, it is better known now
    return checkpoint, network


def _warn_of_unused_defaults(sampling: Settings) -> None:
    for key, neutral in _UNUSED_DEFAULTS.items():
        if sampling.values.get(key, neutral) != neutral:
            logger.warning("%s sets %s, which is not applied", sampling.origin, key)


def start_engine(
    model: Model,
    end_tokens: set[int],
    options: EngineOptions,
    *,
    config: Settings | None = None,
    draft: Model | None = None,
    partner: Any = None,
) -> Engine:
    """Room is left for a `draft` model, whose own start then has this back end as its `partner`."""
    folder = user_path(options.kv_disk_dir) if options.kv_disk_dir else None
    # These are tried before the long load.
    drafts = folder and private_folder(folder / "plancha-drafts")
    listener = listen(Address.parse(options.kv_peer_address)) if options.kv_peer_address else None
    events = open_events(options)

    backend: LocalBackend
    if found := _load_on_torch(model, config or Settings("", {}), options, draft, partner):
        backend, context, options = found
    else:
        from plancha.engine import cpu_loader

        backend, context = cpu_loader.load(model, options, drafts, partner)
        options = replace(options, backend="cpu")
    engine = Engine(
        backend,
        options,
        vocab_size=model.vocab_size,
        max_model_len=context,
        end_tokens=end_tokens,
        events=events,
    )
    if options.kv_policy == "h2o" and options.enable_prefix_caching:
        logger.info("Prefix caching is off, as h2o must see every prompt's own attention")
    if options.kv_policy != "infinigen" and (folder or options.has_peers or options.kv_host_bytes):
        engine.tier = _open_tiers(engine, backend, folder, listener)
    return engine


def open_events(options: EngineOptions) -> "KvEvents | None":
    if not options.publishes_events:
        return None
    if not (find_spec("zmq") and find_spec("msgpack")):
        raise ModelError("KV events need an extra: pip install 'plancha[events]'")
    from plancha.kv.events import KvEvents

    return KvEvents(options.kv_events_config or {})


def _load_on_torch(
    model: Model, config: Settings, options: EngineOptions, draft: Model | None, partner: Any
) -> "Loaded | None":
    """None if the cpu back end should run it. Unasked, a GPU takes only what it can run."""
    is_asked = options.asks_for_torch
    is_left_open = options.backend == options.device == "auto" and not os.getenv("PLANCHA_NO_GPU")
    if not (is_asked or (is_left_open and machine.may_have_gpu() and _has_extra())):
        return None
    loader = None
    try:
        options, loader = replace(options, backend="torch"), _torch_loader()
        if not (is_asked or loader.finds_gpu()):
            raise ModelError("PyTorch cannot use it")
        return cast("Loaded", loader.load(model, config, options, draft, partner))
    except ModelError as error:
        if is_asked:
            raise
        logger.warning("Running on the CPU, and not on the GPU: %s", error)
    if loader:
        loader.release_memory()
    return None


def _has_extra() -> bool:
    return bool(find_spec("torch") and find_spec("triton"))


def _torch_loader() -> ModuleType:
    remedy = "the torch back end needs an extra: pip install 'plancha[gpu]'"
    try:
        found = str(import_module("torch").__version__)
    except Exception as error:  # a broken CUDA install raises all kinds
        raise ModelError(f"{remedy} ({first_line(error)})") from error
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _LEAST_TORCH:
        raise ModelError(f"{remedy} (PyTorch {found} is too old)")
    return import_module("plancha.engine.torch_loader")


def _open_tiers(
    engine: Engine, backend: LocalBackend, folder: Path | None, listener: socket.socket | None
) -> Tiers:
    options, host = engine.options, None
    # Hashing the weights takes seconds, and pages that stay in this process need no such name.
    identity = backend.identity() if folder or options.has_peers else b""
    key, store, peers, address = options.kv_peer_key or "", None, None, None
    if options.kv_host_bytes:
        host = _open_host(cast("TorchBackend", backend), options.kv_host_bytes)
    if folder:
        store = DiskStore(folder, options.kv_disk_bytes, identity, backend.page_bytes)
        logger.info("Disk tier: up to %s in %s", format_bytes(options.kv_disk_bytes), folder)
    if listener:
        address = PeerServer(listener, key, identity, engine.scheduler.pool, backend.page).address
        logger.info("Pages for peers: %s", address)
    if names := list(map(Address.parse, options.kv_peers)):
        peers = Peers(names, key, identity, backend.page_tokens, backend.page_bytes)
    return Tiers(engine.scheduler, backend, store, peers, address, host)


def _open_host(backend: "TorchBackend", size: int) -> HostStore:
    least, most = backend.page_bytes, machine.available_memory()
    if not least <= size <= most:
        raise ModelError(
            f"kv_host_bytes must lie between a page's {format_bytes(least)} "
            f"and the {format_bytes(most)} of memory that is available"
        )
    backend.cache.allocate_host(slots := size // backend.page_bytes)
    logger.info("Host tier: %s (%d tokens)", format_bytes(size), slots * backend.page_tokens)
    if slots <= backend.pages:
        logger.warning("The host tier copies the pool, so it adds little unless it is the larger")
    return HostStore(slots, backend.cache)
