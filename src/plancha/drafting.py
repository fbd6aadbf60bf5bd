"""From `speculative_config` to a speculator: finding the drafter's files, and joining its parts."""

import logging
from dataclasses import replace

from plancha.backends.loading import LoadedBackend
from plancha.capabilities import FromPolicy
from plancha.config import Config
from plancha.engine.engine import Engine
from plancha.engine.speculation.config import Drafting
from plancha.engine.speculation.costs import StepCosts
from plancha.engine.speculation.in_place import BlockDrafter, TokenDrafter
from plancha.engine.speculation.lookup import ForcedDrafter, NgramDrafter, SuffixDrafter
from plancha.engine.speculation.source import Drafter, Source
from plancha.engine.speculation.speculator import Speculator
from plancha.errors import ModelError
from plancha.models.drafters.base import Guest
from plancha.models.drafters.dflash import DFlash
from plancha.models.drafters.loading import find_mtp, method_of, read_separate
from plancha.models.drafters.low_bit import LowBitCopy
from plancha.models.loading import LoadedModel, load_model
from plancha.text.tokenizer import Tokenizer
from plancha.text.vocabulary import read_vocabulary
from plancha.weights.checkpoint import Checkpoint, open_checkpoint
from plancha.weights.config import ModelConfig

logger = logging.getLogger(__name__)


def with_drafter(model: LoadedModel, config: Config) -> tuple[LoadedModel, Config]:
    """The model with any drafter that works in its pages, and a config that names the method."""
    if not (drafting := config.speculation.drafting()):
        return replace(model, drafter=_default_mtp(model, config)), config
    if drafting.method == "draft_model" and "method" not in drafting.settings:
        values = drafting.settings.values | {"method": method_of(_open(drafting, model.config))}
        config = replace(config, speculation=replace(config.speculation, speculative_config=values))
        drafting = Drafting.read(values)
    return replace(model, drafter=_read_drafter(drafting, model)), config


def _default_mtp(model: LoadedModel, config: Config) -> Guest | None:
    is_whole = any(FromPolicy.PORTABLE_PAGES in each.provides for each in config.features())
    if model.only_pools or not (is_whole and _is_on_by_default(config)):
        return None
    try:
        return find_mtp(model.checkpoint, model.network, None)
    except ModelError as error:
        logger.warning("The MTP head is not used: %s", error)
        return None


def _is_on_by_default(config: Config) -> bool:
    """Statistics would count wrong guesses."""
    return config.speculation.is_on_by_default(config.features()) and not config.cache.kv_statistics


def _read_drafter(drafting: Drafting, model: LoadedModel) -> Guest | None:
    match drafting.method:
        case "self":
            return LowBitCopy()
        case "mtp":
            # vLLM's scripts name the model itself.
            is_apart = drafting.settings.text("model", model.source) not in (model.source, "mtp")
            side = _open(drafting, model.config) if is_apart else None
            if mtp := find_mtp(model.checkpoint, model.network, side):
                return mtp
            raise ModelError(f"{(side or model.checkpoint).name} has no MTP head that can be used")
        case "eagle3" | "dflash":
            quantization = drafting.settings.text("quantization", "") or None
            files = _open(drafting, model.config)
            return read_separate(drafting.method, files, quantization, model.network)
    return None


def _open(drafting: Drafting, target: ModelConfig) -> Checkpoint:
    name, revision = drafting.settings.text("model"), drafting.settings.text("revision", "")
    return open_checkpoint(name, revision or None, cache=target.download_dir)


def load_draft_model(config: Config, tokenizer: Tokenizer) -> LoadedModel | None:
    """That of the method `draft_model`, which has a cache of its own."""
    if not ((drafting := config.speculation.drafting()) and drafting.method == "draft_model"):
        return None
    settings = drafting.settings
    own_config = ModelConfig(
        revision=settings.text("revision", "") or None,
        quantization=settings.text("quantization", "") or None,
        download_dir=config.model.download_dir,
        runner="generate",
    )
    draft = load_model(settings.text("model"), own_config)
    own = read_vocabulary(draft.checkpoint).tokenizer
    # Related models differ in a few special tokens, which only makes a guess wrong now and then.
    shared = range(min(own.size, tokenizer.size))
    alike = sum(own.token_bytes(token) == tokenizer.token_bytes(token) for token in shared)
    if alike < 0.95 * tokenizer.size:
        raise ModelError(f"the draft model {draft.source} has another vocabulary than the main one")
    return draft


def open_speculator(
    config: Config, model: LoadedModel, loaded: LoadedBackend, engine: Engine, small: Drafter | None
) -> Speculator | None:
    """`small` is the drafter of a draft model."""
    if not (drafting := config.speculation.drafting()):
        # On a GPU, steps with guesses need graphs of their own.
        if loaded.draft_backend != "cpu" or not _is_on_by_default(config):
            return None
        drafting = Drafting.read({"method": "mtp" if loaded.drafter else "ngram"})
    method, settings = drafting.method, drafting.settings
    sources = [Source(ForcedDrafter(), drafting.tokens("forced"))]
    if method == "suffix":
        sources.append(Source(SuffixDrafter(settings), drafting.tokens(method), shares_rates=True))
    else:
        sources.append(Source(NgramDrafter(settings), drafting.tokens("ngram")))
    if drafter := small or _in_place(model, loaded, engine):
        # A drafter that nobody asked for must not let one request's speed tell of another's text.
        is_asked_for = config.speculation.speculative_config is not None
        most = drafting.tokens(method)
        sources.append(Source(drafter, most, shares_rates=is_asked_for, runs_model=True))
    logger.info("Speculation: %s, up to %d tokens", method, drafting.tokens(method))
    speculator = Speculator(*sources)
    if loaded.drafter:  # or a cautious first estimate could keep it from ever drafting
        target = StepCosts.measure(loaded.backend, loaded.step_tokens, min(loaded.context, 8))
        speculator.costs.measured_row_seconds = target.further_row
    return speculator


def _in_place(model: LoadedModel, loaded: LoadedBackend, engine: Engine) -> Drafter | None:
    if not (backend := loaded.drafter):
        return None
    if isinstance(model.drafter, DFlash):
        return BlockDrafter(backend, engine.cache, model.drafter, loaded.context)
    is_copy = isinstance(model.drafter, LowBitCopy)
    return TokenDrafter(backend, engine.cache, engine.vocab_size, loaded.context, is_copy=is_copy)
