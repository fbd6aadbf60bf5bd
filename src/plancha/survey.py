"""What a model is and what memory it needs on the CPU, found without loading its weights."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any

from plancha.backends.choice import room_for_weights, usable_loaders
from plancha.backends.cpu.loader import plan_for
from plancha.backends.sizing import DRAFT_KV_SHARE, context_of
from plancha.config import Config
from plancha.errors import ModelError, first_line
from plancha.models import text_config
from plancha.models.loading import LoadedModel
from plancha.models.pooler import Pooler
from plancha.runtime import read_parts, workload_of
from plancha.text.template import ChatTemplate
from plancha.weights.catalog import LocalModel
from plancha.weights.checkpoint import Cache, GgufCheckpoint

# Where memory is shared, a model's KV cache holds at least this many tokens, if its context does.
LEAST_CONTEXT = 4096
# A cache for more whole contexts than this would seldom be used, and would crowd out other models.
_MOST_CONTEXTS = 16
# What a tokenizer takes for each of its tokens. Measured: 0.3 KB with WordPiece, 0.4 KB with BPE
# but up to 1.3 KB while it loads, and 1.2 KB with Unigram.
_TOKEN_BYTES = 1280


@dataclass(frozen=True, kw_only=True)
class Survey:
    architecture: str
    file_format: str
    weight_format: str  # that most of them have
    parameters: int
    tasks: frozenset[str]  # of generate, see, transcribe, embed, classify and score
    width: int  # of an embedding
    context: int
    template: ChatTemplate
    weight_bytes: int
    working_bytes: int  # its activations and its tokenizer
    least_kv_bytes: int
    context_kv_bytes: int
    kv_factor: float = 1.0  # with a draft model's

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes

    def kv_bytes(self, share: int) -> int:
        """The cache that it takes if it is offered so many bytes."""
        return max(self.least_kv_bytes, min(share, _MOST_CONTEXTS * self.context_kv_bytes))

    def total_bytes(self, kv_bytes: int) -> int:
        return self.fixed_bytes + int(kv_bytes * self.kv_factor)


def survey(source: str, config: Config, *, must_fit: bool = True) -> Survey:
    """It downloads what is not yet here, unless that must fit the memory and would not."""
    loaders = usable_loaders(config.device, config.features())
    try:
        memory = room_for_weights(loaders, config.device) if must_fit else None
        model, vocabulary, pooler, config, _ = read_parts(source, config, memory)
        plans, needs = plan_for(model, workload := workload_of(config, model))
    except OSError as error:
        raise ModelError(f"cannot read {source}: {first_line(error)}") from error
    context = context_of(model.network.max_positions, workload)

    def kv_bytes(tokens: int) -> int:
        pages = workload.sequence_pages(plans.own.kv.windows, tokens)
        return (pages + needs.fixed_pages) * needs.page_bytes

    formats: Counter[str] = Counter()
    for matrix in (each for plan in (plans.own, *plans.towers) for each in plan.matrices):
        formats[matrix.format.name] += matrix.rows * matrix.columns
    found = Survey(
        architecture=model.checkpoint.config.text("model_type"),
        file_format="gguf" if isinstance(model.checkpoint, GgufCheckpoint) else "safetensors",
        weight_format=formats.most_common(1)[0][0],
        parameters=formats.total(),
        tasks=_tasks(model, pooler),
        width=pooler.width if isinstance(pooler, Pooler) else 0,
        context=context,
        template=vocabulary.template(),
        weight_bytes=needs.weight_bytes,
        working_bytes=needs.working_bytes + _TOKEN_BYTES * vocabulary.tokenizer.size,
        least_kv_bytes=kv_bytes(workload.max_model_len or min(context, LEAST_CONTEXT)),
        context_kv_bytes=kv_bytes(context),
    )
    if not ((drafting := config.speculation.drafting()) and drafting.method == "draft_model"):
        return found
    given = {key: drafting.settings.text(key, "") or None for key in ("revision", "quantization")}
    own = Config.of(backend="cpu", download_dir=config.model.download_dir, **given)
    working = found.working_bytes + survey(drafting.settings.text("model"), own).fixed_bytes
    return replace(found, working_bytes=working, kv_factor=1 + DRAFT_KV_SHARE)


def pull(
    name: str, cache: Cache, report: Callable[[str, int, int], object] | None = None, **options: Any
) -> Survey:
    """Download what serving a model takes. `report` hears a file's name, progress and size."""
    from plancha.weights.hub import on_download

    context = copy_context()
    context.run(on_download.set, report)
    return context.run(survey, name, Config.of(backend="cpu", download_dir=cache, **options))


def is_supported(model: LocalModel) -> bool:
    """Going by its config alone."""
    with suppress(ModelError):
        return bool(text_config(model.name, model.config))
    return False


def _tasks(model: LoadedModel, pooler: Pooler | ModelError) -> frozenset[str]:
    if model.transcribes:
        return frozenset(["transcribe"])
    if not (isinstance(pooler, Pooler) and (pooler.is_trained or model.only_pools)):
        return frozenset(["generate", *["see"] * bool(model.vision)])
    if len(pooler.labels) == 1:
        return frozenset(["classify", "score"])
    return frozenset(["classify" if pooler.labels else "embed"])
