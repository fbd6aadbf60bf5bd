"""The native sampler against the reference, and both against transformers' processors."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sampling, pack_biases, pack_tokens
from plancha.backends.reference_sampler import sample_token
from plancha.engine.penalties import TokenCounts
from plancha.weights.tensor import Tensor
from tests.support.backends import INSTRUCTION_SETS, native

VOCABULARY = 1003
PEAKED, FLAT, TIED, BROKEN = range(4)
LOGITS = np.zeros((VOCABULARY, VOCABULARY), np.float32)
LOGITS[:4] = np.random.default_rng(0).standard_normal((4, VOCABULARY)) * [[5], [0.5], [1], [1]]
LOGITS[TIED] = LOGITS[TIED].round()
LOGITS[BROKEN, 700] = np.nan


@dataclass
class Lookup:
    """The logits after token i are row i of LOGITS."""

    def forward(self, ops):
        return ops.select(ops.embed(Tensor.holding("logits", LOGITS)))


@cache
def sampler(instruction_set=INSTRUCTION_SETS[0], threads=2):
    backend = native(Lookup(), instruction_set, threads, max_tokens=4000)
    return lambda row, requests, position=1: backend.run(
        Batch([Chunk([row], position - 1, [[0]])], requests)
    )


ids = st.integers(0, VOCABULARY - 1)
requests = st.builds(
    LogitsRequest,
    row=st.just(0),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.01, 0.7, 1, 2]),
        top_k=st.sampled_from([0, 1, 5, 500]),
        top_p=st.sampled_from([1, 0.999, 0.9, 0.3, 1e-6]),
        min_p=st.sampled_from([0, 1e-4, 0.1, 1]),
        repetition_penalty=st.sampled_from([1, 0.5, 2]),
        frequency_penalty=st.sampled_from([0, -2, 0.5]),
        presence_penalty=st.sampled_from([0, -2, 1]),
        logit_bias=st.dictionaries(ids, st.sampled_from([-100.0, 3.0])).map(pack_biases),
        seed=st.integers(0, 2**64 - 1),
        only=st.sampled_from([(), (2, 2, 9, 500)]).map(pack_tokens),
    ),
    logprobs=st.none() | st.integers(0, 20) | st.sampled_from([32, 33, VOCABULARY]),
    allowed=st.sampled_from([b"", b"\x55" * 126, b"\x06" + bytes(125)]),
    banned=st.lists(st.integers(3, VOCABULARY - 1)),
    named=st.lists(ids, max_size=2),
    prompt=st.lists(ids).map(pack_tokens),
    output=st.lists(st.integers(0, 9)).map(TokenCounts().packed),
)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@given(row=st.sampled_from([PEAKED, FLAT, TIED]), request=requests, position=st.integers(1, 32))
def test_native_draws_are_the_references(instruction_set, row, request, position):
    [actual] = sampler(instruction_set)(row, [request], position)
    expected = sample_token(LOGITS[row], request, position)
    assert (actual.token, actual.rank) == (expected.token, expected.rank)
    assert actual.logprob == pytest.approx(expected.logprob, abs=1e-5)
    assert sum(actual.named, ()) == pytest.approx(sum(expected.named, ()), abs=1e-5)
    assert list(dict(actual.top)) == list(dict(expected.top))
    assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-5)


@given(
    row=st.sampled_from([PEAKED, TIED, BROKEN]), batch=st.lists(requests, min_size=2, max_size=4)
)
def test_rows_that_share_their_passes_draw_as_they_do_alone(row, batch):
    assert sampler(threads=5)(row, batch) == [sampler(threads=1)(row, [each])[0] for each in batch]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 6},
        {"temperature": 1.5, "top_p": 0.8},
        {"temperature": 2.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.7, "min_p": 0.02, "repetition_penalty": 1.3},
    ],
)
def test_frequencies_are_transformers_probabilities(settings):
    sampling, prompt = Sampling(**settings), np.argsort(-LOGITS[PEAKED])[:2].tolist()
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.MinPLogitsWarper(sampling.min_p),
        transformers.TopKLogitsWarper(sampling.top_k or VOCABULARY),
        transformers.TopPLogitsWarper(sampling.top_p),
    ]
    scores = transformers.LogitsProcessorList(processors)(
        torch.tensor([prompt]), torch.tensor(LOGITS[None, PEAKED])
    )
    expected = 4000 * scores.softmax(-1)[0].numpy()

    batch = [
        LogitsRequest(0, Sampling(**settings, seed=seed), prompt=pack_tokens(prompt))
        for seed in range(4000)
    ]
    counts = np.bincount([each.token for each in sampler()(PEAKED, batch)], minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_each_position_draws_afresh():
    request = LogitsRequest(0, Sampling(temperature=1, seed=7))
    assert len({sampler()(FLAT, [request], position)[0].token for position in range(1, 21)}) > 15


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("row", "asked"),
    [
        (BROKEN, LogitsRequest(0, Sampling())),
        (BROKEN, LogitsRequest(0, Sampling(temperature=1, top_p=0.5))),
        (BROKEN, LogitsRequest(0, token=3, logprobs=1)),
        (FLAT, LogitsRequest(0, Sampling(temperature=1), banned=range(VOCABULARY))),
    ],
)
def test_no_token_is_invented_when_there_is_none_to_choose(instruction_set, row, asked):
    assert sampler(instruction_set)(row, [asked])[0].token < 0
