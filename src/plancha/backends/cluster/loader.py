"""Starting an engine whose model is split over Ray's workers."""

import itertools
import logging
import os
from collections import defaultdict
from typing import TYPE_CHECKING

from plancha.backends.cluster import runtime
from plancha.backends.cluster.mesh import TOKEN_BYTES
from plancha.backends.cluster.shards import Shard
from plancha.backends.cpu.trace import Trace
from plancha.engine.cpu_loader import choose_instruction_set, warn_of_gpu_options
from plancha.engine.engine import Engine
from plancha.engine.loader import open_events
from plancha.engine.options import EngineOptions
from plancha.engine.pipelined import PipelinedEngine
from plancha.engine.sizing import Needs, Room, size_pool
from plancha.errors import ModelError
from plancha.files import user_path
from plancha.graph.ops import Model
from plancha.progress import format_bytes

if TYPE_CHECKING:
    from plancha.backends.cluster.worker import Survey

logger = logging.getLogger(__name__)


def start_cluster_engine(
    name: str, model: Model, end_tokens: set[int], options: EngineOptions
) -> Engine:
    stages, ranks = options.pipeline_parallel_size, options.tensor_parallel_size
    whole, events = Trace(model, layout := options.kv_layout()), open_events(options)
    if stages > (layers := len(whole.states)):
        raise ModelError(f"pipeline_parallel_size is {stages}, but there are {layers} layers")
    if ranks > 1:  # refused here, before Ray takes its time to start
        Trace(Shard(model, whole, 0, ranks, lambda *_: None))

    warn_of_gpu_options(options)
    logger.info("Starting %d workers on Ray", stages * ranks)
    runtime.connect(options.ray_address)
    import ray

    from plancha.backends.cluster.backend import ClusterBackend, collect
    from plancha.backends.cluster.worker import Worker

    # They claim no CPUs from Ray, as each takes all of its node's.
    actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Worker)
    workers = {place: actor.remote() for place in itertools.product(range(stages), range(ranks))}
    source = str(path.absolute()) if (path := user_path(name)).exists() else name
    calls = [
        each.survey.remote(source, options, layout, at, runtime.displaced)
        for at, each in workers.items()
    ]
    surveys: dict[tuple[int, int], Survey] = dict(zip(workers, collect(calls), strict=True))

    nodes: dict[str, list[Survey]] = defaultdict(list)
    for survey in surveys.values():
        nodes[survey.node].append(survey)
    pages, max_model_len = min(_size(model, each, options) for each in nodes.values())
    sets = [survey.instruction_sets for survey in surveys.values()]
    common = [each for each in sets[0] if all(each in others for others in sets)]
    instruction_set, token = (
        choose_instruction_set(options.instruction_set, common),
        os.urandom(TOKEN_BYTES),
    )
    collect(
        [
            worker.join.remote([surveys[stage, rank].address for rank in range(ranks)], token)
            for (stage, _), worker in workers.items()
        ]
    )
    calls = []
    for (stage, rank), survey in surveys.items():
        threads = options.threads or max(1, survey.threads // len(nodes[survey.node]))
        calls.append(workers[stage, rank].load.remote(pages, threads, instruction_set))
        logger.info(
            "Stage %d, rank %d on %s: %s of weights, up to %s of KV cache, %d threads",
            *(stage, rank, survey.address.host, format_bytes(survey.needs.weight_bytes)),
            *(format_bytes(pages * survey.needs.page_bytes), threads),
        )
    collect(calls)
    logger.info("Kernels: %s; context: %d tokens", instruction_set, max_model_len)

    grid = [[workers[stage, rank] for rank in range(ranks)] for stage in range(stages)]
    backend = ClusterBackend(grid, pages, whole.layers)
    engine = (PipelinedEngine if stages > 1 else Engine)(
        backend,
        options,
        vocab_size=model.vocab_size,
        max_model_len=max_model_len,
        end_tokens=end_tokens,
        events=events,
    )
    engine.failure = backend.failure
    return engine


def _size(model: Model, neighbours: "list[Survey]", options: EngineOptions) -> tuple[int, int]:
    needs = Needs(*map(sum, zip(*(survey.needs for survey in neighbours), strict=True)))
    return size_pool(model.max_positions, needs, Room(neighbours[0].memory), options)
