"""Setting up speculation. It is here because a draft model's tokenizer has to be checked."""

import logging
from typing import cast

from plancha.backends.batch import LocalBackend
from plancha.engine.engine import Engine
from plancha.engine.loader import start_engine
from plancha.engine.options import EngineOptions
from plancha.engine.sizing import DRAFT_KV_SHARE
from plancha.engine.speculation.config import SpeculativeConfig
from plancha.engine.speculation.costs import StepCosts
from plancha.engine.speculation.draft_model import ModelDrafter
from plancha.engine.speculation.lookup import NgramDrafter, SuffixDrafter
from plancha.engine.speculation.speculator import Drafter, Speculator
from plancha.errors import ModelError
from plancha.graph.ops import Model
from plancha.models import build_model
from plancha.text.tokenizer import Tokenizer
from plancha.text.vocabulary import read_vocabulary
from plancha.weights.checkpoint import open_checkpoint

logger = logging.getLogger(__name__)


def open_draft(config: SpeculativeConfig | None, tokenizer: Tokenizer) -> Model | None:
    if not (config and config.method == "draft_model"):
        return None
    settings = config.settings
    name = settings.text("model")
    checkpoint = open_checkpoint(name, settings.text("revision", "") or None)
    model = build_model(checkpoint, settings.text("quantization", "") or None)
    own = read_vocabulary(checkpoint).tokenizer
    # Related models differ in a few special tokens, which only makes a guess wrong now and then.
    shared = range(min(own.size, tokenizer.size))
    if (
        sum(own.token_bytes(token) == tokenizer.token_bytes(token) for token in shared)
        < 0.95 * tokenizer.size
    ):
        raise ModelError(f"the draft model {name} has another vocabulary than the main one")
    return model


def start_speculator(config: SpeculativeConfig, engine: Engine, draft: Model | None) -> Speculator:
    drafter: Drafter
    if draft:
        logger.info("Draft model: %s", config.settings.text("model"))
        drafter = _model_drafter(draft, engine)
    else:
        drafter = (NgramDrafter if config.method == "ngram" else SuffixDrafter)(config.settings)
    logger.info("Speculation: %s, up to %d tokens", config.method, config.tokens)
    return Speculator(drafter, config.tokens, _costs(engine))


def _model_drafter(model: Model, engine: Engine) -> ModelDrafter:
    backend, options = cast(LocalBackend, engine.backend), engine.options
    kv_bytes = int(backend.kv_bytes * DRAFT_KV_SHARE)
    own_options = EngineOptions(
        backend=options.backend,
        enforce_eager=options.enforce_eager and options.backend == "torch",
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.step_tokens,
        kv_cache_memory_bytes=max(kv_bytes, 1 << 20),
        threads=options.threads,
        instruction_set=options.instruction_set,
    )
    small = start_engine(model, set(), own_options, partner=backend)
    return ModelDrafter(small, _costs(small), engine.vocab_size)


def _costs(engine: Engine) -> StepCosts:
    return StepCosts.measure(engine.backend, engine.max_step_tokens, engine.max_model_len)
