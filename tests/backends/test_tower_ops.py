"""The ops by which images and sound come in, against PyTorch. The torch back end lacks them."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from plancha.backends.batch import (
    Batch,
    Chunk,
    LogitsRequest,
    Media,
    Memory,
    Sampling,
    Span,
    run_tower,
)
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.reference import ReferenceBackend
from plancha.backends.reference_sampler import sample_token
from plancha.graph.images import ImageInput, take_images
from plancha.graph.layers import CrossAttention
from plancha.graph.ops import record
from plancha.models.tower import Tower
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.conformance import Recipe, assert_close, floats, numbers
from tests.support.logits import open_model
from tests.support.models import random_tokens

OPS = {"attend_memory", "clamp", "given", "memorise", "report", "residual", "rotate"}
KINDS = ["reference", *INSTRUCTION_SETS]


def open_graph(graph, kind, decoder=None):
    if kind == "reference":
        backend = ReferenceBackend(graph, 40)
        backend.memories = decoder.memories if decoder else {}
        return backend
    return CpuBackend(
        CpuPlan(graph), pages=40, max_tokens=320, threads=2, instruction_set=kind, host=decoder
    )


@pytest.mark.parametrize("kind", KINDS)
def test_given_columns_are_clamped_and_rotated(kind):
    x, angles = numbers(9, 24), numbers(9, 6, seed=1)
    tower = Tower(
        9,
        lambda ops: ops.rotate(
            ops.clamp(ops.given(range(24)), (-0.5, 1)), ops.given(range(24, 36)), 12
        ),
    )
    rows = floats(torch.hstack([x, angles.cos(), angles.sin()]))
    pairs = torch.complex(*x.clamp(-0.5, 1).reshape(9, 2, 2, 6).unbind(2))
    turned = pairs * torch.polar(torch.ones_like(angles), angles)[:, None]
    assert_close(
        run_tower(open_graph(record(tower), kind), rows),
        torch.stack([turned.real, turned.imag], 2),
        1e-6,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_sequence_attends_to_the_whole_of_its_own_memory(kind):
    rule, queries = CrossAttention(2, 24, 0.2, 300), numbers(5, 48)

    def hear(ops):
        ops.memorise(keys := ops.given(range(48)), ops.given(range(48, 96)), rule)
        return keys

    decoder = open_graph(
        record(Recipe(lambda ops, x: ops.attend_memory(x, rule), (queries,))), kind
    )
    tower, chunks, expected = open_graph(record(Tower(300, hear)), kind, decoder), [], []
    for seed, pages in enumerate([range(10, 20), range(39, 29, -1)]):
        run_tower(
            tower, floats(both := numbers(300, 96, seed=seed)), memory := Memory(list(pages), 300)
        )
        chunks.append(Chunk([0] * 5, 0, [[seed]], media=Media(memory=memory)))
        heads = (x.reshape(len(x), 2, 24).transpose(0, 1) for x in (queries, *both.chunk(2, 1)))
        expected.append(functional.scaled_dot_product_attention(*heads, scale=0.2).transpose(0, 1))
    decoder.run(Batch(chunks, list(map(LogitsRequest, range(10)))))
    assert_close(decoder.logits[:10], torch.cat(expected), 1e-3)


@pytest.mark.parametrize("kind", INSTRUCTION_SETS)
def test_spans_and_shifts_match_the_reference(tiny_model, kind):
    rule = ImageInput(2, lambda frequency: frequency % 3, is_two_way=True)
    graph, logits = take_images(record(open_model(tiny_model)), rule), []
    spans = [Span(3, floats(numbers(9, 192))), Span(240, floats(numbers(40, 192)), True)]
    shifts = np.random.default_rng(0).integers(-9, 9, (300, 3), np.int32)
    chunk = Chunk(random_tokens(300), 0, [list(range(10))], media=Media(spans, shifts))
    for backend in (open_graph(graph, "reference"), open_graph(graph, kind)):
        backend.run(Batch([chunk], list(map(LogitsRequest, range(300)))))
        logits.append(backend.logits[:300])
    np.testing.assert_allclose(*logits, atol=5e-3)


def test_a_group_of_tokens_that_is_likelier_than_any_other_token_is_all_that_is_left(tiny_model):
    backend, outcomes = native(open_model(tiny_model)), set()
    for first in range(200, 300, 9):
        wanted = LogitsRequest(0, Sampling(), logprobs=0, grouped_from=first)
        chunk = Chunk([5], 0, [[0]])
        backend.run(Batch([chunk], [LogitsRequest(0)]))
        expected = sample_token(backend.logits[0].copy(), wanted, 1)
        [sample] = backend.run(Batch([chunk], [wanted]))
        assert (sample.token, sample.logprob) == (
            expected.token,
            pytest.approx(expected.logprob, abs=1e-5),
        )
        outcomes.add(sample.token >= first)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("media", "complaint"),
    [
        (
            Media([Span(1, np.zeros((2, 8), np.float32))], memory=Memory([0], 2)),
            "outside its chunk",
        ),
        (Media([Span(0, np.zeros((2, 7), np.float32))], memory=Memory([0], 2)), "wrong width"),
        (Media(), "no memory"),
        (Media(memory=Memory([0], 1)), "no place"),
        (Media(memory=Memory([0], 33)), "lacks pages"),
        (Media(memory=Memory([40], 2)), "no such page"),
        (Media(shifts=np.zeros((1, 3), np.int32)), "bad shape"),
    ],
)
def test_nothing_can_send_a_tower_out_of_bounds(media, complaint):
    def hear(ops):
        ops.memorise(x := ops.given(range(8)), x, CrossAttention(1, 8, 1, 2))
        return x

    with pytest.raises(ValueError, match=complaint):
        open_graph(record(Tower(2, hear)), INSTRUCTION_SETS[0]).run(
            Batch([Chunk([0, 0], 0, [[]], media=media)], [])
        )
