"""Splitting a model over Ray's workers."""

import itertools
import logging
import os
import socket
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from plancha.backends.cluster import connection
from plancha.backends.cluster.process_group import TOKEN_BYTES
from plancha.backends.config import DeviceConfig
from plancha.backends.cpu.loader import choose_instruction_set, warn_of_gpu_options
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.loading import LoadedBackend, Neighbours, Workload
from plancha.backends.sizing import Needs, Room, size_pool
from plancha.capabilities import Feature, FromBackend
from plancha.errors import ModelError
from plancha.files import user_path
from plancha.graph import parallel
from plancha.graph.ops import record
from plancha.models.loading import LoadedModel
from plancha.progress import format_bytes

if TYPE_CHECKING:
    from plancha.backends.cluster.worker import Survey

logger = logging.getLogger(__name__)


def capabilities(device: DeviceConfig) -> Feature:
    provides = [
        FromBackend.ATTENTION_SCORES,
        FromBackend.FITTED_CODING,
        FromBackend.KV_CODING,
        FromBackend.NATIVE_KERNELS,
        FromBackend.RETENTION,
        FromBackend.WORKERS,
    ]
    if device.tensor_parallel_size == 1:
        provides.append(FromBackend.ALL_HEADS)
    return Feature("a model that is split over workers", provides=provides, decides=FromBackend)


def probe(device: DeviceConfig) -> None:
    if not find_spec("ray"):
        raise ModelError("splitting a model needs an extra: pip install 'plancha[ray]'")


def load(model: LoadedModel, workload: Workload, neighbours: Neighbours) -> LoadedBackend:
    device = workload.device
    stages, ranks = device.pipeline_parallel_size, device.tensor_parallel_size
    # What cannot be split or run is refused here, before Ray takes its time to start.
    whole = CpuPlan(graph := record(model.network), workload.layout)
    parallel.check_splittable(graph)
    parallel.cut_stage(graph, 0, stages)
    parallel.shard(graph, 0, ranks)

    warn_of_gpu_options(device)
    logger.info("Starting %d workers on Ray", stages * ranks)
    connection.connect(device.ray_address)
    import ray

    from plancha.backends.cluster.backend import dismiss
    from plancha.backends.cluster.worker import Worker

    # They claim no CPUs from Ray, as each takes all of its node's.
    actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Worker)
    workers = {place: actor.remote() for place in itertools.product(range(stages), range(ranks))}
    close = partial(dismiss, list(workers.values()))
    try:
        return _start(workers, model, workload, neighbours, whole)._replace(close=close)
    except BaseException:
        close()
        raise


def _start(
    workers: dict[tuple[int, int], Any],
    model: LoadedModel,
    workload: Workload,
    neighbours: Neighbours,
    whole: CpuPlan,
) -> LoadedBackend:
    from plancha.backends.cluster.backend import ClusterBackend, collect

    device = workload.device
    stages, ranks = device.pipeline_parallel_size, device.tensor_parallel_size
    source = str(path.absolute()) if (path := user_path(model.source)).exists() else model.source
    calls = [
        each.survey.remote(source, model.config, workload, at, connection.displaced)
        for at, each in workers.items()
    ]
    surveys: dict[tuple[int, int], Survey] = dict(zip(workers, collect(calls), strict=True))

    nodes: dict[str, list[Survey]] = defaultdict(list)
    for survey in surveys.values():
        nodes[survey.node].append(survey)
    pages, context = min(_size(model, whole, each, workload, neighbours) for each in nodes.values())
    sets = [survey.instruction_sets for survey in surveys.values()]
    common = [each for each in sets[0] if all(each in others for others in sets)]
    instruction_set = choose_instruction_set(device.instruction_set, common)
    token = os.urandom(TOKEN_BYTES)
    collect(
        [
            worker.join.remote([surveys[stage, rank].address for rank in range(ranks)], token)
            for (stage, _), worker in workers.items()
        ]
    )
    calls = []
    for (stage, rank), survey in surveys.items():
        threads = device.threads or max(1, survey.threads // len(nodes[survey.node]))
        calls.append(workers[stage, rank].load.remote(pages, threads, instruction_set))
        logger.info(
            "Stage %d, rank %d on %s: %s of weights, up to %s of KV cache, %d threads",
            *(stage, rank, survey.address.host, format_bytes(survey.needs.weight_bytes)),
            *(format_bytes(pages * survey.needs.page_bytes), threads),
        )
    collect(calls)
    logger.info("Kernels: %s; context: %d tokens", instruction_set, context)

    grid = [[workers[stage, rank] for rank in range(ranks)] for stage in range(stages)]
    backend = ClusterBackend(grid, pages, whole)
    kv_bytes = pages * sum(each.needs.page_bytes for each in surveys.values() if _is_here(each))
    return LoadedBackend(
        backend, context, workload.step_tokens, kv_bytes, kv_bytes, failure=backend.failure
    )


def _size(
    model: LoadedModel,
    whole: CpuPlan,
    node: "list[Survey]",
    workload: Workload,
    neighbours: Neighbours,
) -> tuple[int, int]:
    needs = Needs(*map(sum, zip(*(survey.needs for survey in node), strict=True)))
    room = Room(node[0].memory, neighbours.reserved_bytes if _is_here(node[0]) else 0)
    return size_pool(model.network.max_positions, whole.kv.windows, needs, room, workload)


def _is_here(survey: "Survey") -> bool:
    return survey.hostname == socket.gethostname()
