"""An engine that notes the bits of every row of logits it computes."""

from plancha.engine.engine import Engine
from plancha.engine.options import EngineOptions
from plancha.engine.tiers import Tiers
from plancha.kv.disk import DiskStore
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.logits import answers


class WatchedEngine(Engine):
    def __init__(self, model, instruction_set=INSTRUCTION_SETS[0], threads=1, pages=64, **options):
        settings = EngineOptions(**options)
        layout = settings.kv_layout()
        backend = native(model, instruction_set, threads, pages, settings.step_tokens, layout)
        super().__init__(
            backend, settings, vocab_size=model.vocab_size, max_model_len=640, end_tokens=[]
        )
        if settings.kv_disk_dir and settings.kv_policy != "infinigen":
            store = DiskStore(
                settings.kv_disk_dir, settings.kv_disk_bytes, backend.identity(), backend.page_bytes
            )
            self.tier = Tiers(self.scheduler, backend, store)

    answers = answers


def alone(model, job, instruction_set=INSTRUCTION_SETS[0], **options):
    return WatchedEngine(model, instruction_set, enable_prefix_caching=False, **options).answers(
        [job]
    )[0]
