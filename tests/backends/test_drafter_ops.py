"""The ops of trained drafters, against PyTorch. Only the CPU back end has them."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from plancha.backends.batch import Batch, Chunk, LogitsRequest
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.plan import CpuPlan
from plancha.graph.layers import AttentionState
from plancha.graph.ops import record
from tests.support.backends import INSTRUCTION_SETS
from tests.support.conformance import Recipe, assert_close, floats, numbers

OPS = {"convolve_chunk", "keep_row", "previous_row", "store"}
STATE = AttentionState(2, 24, 0.2, only_drafts=True, skips_first=True)
TOKENS = 300

pytestmark = pytest.mark.parametrize("kind", INSTRUCTION_SETS)


def open_plan(plan, kind, host=None):
    return CpuBackend(plan, pages=20, max_tokens=TOKENS, threads=2, instruction_set=kind, host=host)


def run(backend, *spans):
    """Each span of one sequence's positions is a chunk. Returns the first 48 columns."""
    chunks = [Chunk([0] * len(span), span.start, [range(19, 9, -1)]) for span in spans]
    backend.run(Batch(chunks, [LogitsRequest(row) for row in range(sum(map(len, spans)))]))
    return backend.logits[: sum(map(len, spans)), :48].copy()


def test_a_token_gets_the_row_that_the_one_before_it_kept(kind):
    def delay(ops, x):
        ops.store(x, x, STATE)
        ops.keep_row(x)
        return ops.previous_row(48)

    x = numbers(TOKENS, 48)
    backend = open_plan(CpuPlan(record(Recipe(delay, (x,)))), kind)
    actual = np.vstack([run(backend, span) for span in (range(64), range(64, 65), range(65, 300))])
    assert_close(actual, functional.pad(x, (0, 0, 1, -1)), 1e-4)


def test_a_drafter_attends_to_what_its_target_stored_but_for_the_first(kind):
    inputs = queries, keys, values = [numbers(TOKENS, 48, seed=seed) for seed in range(3)]

    def store(ops, queries, keys, values):
        ops.store(keys, values, STATE)
        return queries

    target = CpuPlan(record(Recipe(store, inputs)))
    own = CpuPlan(record(Recipe(lambda ops, *x: ops.attend(*x, STATE), inputs)), target=target)
    run(host := open_plan(target, kind), range(290))
    heads = (x[1:].reshape(-1, 2, 24).transpose(0, 1) for x in (queries, keys, values))
    expected = functional.scaled_dot_product_attention(*heads, is_causal=True, scale=0.2)
    actual = run(open_plan(own, kind, host), range(290, 300))
    assert_close(actual, expected.transpose(0, 1)[-10:], 2e-3)


def test_a_convolution_starts_afresh_in_each_chunk(kind):
    x, changes, weights = numbers(TOKENS, 48), numbers(TOKENS, 12, seed=1), numbers(3, 48, seed=2)

    def convolve(ops, x, changes):
        ops.store(x, x, STATE)
        return ops.convolve_chunk(x, changes, floats(weights))

    def expected(span):
        factors = weights + changes[span].reshape(-1, 3, 4).repeat_interleave(12, dim=2)
        return sum(factors[:, tap] * functional.pad(x[span], (0, 0, tap, -tap)) for tap in range(3))

    spans = range(7), range(7, 12)
    backend = open_plan(CpuPlan(record(Recipe(convolve, (x, changes)))), kind)
    assert_close(run(backend, *spans), torch.cat([expected(list(x)) for x in spans]), 1e-5)
