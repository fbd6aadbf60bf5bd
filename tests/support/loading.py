"""Loading a model as the commands do, apart from every other model that the tests hold."""

from plancha.config import Config
from plancha.engine.engine import Engine
from plancha.runtime import Runtime


def load_generator(model, **options):
    return Runtime().load(str(model), Config.of(**options))


def engine_on(backend, config, vocab_size, context, end_tokens=()):
    return Engine(
        backend,
        config.scheduler,
        config.cache,
        vocab_size=vocab_size,
        max_model_len=context,
        end_tokens=end_tokens,
    )
