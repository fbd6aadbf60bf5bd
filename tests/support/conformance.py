"""Every op, against PyTorch's own functions in float64. Each case takes a `Subject`.

Inputs are exact in every type, so that a back end's error is all its own.
"""

import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from plancha.backends.batch import (
    Batch,
    Chunk,
    LogitsRequest,
    LowRank,
    Sampling,
    pack_biases,
    pack_tokens,
)
from plancha.backends.calibration import CENTROIDS, Calibration
from plancha.backends.kv_layout import KV_FORMATS, KvLayout
from plancha.backends.reference_sampler import sample_token
from plancha.engine.penalties import TokenCounts
from plancha.graph.layers import (
    GELU,
    GELU_TANH,
    RELU,
    RELU_SQUARED,
    SILU,
    Activation,
    AttentionState,
    Bidirectional,
    Convolution,
    Experts,
    Index,
    Linear,
    NgramHash,
    Norm,
    Recurrence,
    Rope,
    Routing,
)
from plancha.kv.retention import PrefixSliding
from plancha.tuning.check.weights import sound_blocks
from plancha.weights.formats import BF16, FORMATS
from plancha.weights.tensor import Tensor
from tests.support.kv_statement import Layers
from tests.support.logits import all_logits

ROWS = 70
PIECES = (1, 15, 54)
CLAMPED = Activation(1.702, limit=1.5, shift=1)
ACTIVATIONS = {
    SILU: functional.silu,
    GELU_TANH: partial(functional.gelu, approximate="tanh"),
    CLAMPED: lambda x: functional.silu(1.702 * x.clamp(max=1.5)) / 1.702,
}

CASES = {}
SERVING_CASES = {}  # for what the reference lacks
ENCODER_CASES = {}  # for what the torch back end lacks


def case(variants=None, into=CASES):
    def register(function):
        for name, arguments in (variants or {"": {}}).items():
            into[f"{function.__name__} {name}".strip()] = partial(function, **arguments)
        return function

    return register


@dataclass
class Recipe:
    """A model of a few ops. Each input gives a token the row at its position."""

    compute: object
    inputs: tuple

    def __post_init__(self):
        self.tables, self.vocab_size = [held(x.flatten(1)) for x in self.inputs], 0

    def forward(self, ops):
        return ops.select(self.compute(ops, *map(ops.embed_positions, self.tables)))


def numbers(*shape, seed=0, size=1.0):
    codes = np.random.default_rng([seed, *shape]).normal(0, 32, shape).round().clip(-127, 127)
    return torch.from_numpy(codes / 32 * size)


def activations(columns, seed=0):
    """They lose nothing as int8 either, as every group holds the largest."""
    x = numbers(ROWS, columns, seed=seed)
    x[:, ::16], x[:, 2::16] = 127 / 32, -127 / 32
    return x


def floats(values):
    return values.float().numpy()


def held(values):
    return Tensor.holding("values", floats(values))


def matrix(rows, columns, name="F32", seed=0):
    form, values = FORMATS[name], numbers(rows, columns, seed=seed, size=1 / 8).float()
    if form.is_quantised:
        shape = rows, form.row_blocks(columns)
        blocks = np.random.default_rng(seed).choice(sound_blocks(name), shape)
    elif form is BF16:
        blocks = values.bfloat16().view(torch.uint16).numpy()
    else:
        blocks = values.numpy().astype(form.block)
    return Tensor(name, (rows, columns), form, lambda start, stop: blocks[start:stop])


def layer(rows, columns, name="F32", seed=0, biased=True):
    bias = held(numbers(rows, seed=seed)) if biased else None
    return Linear(matrix(rows, columns, name, seed), bias)


def doubles(tensor):
    return tensor and torch.from_numpy(tensor.values()).double()


def apply(linear, x):
    order = linear.weight.column_order
    x = x if order is None else x[:, order]
    return functional.linear(x, doubles(linear.weight), doubles(linear.bias))


def assert_close(actual, expected, error):
    expected = np.asarray(expected).reshape(actual.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=error * np.abs(expected).max())


def check(subject, compute, inputs, expected, error=None, layout=None, pieces=PIECES, **options):
    backend = subject.open(Recipe(compute, inputs), pages=12, layout=layout)
    if updates := options.pop("updates", None):
        options["adapter"] = backend.prepare_adapter(updates)
    tokens = [0] * len(inputs[0])
    actual = all_logits(backend, tokens, pieces, **options)
    assert_close(actual, expected, error or subject.error)
    if subject.serves:
        assert all_logits(backend, tokens, **options).tobytes() == actual.tobytes()


