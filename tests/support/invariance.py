"""An engine that notes the bits of every row of logits it computes."""

from plancha.config import Config
from plancha.engine.engine import Engine
from plancha.kv.disk import DiskStore
from plancha.kv.tiers import Tiers
from plancha.runtime import workload_of
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.loading import cache_for
from tests.support.logits import answers


class WatchedEngine(Engine):
    def __init__(self, model, instruction_set=INSTRUCTION_SETS[0], threads=1, pages=64, **options):
        config = Config.of(**options)
        settings, workload = config.cache, workload_of(config)
        backend = native(
            model, instruction_set, threads, pages, workload.step_tokens, workload.layout
        )
        super().__init__(
            backend,
            cache_for(backend, config),
            config.scheduler,
            vocab_size=model.vocab_size,
            max_model_len=640,
            end_tokens=[],
        )
        if settings.kv_disk_dir and settings.kv_policy != "infinigen":
            store = DiskStore(
                settings.kv_disk_dir, settings.kv_disk_bytes, backend.identity(), backend.page_bytes
            )
            self.cache.tiers = Tiers(backend, store)

    answers = answers


def alone(model, job, instruction_set=INSTRUCTION_SETS[0], **options):
    return WatchedEngine(model, instruction_set, enable_prefix_caching=False, **options).answers(
        [job]
    )[0]
