"""Whole models on the native back end, against the reference."""

import shutil

import numpy as np
import pytest

from plancha import LLM, _native
from plancha.backends import kv_layout
from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sampling, pack_biases
from plancha.backends.calibration import CENTROIDS
from plancha.kv.retention import Retention
from plancha.weights.tensor import Tensor
from tests.support.backends import INSTRUCTION_SETS, native
from tests.support.int16_attention import round_in_the_reference
from tests.support.kv_statement import Layers
from tests.support.logits import all_logits, open_model, reference
from tests.support.models import load_transformers, mean_kl, random_tokens, write_model
from tests.support.parity import assert_matches_transformers

SHAPES = {
    "grouped": {},
    "one head each": {"num_key_value_heads": 6, "head_dim": 64},
    "one head for all": {"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 256},
    "nothing aligned": {
        "hidden_size": 42,
        "intermediate_size": 67,
        "head_dim": 38,
        "vocab_size": 261,
    },
    "biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_the_reference(tmp_path, monkeypatch, shape):
    round_in_the_reference(monkeypatch)
    model, tokens = open_model(write_model(tmp_path, **SHAPES[shape])), random_tokens(600)
    expected = all_logits(reference(model), tokens)
    for instruction_set in INSTRUCTION_SETS:
        actual = all_logits(native(model, instruction_set), tokens, chunk=100)
        # The two may round a key or a value to different integers, and only one rounds weights.
        np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_values_past_the_largest_half_give_transformers_tokens(tiny_model, tmp_path):
    model = load_transformers(tiny_model)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 2**20
        layer.self_attn.o_proj.weight.data /= 2**20
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    model.save_pretrained(tmp_path)
    assert_matches_transformers(LLM(tmp_path), model, [random_tokens(70), random_tokens(300)])


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("dim", [6, 64, 256])
def test_the_largest_sums_of_attention_do_not_overflow(instruction_set, dim):
    """Every product has the same sign and size, and every key the same weight."""
    ones = np.ones((300, 1, dim), np.float32)
    layers = Layers(ones, ones.copy(), ones * 1e20)
    layers.keys[-40:] *= -1
    layers.values[-40:] *= -1
    found = layers.native("float16", instruction_set=instruction_set)
    np.testing.assert_allclose(found, layers.stated("float16"), rtol=1e-3)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("quantization", ["q8", "q4", "mxfp4", "fp8"])
def test_quantised_logits_are_close_to_the_reference(tiny_model, quantization, instruction_set):
    model, tokens = open_model(tiny_model, quantization), random_tokens(200)
    expected = all_logits(reference(model), tokens)
    assert mean_kl(expected, all_logits(native(model, instruction_set), tokens)) <= 0.002


@pytest.mark.hardware("AVX-512", present="avx512" in INSTRUCTION_SETS)
@pytest.mark.parametrize("quantization", [None, "q8", "q4"])
def test_avx2_and_avx512_give_the_same_bits(tiny_model, quantization):
    model, tokens = open_model(tiny_model, quantization), random_tokens(600)
    assert (
        len({all_logits(native(model, each), tokens).tobytes() for each in ("avx2", "avx512")}) == 1
    )


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_stale_nans_in_a_page_change_nothing(tiny_model, instruction_set):
    model, tokens = open_model(tiny_model), random_tokens(70)
    table = model.embedding.values()
    table[299] = np.nan
    model.embedding = Tensor.holding("poisoned", table)
    backend = native(model, instruction_set)
    clean = all_logits(backend, tokens, chunk=7)
    assert np.isnan(all_logits(backend, [299] * 128)).all()
    assert all_logits(backend, tokens, chunk=7).tobytes() == clean.tobytes()


@pytest.mark.parametrize(
    ("batch", "complaint"),
    [
        (Batch([Chunk([300], 0, [[0]])], []), "no such token"),
        (Batch([Chunk([-1], 0, [[0]])], []), "no such token"),
        (Batch([Chunk([5], 0, [[80]])], []), "no such page"),
        (Batch([Chunk([5], 32, [[0]])], []), "has no page"),
        (Batch([Chunk([5], 0, [[-1]])], []), "has no page"),
        (Batch([Chunk([5], 32, [[-2, 0]])], []), "no such page"),
        (Batch([Chunk([5], 0, [])], []), "no page table"),
        (Batch([Chunk([5], 0, [[0]]), Chunk([5], 0, [[1], [2]])], []), "no page table"),
        (Batch([Chunk([5], -1, [[0]])], []), "has no page"),
        (Batch([Chunk([5, 5], 2**31 - 1, [[0]])], []), "no embedding"),
        (Batch([Chunk([5], 0, [[0]], retention=Retention(1, 2**31 - 2))], []), "bad retention"),
        (Batch([Chunk([5] * 257, 0, [range(9)])], []), "too large"),
        (Batch([Chunk([5], 0, [[0]])], [], [(0, 80)]), "no such page"),
        (Batch([Chunk([5], 0, [[0]])], [LogitsRequest(0, allowed=b"1")]), "mask is too short"),
        (Batch([Chunk([5], 0, [[0]])], [LogitsRequest(1)]), "has no token"),
        (Batch([Chunk([5], 0, [[0]])], [LogitsRequest(0, token=300)]), "no such token"),
        (
            Batch([Chunk([5], 0, [[0]])], [LogitsRequest(0, Sampling(), banned=[300])]),
            "no such token",
        ),
        (
            Batch(
                [Chunk([5], 0, [[0]])],
                [LogitsRequest(0, Sampling(logit_bias=pack_biases({300: 1})))],
            ),
            "no such token",
        ),
    ],
)
def test_a_bad_batch_is_an_error_not_a_crash(tiny_model, batch, complaint):
    with pytest.raises(ValueError, match=complaint):
        native(open_model(tiny_model)).run(batch)


def test_heavy_hitters_refuse_a_freed_page_that_they_would_read(tiny_model):
    backend = native(open_model(tiny_model), layout=kv_layout.KvLayout(policy="h2o"))
    with pytest.raises(ValueError, match="page that was freed"):
        backend.run(Batch([Chunk([5], 32, [[-1, 0]])], []))


def test_a_size_that_would_overflow_is_refused():
    with pytest.raises(ValueError, match="at most 576"):
        _native.slab_bytes("INT16", 2**28)


def test_the_vocabulary_cannot_outgrow_its_embedding(tiny_model):
    with pytest.raises(ValueError, match="vocabulary"):
        native(open_model(tiny_model))._program.set_vocabulary(1 << 20)


def test_the_kernels_are_built_for_the_layouts_constants():
    assert (_native.PAGE_TOKENS, _native.CENTROIDS) == (kv_layout.PAGE_TOKENS, CENTROIDS)
