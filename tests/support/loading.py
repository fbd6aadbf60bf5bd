"""Loading a model as the commands do, apart from every other model that the tests hold."""

from plancha.config import Config
from plancha.engine.engine import Engine
from plancha.kv.hybrid import manager_for
from plancha.kv.pool import PagePool
from plancha.runtime import Runtime


def load_generator(model, **options):
    return Runtime().load(str(model), Config.of(**options))


def cache_for(backend, config):
    pool = PagePool(backend.pages, backend.page_tokens, prefix_caching=config.cache.shares_pages)
    return manager_for(backend.state_pages, pool, backend.windows, config.cache)


def engine_on(backend, config, vocab_size, context, end_tokens=()):
    return Engine(
        backend,
        cache_for(backend, config),
        config.scheduler,
        vocab_size=vocab_size,
        max_model_len=context,
        end_tokens=end_tokens,
    )
