"""Sampling on the device, as `reference_sampler` defines it. Only the results come to the host.

Weights are summed as integers, whose total is the same in any order, and so in any batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from plancha.backends.batch import BIAS, LogitsRequest, Sample, Sampling, unpack_counts

# Sorting takes tens of bytes for each logit, so draws are made this many at a time.
ROWS_AT_ONCE = 64

# A weight is at most 1, so a vocabulary of four million still sums within 63 bits.
_UNIT = 2.0**40
_SHARE_BITS = 24
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def sample_tokens(
    logits: torch.Tensor, requests: Sequence[LogitsRequest], positions: Sequence[int]
) -> list[Sample]:
    parts = [slice(at, at + ROWS_AT_ONCE) for at in range(0, len(requests), ROWS_AT_ONCE)]
    return [sample for at in parts for sample in _sample(logits[at], requests[at], positions[at])]


def _sample(
    logits: torch.Tensor, requests: Sequence[LogitsRequest], positions: Sequence[int]
) -> list[Sample]:
    if any(request.allowed for request in requests):
        logits = logits.masked_fill(_forbidden(requests, logits), -torch.inf)
    tokens = _choose(_adjusted(logits, requests), requests, positions)
    results = [Sample(token, 0.0, 0, []) for token in tokens]
    if rows := [
        at
        for at, request in enumerate(requests)
        if request.logprobs is not None and tokens[at] >= 0
    ]:
        scored = _score(logits[rows], [requests[at] for at in rows], [tokens[at] for at in rows])
        for at, sample in zip(rows, scored, strict=True):
            results[at] = sample
    return results


def _forbidden(requests: Sequence[LogitsRequest], logits: torch.Tensor) -> torch.Tensor:
    size = -(-logits.shape[1] // 8)
    masks = bytearray().join(request.allowed[:size] or b"\xff" * size for request in requests)
    bits = torch.frombuffer(masks, dtype=torch.uint8).view(-1, size, 1).to(logits.device)
    places = _put(1 << np.arange(8), np.uint8, logits)
    return (bits & places).flatten(1)[:, : logits.shape[1]] == 0


def _adjusted(raw: torch.Tensor, requests: Sequence[LogitsRequest]) -> torch.Tensor:
    # The rows that share each packed list.
    biased: dict[bytes, list[int]] = defaultdict(list)
    limited: dict[bytes, list[int]] = defaultdict(list)
    # Each of these maps a place among all the logits to a number.
    factors: dict[int, float] = {}
    fines: dict[int, float] = {}
    banned: dict[int, float] = {}
    for row, request in enumerate(requests):
        if not (rule := request.sampling):
            continue
        first, output = row * raw.shape[1], unpack_counts(request.output)
        if rule.logit_bias:
            biased[rule.logit_bias].append(row)
        if rule.only:
            limited[rule.only].append(row)
        if rule.repetition_penalty != 1:
            seen = {*np.frombuffer(request.prompt, np.int32).tolist(), *output}
            factors |= {first + token: rule.repetition_penalty for token in seen}
        if rule.frequency_penalty or rule.presence_penalty:
            fines |= {
                first + token: rule.frequency_penalty * count + rule.presence_penalty
                for token, count in output.items()
            }
        banned |= {first + token: -torch.inf for token in request.banned}

    logits = raw.clone() if biased or limited or factors or fines or banned else raw
    for packed, rows in biased.items():
        biases, dense = np.frombuffer(packed, BIAS), np.zeros(raw.shape[1])
        dense[biases["token"]] = biases["bias"]
        logits[rows] += _put(dense, np.float32, raw)
    edits: list[tuple[dict[int, float], Any]] = [
        (factors, lambda x, factor: torch.where(x > 0, x / factor, x * factor)),
        (fines, torch.sub),
        (banned, lambda _, lowest: lowest),
    ]
    for numbers, edit in edits:
        if numbers:
            flat, places = logits.view(-1), _put([*numbers], np.int64, raw)
            flat[places] = edit(flat[places], _put([*numbers.values()], np.float32, raw))
    for packed, rows in limited.items():
        is_other = np.isin(np.arange(raw.shape[1]), np.frombuffer(packed, np.int32), invert=True)
        logits[rows] = logits[rows].masked_fill(_put(is_other, np.bool_, raw), -torch.inf)
    return logits


def _choose(
    logits: torch.Tensor, requests: Sequence[LogitsRequest], positions: Sequence[int]
) -> list[int]:
    tops, tokens = logits.max(1)
    rules = {
        at: d.sampling for at, d in enumerate(requests) if d.sampling and d.sampling.temperature
    }
    if rows := [*rules]:
        gaps = (logits - tops[:, None])[rows]
        tokens[rows] = _race(gaps, [*rules.values()], [positions[at] for at in rows])
    chosen = torch.where(tops.abs() < torch.inf, tokens, -1).tolist()
    return [
        token if request.sampling or token < 0 else request.token
        for token, request in zip(chosen, requests, strict=True)
    ]


def _race(gaps: torch.Tensor, rules: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
    vocabulary = gaps.shape[1]
    settings = [(rule.temperature, rule.min_p) for rule in rules]
    temperatures, least = _put(settings, np.float32, gaps).split(1, 1)
    weights = (gaps / temperatures).exp()
    is_kept = weights >= least
    if rows := [at for at, rule in enumerate(rules) if rule.top_k or rule.top_p < 1]:
        is_kept[rows] = _leading(weights[rows], is_kept[rows], [rules[at] for at in rows])

    seeds = torch.from_numpy(np.array([rule.seed for rule in rules], np.uint64).view(np.int64))
    streams = _mix(_mix(seeds + _GOLDEN) + torch.tensor(positions) * _GOLDEN).to(gaps.device)
    bits = _mix(streams[:, None] + torch.arange(vocabulary, device=gaps.device) * _GOLDEN)
    uniform = ((_shifted(bits, 12).float() + 0.5) * 2.0**-52).clamp(max=1 - 2.0**-24)
    return torch.where(is_kept, weights / -(-uniform).log1p(), -1.0).argmax(1)


def _leading(
    weights: torch.Tensor, is_kept: torch.Tensor, rules: Sequence[Sampling]
) -> torch.Tensor:
    """Which of the kept tokens top-k and top-p leave."""
    vocabulary = weights.shape[1]
    settings = [(rule.top_k or vocabulary, round(rule.top_p * 2**_SHARE_BITS)) for rule in rules]
    most, shares = _put(settings, np.int64, weights).split(1, 1)
    ordered, order = (weights * is_kept).sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(vocabulary, device=weights.device)
    units = (ordered * _UNIT).long() * (ranks < most)
    running = units.cumsum(1)
    total = running[:, -1:]
    high, low = total >> _SHARE_BITS, total & 2**_SHARE_BITS - 1
    is_leading = running - units < (high * shares + (low * shares >> _SHARE_BITS)).clamp(min=1)
    return torch.zeros_like(is_kept).scatter(1, order, is_leading & (ranks < most)) & is_kept


def _score(
    logits: torch.Tensor, requests: Sequence[LogitsRequest], tokens: Sequence[int]
) -> list[Sample]:
    ordered, order = logits.sort(dim=1, descending=True, stable=True)
    counting = torch.arange(1, logits.shape[1] + 1, device=logits.device).expand_as(order)
    ranks = torch.empty_like(order).scatter(1, order, counting)
    totals = ((ordered - ordered[:, :1]).exp() * _UNIT).long().sum(1)

    width = max(len(request.named) for request in requests)
    named = [
        [token, *request.named, *[0] * (width - len(request.named))]
        for token, request in zip(tokens, requests, strict=True)
    ]
    likeliest = order[:, : max(1, *(request.logprobs or 0 for request in requests))]
    wanted = torch.cat([_put(named, np.int64, logits), likeliest], 1)
    values = logits.gather(1, wanted).cpu().numpy().astype(np.float64)
    logprobs = values - values[:, 1 + width, None] - np.log(totals.cpu().numpy() / _UNIT)[:, None]
    columns = wanted.tolist(), logprobs.tolist(), ranks.gather(1, wanted).tolist()
    results = []
    for request, *own in zip(requests, *columns, strict=True):
        first, *rest = zip(*own, strict=True)
        top = [each[:2] for each in rest[width:][: request.logprobs] if each[1] > -np.inf]
        results.append(Sample(first[0], first[1], first[2], top, rest[: len(request.named)]))
    return results


def _put(values: Any, dtype: type[np.generic], beside: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype)).to(beside.device)


def _mix(bits: torch.Tensor) -> torch.Tensor:
    for shift, factor in _MIXING:
        bits = (bits ^ _shifted(bits, shift)) * factor
    return bits


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    """As if they were unsigned."""
    return bits >> places & (1 << 64 - places) - 1
