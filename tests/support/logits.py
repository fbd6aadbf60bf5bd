"""Seeing whole rows of logits, on any back end. Nothing here needs the native module."""

from itertools import cycle

import numpy as np

from plancha.backends.batch import Batch, Chunk, LogitsRequest, state_of, tables_of
from plancha.backends.reference import ReferenceBackend
from plancha.graph.layer_groups import layer_groups
from plancha.graph.ops import record
from plancha.models import build_model
from plancha.weights.checkpoint import open_checkpoint


def open_model(path, quantization=None):
    return build_model(open_checkpoint(str(path)), quantization)


def reference(model, pages=80):
    graph = record(model)
    return ReferenceBackend(graph, pages * len(layer_groups(graph)))


def all_logits(backend, tokens, chunk=256, retention=None, adapter=None):
    """The logits after each token, with the pages in reverse to show that their order is free.

    `chunk` is a size, or several that take turns.
    """
    groups, rows, start = len(backend.windows), [], 0
    tables = tables_of(range((backend.pages - backend.state_pages) // groups)[::-1], groups)
    sizes = cycle(np.atleast_1d(chunk).tolist())
    while piece := tokens[start : start + next(sizes)]:
        backend.run(
            Batch(
                [Chunk(piece, start, tables, adapter, retention, state_of(backend))],
                [LogitsRequest(row) for row in range(len(piece))],
            )
        )
        rows.append(backend.logits[: len(piece)].copy())
        start += len(piece)
    return np.concatenate(rows)


def answers(engine, jobs, arrivals=None, clients=()):
    """Each job's tokens and the logits behind them. Job i is added before step arrivals[i]."""
    requests = [engine.prepare(*job[:2], adapter=(*job, None)[2])[0] for job in jobs]
    for request, client in zip(requests, clients, strict=False):
        request.client = client
    pending = dict(zip(requests, arrivals or [0] * len(jobs), strict=False))
    rows = {request: [] for request in requests}
    step = 0
    while pending or engine.has_work:
        for request in [each for each in pending if pending[each] <= step]:
            del pending[request]
            engine.add(request)
        for row, output in enumerate(engine.step()):
            rows[output.request].append((output.sample, engine.backend.logits[row].tobytes()))
        step += 1
    return list(rows.values())