@case({name: {"name": name} for name in FORMATS})
def embed(subject, name):
    width = max(160, 2 * FORMATS[name].block_columns)
    table, tokens = matrix(width, width, name), [*range(width - 1, 0, -width // 20)]
    backend = subject.open(Recipe(lambda ops: ops.embed(table, 1.7), ()), pages=1)
    assert_close(all_logits(backend, tokens), doubles(table)[tokens] * 1.7, subject.error)


@case()
def embed_ngrams(subject):
    table, tokens, separator = matrix(70, 24), [5, 9, 2, 7, 2, 2, 40, 47, 3, 0, 8], 2
    hashing = NgramHash((10**16 + 1, 7**19, 3**35), ((2, 31, 0), (3, 37, 31)), separator)
    history, expected = [separator] * 2, []
    for token in tokens:
        a, b, c = (x * y for x, y in zip([token, *history], hashing.multipliers, strict=True))
        expected.append(doubles(table)[[(a ^ b) % 31, 31 + (a ^ b ^ c) % 37]])
        history = [token, separator if token == separator else history[0]]
    backend = subject.open(Recipe(lambda ops: ops.embed_ngrams(table, hashing), ()), pages=4)
    assert_close(all_logits(backend, tokens, (1, 4)), torch.stack(expected), subject.error)


@case()
def repeat_and_signed_root(subject):
    x = numbers(ROWS, 50)
    expected = (x.sign() * x.abs().clamp(0.1).sqrt()).repeat(1, 3)
    check(subject, lambda ops, x: ops.signed_root(ops.repeat(x, 3), 0.1), (x,), expected)


@case()
def embed_positions_and_add(subject):
    x, y = numbers(ROWS, 50), numbers(ROWS, 50, seed=1)
    check(subject, lambda ops, x, y: ops.add(x, y), (x, y), x + y)


@case(
    {
        "rms": {"width": 200},
        "of each head": {"width": 40},
        "layer": {"width": 200, "biased": True},
    }
)
def norm(subject, width, biased=False):
    x, weight, bias = numbers(ROWS, 200) + 0.5, numbers(width), numbers(width, seed=1)
    runs = x.view(-1, width)
    expected = functional.rms_norm(runs, [width], weight, 0.1)
    if biased:
        expected = functional.layer_norm(runs, [width], weight, bias, 0.1)
    settings = Norm(held(weight), 0.1, held(bias) if biased else None)
    check(subject, lambda ops, x: ops.norm(x, settings), (x,), expected)


@case({name: {"name": name} for name in FORMATS})
def linear(subject, name):
    """It is wide enough to be summed in parts, of which the last is short."""
    block = FORMATS[name].block_columns
    x = activations(512 if block == 256 else 301 if block == 1 else 288)
    weights = layer(77, x.shape[1], name)
    check(subject, lambda ops, x: ops.linear(x, weights), (x,), apply(weights, x))


@case({"whole": {"columns": 64}, "in parts": {"columns": 320}})
def linear_added_to(subject, columns):
    x, y, weights = activations(columns), numbers(ROWS, 48), layer(48, columns, biased=False)
    check(subject, lambda ops, x, y: ops.linear(x, weights, y), (x, y), apply(weights, x) + y)


@case({f"output {at}": {"wanted": at} for at in range(4)})
def linear_beside_others(subject, wanted):
    """The first two are alike. Then come another format, and another order of columns."""
    order = np.random.default_rng(0).permutation(96).astype(np.int32)
    layers = [layer(40, 96, biased=False), layer(24, 96), layer(8, 96, "Q8_0")]
    layers.append(Linear(replace(matrix(16, 96), column_order=order)))
    x = activations(96)
    compute = lambda ops, x: [ops.linear(x, each) for each in layers][wanted]  # noqa: E731
    check(subject, compute, (x,), apply(layers[wanted], x))


@case({"gelu": {"activation": GELU_TANH}, "silu": {"activation": SILU}})
def activated(subject, activation):
    x, weights = activations(64), layer(48, 64)
    expected = ACTIVATIONS[activation](apply(weights, x))
    check(subject, lambda ops, x: ops.activated(x, weights, activation), (x,), expected)


def gating(x, gate, up, activation):
    ups = apply(up, x).clamp(-activation.limit, activation.limit) + activation.shift
    return ACTIVATIONS[activation](apply(gate, x)) * ups


@case({"silu": {"activation": SILU}, "clamped": {"activation": CLAMPED, "columns": 320}})
def gated(subject, activation, columns=64):
    x, gate, up = activations(columns), layer(48, columns), layer(48, columns, seed=1)
    expected = gating(x, gate, up, activation)
    check(subject, lambda ops, x: ops.gated(x, gate, up, activation), (x,), expected)


@case(
    {
        "normalised": {"chosen": 3, "normalise": True, "activation": CLAMPED, "name": "MXFP4"},
        "over all": {"chosen": 2, "normalise": False, "activation": SILU, "name": "BF16"},
    }
)
def experts(subject, chosen, normalise, activation, name):
    """The router copies five inputs, among which there are ties."""
    x, y = activations(64), numbers(ROWS, 64, seed=1)
    x[:, 3:8] = (x[:, 3:8] * 2).round().clamp(-7, 7) / 2
    gates, ups = ([layer(40, 64, name, seed + at) for at in range(5)] for seed in (0, 5))
    downs = [layer(64, 40, "BF16", at, biased=normalise) for at in range(5)]
    router = Linear(held(torch.eye(64)[3:8]))
    scores, ranking = x[:, 3:8].sort(descending=True, stable=True)
    shares = (scores[:, :chosen] if normalise else scores).softmax(1)[:, :chosen, None]
    each = [
        apply(d, gating(x, g, u, activation)) for g, u, d in zip(gates, ups, downs, strict=True)
    ]
    taken = torch.stack(each, 1).take_along_dim(ranking[:, :chosen, None], 1)
    mixture = Experts(router, gates, ups, downs, activation, Routing(chosen, normalise))
    check(
        subject, lambda ops, x, y: ops.experts(x, mixture, y), (x, y), y + (shares * taken).sum(1)
    )


@case({"in groups": {"groups": 4}, "without gates": {"has_gates": False}})
def experts_by_sigmoids(subject, groups=1, has_gates=True):
    """The router has an input of its own, and there is nothing to add to."""
    x, scores, bias = activations(64), numbers(ROWS, 8, seed=1), numbers(8, size=0.13)
    scales, activation = numbers(8, seed=2).abs() + 0.5, SILU if has_gates else RELU_SQUARED
    gates, ups = ([layer(40, 64, seed=seed + at) for at in range(8)] for seed in (0, 8))
    downs, keys = [layer(64, 40, seed=at) for at in range(8)], scores.sigmoid() + bias
    merits = keys.view(ROWS, groups, -1).topk(2).values.sum(2)
    is_kept = (merits >= merits.topk(min(2, groups)).values[:, -1:]).repeat_interleave(
        8 // groups, 1
    )
    ranking = keys.masked_fill(~is_kept, -torch.inf).topk(3).indices
    shares = functional.normalize(scores.sigmoid().gather(1, ranking), p=1) * scales[ranking]
    hidden = [
        gating(x, g, u, SILU) if has_gates else apply(u, x).relu().square()
        for g, u in zip(gates, ups, strict=True)
    ]
    taken = torch.stack(list(map(apply, downs, hidden)), 1).take_along_dim(ranking[..., None], 1)
    routing = Routing(3, True, True, 0, groups, min(2, groups), floats(bias), floats(scales))
    mixture = Experts(
        Linear(held(torch.eye(8))), gates * has_gates, ups, downs, activation, routing
    )
    expected = (shares[..., None] * taken).sum(1)
    check(subject, lambda ops, x, y: ops.experts(x, mixture, routed_by=y), (x, scores), expected)


@case({f"{gates} gates": {"gates": gates} for gates in (1, 5, 70)})
def multiply(subject, gates):
    x, gate = numbers(ROWS, 70), numbers(ROWS, gates, seed=1)
    spread = gate.repeat_interleave(70 // gates, 1)
    check(subject, lambda ops, x, gate: ops.multiply(x, gate), (x, gate), x * spread)
    check(subject, lambda ops, *x: ops.multiply(*x, sigmoid=True), (x, gate), x * spread.sigmoid())


@case()
def scale_and_cap(subject):
    x = numbers(ROWS, 70)
    check(subject, lambda ops, x: ops.cap(ops.scale(x, 4), 5), (x,), (x * 4 / 5).tanh() * 5)


@case()
def columns_and_join(subject):
    x, y = numbers(ROWS, 70), numbers(ROWS, 12, seed=1)
    expected = torch.cat([x[:, 9:42].view(ROWS, 3, -1), y.view(ROWS, 3, -1)], 2)
    check(subject, lambda ops, x, y: ops.join(ops.columns(x, range(9, 42)), y, 3), (x, y), expected)


@case()
def norm_in_groups(subject):
    x, weight = numbers(ROWS, 120), numbers(60, seed=1)
    expected = functional.rms_norm(x.view(ROWS, -1, 20), [20], eps=1e-5).view(ROWS, 2, 60) * weight
    check(subject, lambda ops, x: ops.norm(x, Norm(held(weight), 1e-5, groups=3)), (x,), expected)


@case({name: {"name": name} for name in ("BF16", "Q4_0")})
def linear_by_head(subject, name):
    x, weights = activations(3 * 80), [matrix(40, 64, name, seed) for seed in range(3)]
    heads = zip(x.chunk(3, 1), weights, strict=True)
    expected = torch.hstack([apply(Linear(weight), head[:, 16:]) for head, weight in heads])
    check(subject, lambda ops, x: ops.linear_by_head(x, weights), (x,), expected)


@case({"2 taps": {"taps": 2}, "7 taps and SiLU": {"taps": 7, "has_silu": True}})
def convolve(subject, taps, has_silu=False):
    x, weights, bias = numbers(ROWS, 300), numbers(300, taps, seed=1), numbers(300, seed=2)
    y = functional.conv1d(x.T, weights[:, None], bias, padding=taps - 1, groups=300).T[:ROWS]
    layer = Convolution(floats(weights), floats(bias), has_silu)
    check(
        subject, lambda ops, x: ops.convolve(x, layer), (x,), functional.silu(y) if has_silu else y
    )


@case(
    {
        "as Mamba": {"is_delta": False},
        "by the delta rule": {"is_delta": True},
        "with alternating keys": {"is_delta": True, "alternate": True},
    }
)
def recur(subject, is_delta, alternate=False):
    """In the parallel form, which has nothing in common with a state that is kept."""
    queries, keys = (numbers(ROWS, 2, 24, seed=seed) for seed in (0, 1))
    values, steps, strengths = numbers(ROWS, 6, 40), numbers(ROWS, 6), numbers(ROWS, 6, seed=1)
    biases, rates, skips = numbers(6), -(4.0 ** -torch.arange(6.0)).double(), numbers(6, seed=1)
    parts = (queries, keys, values) if is_delta else (values, keys, queries)
    x, heads = torch.hstack([each.flatten(1) for each in parts]), torch.arange(6)
    q, k = (
        each[:, heads % 2 if alternate else heads // 3].transpose(0, 1) for each in (queries, keys)
    )
    step, v = functional.softplus(steps + biases).T[..., None], values.transpose(0, 1)
    decayed = (step * rates[:, None, None]).cumsum(1)
    decays = (decayed - decayed.mT).tril().exp().tril()
    if is_delta:
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        q, strength = q / 24**0.5, strengths.sigmoid().T[..., None]
        overlaps = (strength * decays * (k @ k.mT)).tril(-1) + torch.eye(ROWS)
        changes = torch.linalg.solve(overlaps, strength * v)
    else:
        changes = step * v
    expected = ((decays * (q @ k.mT)) @ changes).transpose(0, 1) + skips[:, None] * values
    rule = Recurrence(2, 24, 40, *map(floats, (biases, rates, skips)), alternate)

    def compute(ops, x, steps, strengths):
        return ops.recur(x, steps, rule, strengths if is_delta else None)

    check(subject, compute, (x, steps, strengths), expected)


@case()
def experts_spoil_no_neighbour(subject):
    """A token whose numbers have overflowed gets no next token, and the others go on."""
    x, layers = activations(64)[:9], [layer(64, 64, seed=at) for at in range(3)]
    mixture = Experts(layer(3, 64), layers, layers, layers, SILU, Routing(2, normalise=True))
    logits_requests = [
        LogitsRequest(row, Sampling(row % 2, top_p=0.9), logprobs=1) for row in range(len(x))
    ]

    def sample():
        backend = subject.open(Recipe(lambda ops, x: ops.experts(x, mixture, x), (x,)), pages=1)
        with np.errstate(all="ignore"):
            return backend.run(Batch([Chunk([0] * len(x), 0, [[0]])], logits_requests))

    sound = sample()
    x[7:, 5] = torch.nan
    *others, odd, even = sample()
    assert odd.token < 0 and even.token < 0
    assert [each.token for each in others] == [each.token for each in sound[:7]]


def turned(x, rope):
    """`x` is [token, head, dim]."""
    pairs, positions = len(rope.frequencies), torch.arange(len(x))[:, None, None]
    angles = (positions * torch.from_numpy(rope.frequencies)).double()
    planes = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs])
    planes = planes * torch.polar(torch.full_like(angles, rope.magnitude), angles)
    return torch.cat([planes.real, planes.imag, x[..., 2 * pairs :]], -1)


def rope_of(dim, pairs):
    return Rope(dim, (0.7 ** np.arange(pairs)).astype(np.float32), 1.1)


@case({"whole": {"pairs": 12}, "partial": {"pairs": 9}})
def rope(subject, pairs):
    x, settings = numbers(ROWS, 3, 24), rope_of(24, pairs)
    check(subject, lambda ops, x: ops.rope(x, settings), (x,), turned(x, settings))


def attention(queries, keys, values, state, unchosen=False):
    """A sink is one more key, of zeros, whose score comes from the mask."""
    ages = torch.arange(len(keys))[-len(queries) :, None] - torch.arange(len(keys))
    mask = torch.where((ages >= 0) & (ages < (state.window or len(keys))), 0.0, -torch.inf)
    mask = mask.masked_fill(torch.as_tensor(unchosen), -torch.inf)
    sinks = doubles(state.sinks) if state.sinks else torch.full(queries.shape[1:2], -torch.inf)
    mask = functional.pad(mask.double(), (0, 1)).repeat(len(sinks), 1, 1)
    mask[..., -1] = sinks[:, None]
    keys, values = (functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (keys, values))
    inputs = (x.transpose(0, 1) for x in (queries, keys, values))
    mixed = functional.scaled_dot_product_attention(
        *inputs, mask, scale=state.scale, enable_gqa=True
    )
    return mixed.transpose(0, 1)


def heads_of(tokens, heads, kv_heads, dim):
    counts = heads, kv_heads, kv_heads
    return tuple(numbers(tokens, count, dim, seed=seed) for seed, count in enumerate(counts))


@case(
    {
        "grouped": {"shape": (270, 6, 2, 64)},
        "with a window and sinks": {"shape": (340, 2, 2, 40), "window": 41, "has_sinks": True},
        "of wide heads": {"shape": (70, 2, 1, 256)},
        "of many heads": {"shape": (3, 71, 1, 6)},
    }
)
def attend(subject, shape, window=None, has_sinks=False):
    sinks = held(numbers(shape[1]) + 2) if has_sinks else None
    inputs, state = heads_of(*shape), AttentionState(*shape[2:], shape[3] ** -0.5, window, sinks)
    expected = attention(*inputs, state)
    compute = lambda ops, *inputs: ops.attend(*inputs, state)  # noqa: E731
    check(subject, compute, inputs, expected, subject.attention_error, pieces=(1, 200, 54, 3))


@case({"whole": {"dim": 128, "pairs": 64}, "partial": {"dim": 40, "pairs": 15}})
def attend_after_norm_and_rope(subject, dim, pairs):
    inputs, state = heads_of(ROWS, 4, 1, dim), AttentionState(1, dim, dim**-0.5)
    weights, turns = [numbers(dim, seed=seed) for seed in range(2)], rope_of(dim, pairs)
    norms = [Norm(held(weight), 0.1) for weight in weights]

    def compute(ops, *inputs):
        queries, keys = (ops.rope(x, turns) for x in map(ops.norm, inputs, norms))
        return ops.attend(queries, keys, inputs[2], state)

    queries, keys = (
        turned(functional.rms_norm(x, [dim], weight, 0.1), turns)
        for x, weight in zip(inputs, weights, strict=False)
    )
    expected = attention(queries, keys, inputs[2], state)
    check(subject, compute, inputs, expected, subject.attention_error)


@case()
def attend_in_a_mixed_batch_and_select(subject):
    """One decodes, one starts, and one goes on from shared pages and a copy of a partial one."""
    inputs, state = heads_of(290, 2, 1, 32), AttentionState(1, 32, 0.2)
    backend = subject.open(Recipe(lambda ops, *x: ops.attend(*x, state), inputs), pages=14)
    first = [9, 3, 1, 7, 5, 0, 2, 4, 6]
    backend.run(Batch([Chunk([0] * 256, 0, [first])], []))
    backend.run(Batch([Chunk([0] * 14, 256, [first])], []))
    chunks = [
        Chunk([0], 270, [first]),
        Chunk([0] * 40, 0, [[11, 10]]),
        Chunk([0] * 25, 265, [[*first[:-1], 13, 12]]),
    ]
    rows = [0, 1, 40, 40, 41, 65]
    backend.run(Batch(chunks, [LogitsRequest(row) for row in rows], [(first[-1], 13)]))
    expected = attention(*inputs, state)[[270, 0, 39, 39, 265, 289]]
    assert_close(backend.logits[: len(rows)], expected, subject.attention_error)


@case({f"heads of {dim}": {"dim": dim} for dim in (32, 576)})
def attend_again(subject, dim):
    (queries, *stored), state = heads_of(300, 2, 1, dim), AttentionState(1, dim, dim**-0.5, 100)
    others = queries.flip(2)

    def compute(ops, queries, others, keys, values):
        return ops.add(ops.attend(queries, keys, values, state), ops.attend_again(others, state))

    expected = attention(queries, *stored, state) + attention(others, *stored, state)
    check(subject, compute, (queries, others, *stored), expected, subject.attention_error)


@case(
    {
        "among many": {"heads": 3, "count": 9},
        "with ties": {"heads": 1, "count": 40},
        "of one": {"heads": 2, "count": 1},
    }
)
def choose_keys(subject, heads, count):
    """The scores are exact in floats. With one head, half of them are zero."""
    inputs, index = heads_of(290, 2, 1, 32), Index(6, 4, count)
    queries, keys = numbers(290, heads, 6, seed=4), numbers(290, 6, seed=5)
    scores, unchosen = (queries @ keys[3::4].T).relu().sum(1), torch.zeros(290, 290, dtype=bool)
    for token, own in enumerate(scores.tolist()):
        for group in sorted(range((token + 1) // 4), key=lambda at: -own[at])[count:]:
            unchosen[token, 4 * group : 4 * group + 4] = True
    state = AttentionState(1, 32, 0.2, index=index)

    def compute(ops, queries, keys, *inputs):
        ops.choose_keys(queries, keys, index)
        return ops.attend(*inputs, state)

    expected = attention(*inputs, state, unchosen)
    check(
        subject,
        compute,
        (queries, keys, *inputs),
        expected,
        subject.attention_error,
        pieces=(1, 200, 54, 3),
    )


@case()
def attend_in_layer_groups(subject):
    """The sliding layers' passed pages are freed, and then filled with NaNs by another sequence."""
    inputs = heads_of(300, 2, 1, 32)
    states = [AttentionState(1, 32, 0.2, window) for window in (40, None, 40)]
    layers = [[x.roll(layer, 2) for x in inputs] for layer in range(3)]
    expected = sum(attention(*each, state) for each, state in zip(layers, states, strict=True))
    spoilt = [torch.cat([x, torch.full_like(x, torch.nan)]) for each in layers for x in each]

    def compute(ops, *x):
        first, second, third = (ops.attend(*x[3 * at : 3 * at + 3], states[at]) for at in range(3))
        return ops.add(ops.add(first, second), third)

    backend = subject.open(Recipe(compute, spoilt), pages=11)
    assert backend.windows == [None, 40, 40]
    tables = [[*range(22, 32)], [*range(0, 20, 2)], [*range(1, 20, 2)]]
    backend.run(Batch([Chunk([0] * 230, 0, tables)], []))
    for table in tables[1:]:
        for page in table[:5]:
            with np.errstate(all="ignore"):
                backend.run(Batch([Chunk([0] * 32, 320, [[page] * 11] * 3)], []))
        table[:5] = [-1] * 5
    backend.run(Batch([], [], [(0, backend.pages - 1)]))
    backend.run(Batch([Chunk([0] * 70, 230, tables)], [LogitsRequest(row) for row in range(70)]))
    assert_close(backend.logits[:70], expected[230:], subject.attention_error)


@case()
def attend_far(subject):
    """On the way there, each token needs to see only itself and the first."""
    inputs, state = heads_of(4400, 1, 1, 16), AttentionState(1, 16, 0.8)
    backend = subject.open(Recipe(lambda ops, *x: ops.attend(*x, state), inputs), pages=140)
    pages, hurry = list(range(140)), PrefixSliding(1, recent=1)
    for start in range(0, 4390, 256):
        backend.run(Batch([Chunk([0] * min(256, 4390 - start), start, [pages], None, hurry)], []))
    backend.run(Batch([Chunk([0] * 10, 4390, [pages])], [LogitsRequest(row) for row in range(10)]))
    expected = attention(inputs[0][-10:], *inputs[1:], state)
    assert_close(backend.logits[:10], expected, subject.attention_error)


@case()
def sampling(subject):
    rng, logits = random.Random(0), numbers(ROWS, 1003)
    ids = partial(rng.sample, range(1003))
    choices = {
        "temperature": [0, 0.01, 0.7, 2],
        "top_k": [0, 1, 5, 500],
        "top_p": [1, 0.9, 0.3, 1e-9],
        "min_p": [0, 0.1, 1],
        "repetition_penalty": [1, 2],
        "frequency_penalty": [0, 0.5],
        "presence_penalty": [0, -2],
        "logit_bias": [b"", pack_biases({7: 3.0, 900: -100.0})],
        "seed": [0, 2**63 + 5],
        "only": [b"", b"", pack_tokens([2, 2, 9, 500])],
    }
    logits_requests = [
        LogitsRequest(
            row,
            Sampling(**{name: rng.choice(each) for name, each in choices.items()})
            if row % 9
            else None,
            token=4,
            logprobs=rng.choice([None, 0, 5]),
            named=ids(row % 3),
            allowed=rng.choice([b"", b"\x55" * 126]),
            banned=[token for token in ids(50) if token != 2],
            prompt=pack_tokens(ids(200)),
            output=TokenCounts().packed(rng.choices(range(20), k=30)),
        )
        for row in range(ROWS)
    ]
    backend = subject.open(Recipe(lambda ops, x: x, (logits,)), pages=3)
    results = backend.run(Batch([Chunk([0] * ROWS, 0, [[0, 1, 2]])], logits_requests))
    for wanted, actual in zip(logits_requests, results, strict=True):
        expected = sample_token(logits[wanted.row].float().numpy(), wanted, wanted.row + 1)
        ours, theirs = (
            np.array([*each[:3], *sum(map(tuple, [*each.top, *each.named]), ())])
            for each in (actual, expected)
        )
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


@case({"whole": {"columns": 64}, "in parts": {"columns": 320}}, SERVING_CASES)
def adapt(subject, columns):
    x, gate, up = activations(columns), layer(48, columns), layer(48, columns, seed=1)
    down, rise = numbers(5, columns, size=1 / 8), numbers(48, 5, size=1 / 4)
    updates = [LowRank(down.float().numpy(), rise.float().numpy()), None]
    expected = functional.silu(apply(gate, x) + x @ down.T @ rise.T) * apply(up, x)
    check(subject, lambda ops, x: ops.gated(x, gate, up, SILU), (x,), expected, updates=updates)


@case(
    {
        name: {"name": name, "dim": dim}
        for name, dim in {
            "float16": 64,
            "fp8": 64,
            "int8": 96,
            "k8v4": 6,
            "int4": 128,
            "int4-plain": 40,
            "int4-mean": 64,
        }.items()
    },
    SERVING_CASES,
)
def attend_over_codes(subject, name, dim):
    inputs, sinks = heads_of(ROWS, 4, 2, dim), numbers(4)
    stated = Layers(*(x.float().numpy() for x in inputs), sinks.numpy())
    calibration = None
    if KV_FORMATS[name].calibration:
        shapes = (1, 2, dim), (1, 2, dim), (1, 2, 2, CENTROIDS, dim), (1, dim, dim)
        calibration = Calibration(*(numbers(*shape).float().numpy() for shape in shapes))
    state = AttentionState(2, dim, dim**-0.5, None, held(sinks))
    compute = lambda ops, *inputs: ops.attend(*inputs, state)  # noqa: E731
    expected = stated.stated(name, calibration=calibration)
    layout = KvLayout(KV_FORMATS[name], "full", calibration)
    check(subject, compute, inputs, expected, subject.attention_error, layout, pieces=(1, 69))


@case(into=SERVING_CASES)
def attend_to_a_prompt_and_a_window(subject):
    inputs, state = heads_of(380, 2, 1, 32), AttentionState(1, 32, 32**-0.5)
    retention = PrefixSliding(70, recent=50)
    expected = Layers(*(x.float().numpy() for x in inputs)).stated(
        "float16", "prefix-sliding", retention
    )
    compute = lambda ops, *inputs: ops.attend(*inputs, state)  # noqa: E731
    layout, error = KvLayout(policy="prefix-sliding"), subject.attention_error
    check(subject, compute, inputs, expected, error, layout, (200, 1, 119), retention=retention)


@case({"dense": {"name": "float16"}, "coded": {"name": "int8"}}, SERVING_CASES)
def attend_across_freed_pages(subject, name):
    """Prefix-sliding frees pages amid those that it reads. No page that is left over may count."""
    inputs, state = heads_of(250, 2, 1, 32), AttentionState(1, 32, 0.2)
    spoilt = [torch.cat([x, torch.full_like(x, torch.nan)]) for x in inputs]
    layout, retention = KvLayout(KV_FORMATS[name], "prefix-sliding"), PrefixSliding(20, recent=50)
    model = Recipe(lambda ops, *x: ops.attend(*x, state), spoilt)
    backend, pages = subject.open(model, pages=10, layout=layout), [*range(1, 9)]

    def logits(start, end, table):
        rows = range(end - start)
        chunk = Chunk([0] * len(rows), start, [table], None, retention)
        backend.run(Batch([chunk], [LogitsRequest(row) for row in rows]))
        return backend.logits[: len(rows)].copy()

    logits(0, 220, pages)
    expected = logits(220, 250, pages)
    for page in (0, *pages[1:5], 9):
        assert np.isnan(logits(256, 288, [page] * 9)).all()
    pages[1:5] = [-1] * 4
    assert logits(220, 250, pages).tobytes() == expected.tobytes()


@case(
    {
        "gelu": {"ours": GELU, "theirs": functional.gelu},
        "relu": {"ours": RELU, "theirs": torch.relu},
    },
    ENCODER_CASES,
)
def activated_exactly(subject, ours, theirs):
    x, same = (
        torch.linspace(-12, 12, ROWS * 64).reshape(ROWS, 64).double(),
        Linear(held(torch.eye(64))),
    )
    check(subject, lambda ops, x: ops.activated(x, same, ours), [x], theirs(x), error=1e-7)


@case(
    {
        "plain": {"dim": 64, "window": None, "is_biased": False},
        "near": {"dim": 26, "window": 9, "is_biased": False},
        "biased": {"dim": 40, "window": 70, "is_biased": True},
    },
    ENCODER_CASES,
)
def attend_and_embed_segments(subject, dim, window, is_biased):
    """Both ways, within each of several inputs."""
    inputs, types, biases = (
        heads_of(300, 4, 2, dim),
        numbers(2, 4 * dim),
        numbers(4, 599) * is_biased,
    )
    rule = Bidirectional(2, dim, dim**-0.5, window, biases=floats(biases) if is_biased else None)
    model = Recipe(
        lambda ops, *x: ops.add(ops.attend(*x, rule), ops.embed_segments(held(types))), inputs
    )
    model.vocab_size, lengths = 1, (33, 1, 300, 7)
    chunks = [Chunk([0] * length, 0, [[]], second_text=5) for length in lengths]
    wanted = [
        LogitsRequest(sum(lengths[:at]), hidden=True, rows=rows) for at, rows in enumerate(lengths)
    ]
    backend = subject.open(model, pages=1, max_tokens=341)
    for length, sample in zip(lengths, backend.run(Batch(chunks, wanted)), strict=True):
        positions = torch.arange(length)
        offsets = positions - positions[:, None]
        mask = biases[:, offsets + 299].masked_fill(offsets.abs() >= (window or 300), -torch.inf)
        heads = (x[:length].transpose(0, 1) for x in inputs)
        mixed = functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True)
        expected = mixed.transpose(0, 1).flatten(1) + types[(positions >= 5).long()]
        assert_close(sample.hidden, expected, subject.error)
