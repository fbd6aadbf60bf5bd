"""Sampling in NumPy: the definition that the native sampler is tested against."""

import numpy as np
from numpy.typing import NDArray

from plancha.backends.batch import BIAS, LogitsRequest, Sample, Sampling, unpack_counts
from plancha.weights.formats import Floats

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def sample_token(logits: Floats, request: LogitsRequest, position: int) -> Sample:
    if request.allowed:
        bits = np.unpackbits(np.frombuffer(request.allowed, np.uint8), bitorder="little")
        logits = np.where(bits[: len(logits)], logits, np.float32(-np.inf))
    if (first := request.grouped_from) and np.logaddexp.reduce(logits[first:]) > logits[
        :first
    ].max():
        logits = np.where(np.arange(len(logits)) < first, np.float32(-np.inf), logits)
    token = request.token
    if request.sampling:
        token = _choose(_adjust(logits, request, request.sampling), request.sampling, position)
    if token < 0 or request.logprobs is None:
        return Sample(token, 0.0, 0, [])
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    order = np.argsort(-logits, kind="stable")
    ranks = order.argsort() + 1
    top = [
        (int(each), float(logprobs[each]))
        for each in order[: request.logprobs]
        if logits[each] > -np.inf
    ]
    named = [(each, float(logprobs[each]), int(ranks[each])) for each in request.named]
    return Sample(token, float(logprobs[token]), int(ranks[token]), top, named)


def _adjust(raw: Floats, request: LogitsRequest, sampling: Sampling) -> Floats:
    logits = raw.copy()
    biases = np.frombuffer(sampling.logit_bias, BIAS)
    logits[biases["token"]] += biases["bias"]
    output, penalty = unpack_counts(request.output), sampling.repetition_penalty
    seen = list({*np.frombuffer(request.prompt, np.int32).tolist(), *output})
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = np.bincount(np.fromiter(output.elements(), np.intp), minlength=len(logits))
    logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if sampling.only:
        only = np.frombuffer(sampling.only, np.int32)
        logits[np.setdiff1d(np.arange(len(logits)), only)] = -np.inf
    logits[list(request.banned)] = -np.inf
    return logits


def _choose(logits: Floats, sampling: Sampling, position: int) -> int:
    if not np.isfinite(logits.max()):
        return -1
    if sampling.temperature == 0:
        return int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    kept = np.argsort(-weights, kind="stable")
    kept = kept[weights[kept] >= sampling.min_p][: sampling.top_k or None]
    before = np.cumsum(weights[kept]) - weights[kept]
    kept = kept[before < sampling.top_p * weights[kept].sum()]
    times = -np.log1p(-_uniform(sampling.seed, position, kept.astype(np.uint64)))
    return int(kept[np.argmax(weights[kept] / times)])


def _uniform(seed: int, position: int, tokens: NDArray[np.uint64]) -> NDArray[np.float64]:
    seeds, positions = np.array([[seed], [position]], np.uint64)
    stream = _mix(_mix(seeds + _GOLDEN) + positions * _GOLDEN)
    return ((_mix(stream + tokens * _GOLDEN) >> 12).astype(np.float64) + 0.5) * 2.0**-52


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
