"""The engine's features on the wgpu back end, on the best adapter that there is."""

import json
from functools import partial

import numpy as np
import pytest

from plancha import LLM, LoRARequest, ModelError, SamplingParams, StructuredOutputsParams
from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sampling
from plancha.backends.wgpu.backend import WgpuBackend
from plancha.graph.layers import AttentionState
from tests.support import engine_checks
from tests.support.adapters import write_adapter
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.conformance import Recipe, heads_of, numbers
from tests.support.encoders import ENCODERS, TEXTS, vectors, write_encoder
from tests.support.engine_checks import engine_of
from tests.support.logits import all_logits, open_model
from tests.support.models import load_transformers, random_tokens
from tests.support.parity import assert_matches_transformers
from tests.support.shaders import on_wgpu
from tests.support.speculation import FixedCosts

pytestmark = pytest.mark.usefixtures("gpu_adapter")
load = partial(engine_checks.load, backend="wgpu", kv_cache_memory_bytes=16 << 20)
PROMPT = random_tokens(150)


def outcome(llm, prompt=PROMPT, **params):
    seeded = {"seed": 1, "max_tokens": 12, "logprobs": 2, "ignore_eos": True}
    [result] = llm.generate(prompt, SamplingParams(**seeded | params))
    return result.outputs[0].logprobs, result.num_cached_tokens


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_matches_transformers_and_keeps_its_bits_in_slabs(tmp_path, name):
    folder = write_architecture(tmp_path, name)
    with load(folder) as llm:
        prompts = [random_tokens(length, length) for length in (1, 40, 330)]
        assert_matches_transformers(llm, load_transformers(folder), prompts)
        backend = engine_of(llm).backend
        assert not backend.has_one_tiling
        whole = all_logits(backend, PROMPT[:70])
    cut = on_wgpu(open_model(folder), pages=3, slab_bytes=1)
    assert len(cut.program.pool.buffers) > len(cut.program.pool.part_words)
    assert all_logits(cut, PROMPT[:70], (1, 5, 30)).tobytes() == whole.tobytes()


@pytest.mark.parametrize("name", [name for name in ENCODERS if name != "gemma3_text"])
def test_every_encoder_gives_the_cpus_vectors_and_the_same_bits_alone(tmp_path, name):
    folder = write_encoder(tmp_path, name)
    with LLM(folder, backend="wgpu") as llm, LLM(folder) as cpu:
        together = vectors(llm)
        np.testing.assert_allclose(together, vectors(cpu), atol=1e-5)
        assert [vectors(llm, [text])[0] for text in TEXTS] == together


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {"quantization": "mxfp4"}),
        ("qwen4_moe", {}),
        pytest.param("gemma4_shared", {"quantization": "q8"}, marks=pytest.mark.large),
        pytest.param("qwen3", {"dtype": "float16"}, marks=pytest.mark.large),
    ],
)
def test_same_bits_in_any_company(tmp_path, name, options):
    folder = write_architecture(tmp_path, name)
    engine_checks.check_invariance(folder, has_host_tier=False, backend="wgpu", **options)


def test_subgroups_change_no_bit(tmp_path):
    model = open_model(write_architecture(tmp_path, "qwen4_moe"))
    with_them, without = (
        all_logits(on_wgpu(model, pages=4, has_subgroups=each), PROMPT[:100]) for each in (1, 0)
    )
    assert with_them.tobytes() == without.tobytes()


def test_float16_is_close_to_float32_and_invariant(tiny_model):
    exact, half = (on_wgpu(open_model(tiny_model), pages=2, is_half=each) for each in (False, True))
    expected, ours = (all_logits(each, PROMPT[:40]) for each in (exact, half))
    assert 1e-5 < np.abs(ours - expected).max() < 0.01 * np.abs(expected).max()
    assert all_logits(half, PROMPT[:40], (1, 5, 30)).tobytes() == ours.tobytes()


def test_values_beyond_float16_are_not_saturated():
    queries, keys, values = heads_of(40, 2, 1, 32)
    compute = lambda ops, *x: ops.attend(*x, AttentionState(1, 32, 0.2))  # noqa: E731
    small, large = (
        all_logits(on_wgpu(Recipe(compute, (queries, keys, values * size)), pages=2), [0] * 40)
        for size in (1, 2**20)
    )
    np.testing.assert_array_equal(large, small * 2**20)


def test_greedy_tokens_are_chosen_on_the_device():
    logits = numbers(7, 1003)
    logits[1, [700, 300, 1002]] = 9
    logits[2], logits[2, 5], logits[2, 900] = -1, -0.0, 0.0
    logits[3, 1002], logits[4, 17], logits[5, 400], logits[6] = 9, np.nan, np.inf, -np.inf
    backend = on_wgpu(Recipe(lambda ops, x: x, (logits,)), pages=1)
    call, replies = backend.device.call, []
    wanted = [LogitsRequest(row, Sampling()) for row in range(7)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.device, "call", lambda *x: replies.append(call(*x)) or replies[-1])
        samples = backend.run(Batch([Chunk([0] * 7, 0, [[0]])], wanted))
    assert [each.token for each in samples] == [logits[0].argmax(), 300, 5, 1002, -1, -1, -1]
    assert len(replies[-1].content) == 4 * 7


def test_a_grammar_is_kept(tiny_model):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 3}
    form = StructuredOutputsParams(json=schema)
    params = SamplingParams(temperature=0, max_tokens=200, structured_outputs=form)
    items = json.loads(load(tiny_model).generate("x", params)[0].outputs[0].text)
    assert len(items) == 3 and {*items} <= {"a", "b"}


@pytest.mark.parametrize(
    ("name", "method"),
    [("llama", "draft_model"), ("qwen4_moe", "ngram"), ("nemotron_h", "ngram"), ("lfm2", "suffix")],
)
def test_speculation_changes_no_bit(tmp_path, name, method):
    folder = write_architecture(tmp_path, name)
    config = {"method": method} | ({"model": str(folder)} if method == "draft_model" else {})
    engine, steps = engine_of(llm := load(folder, speculative_config=config)), []
    engine.speculator.costs = FixedCosts()
    run = engine.backend.run
    engine.backend.run = lambda batch: steps.append(len(batch.logits_requests)) or run(batch)
    params = {"temperature": 0, "max_tokens": 70, "allowed_token_ids": [5, 6]}
    assert outcome(llm, **params) == outcome(load(folder), **params)
    assert max(steps) > 1 and len(steps) < 70
    if method == "draft_model":
        assert isinstance(engine.speculator.sources[-1].drafter._backend, WgpuBackend)


@pytest.mark.parametrize(("name", "cached"), [("llama", 149), ("qwen3_5", 128)])
def test_a_prefix_is_reused(tmp_path, name, cached):
    llm = load(write_architecture(tmp_path, name))
    first, _ = outcome(llm)
    assert outcome(llm) == (first, cached)


def test_a_decoders_embeddings_are_the_cpus(tiny_model):
    ours, expected = (
        x.embed(PROMPT)[0].outputs.embedding for x in (load(tiny_model), LLM(tiny_model))
    )
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype int8"),
        ({"kv_policy": "prefix-sliding"}, "kv_policy prefix-sliding"),
        ({"kv_policy": "h2o"}, "kv_policy h2o"),
        ({"kv_disk_dir": "pages"}, "kv_disk_dir"),
        ({"kv_host_bytes": 1 << 20}, "kv_host_bytes"),
        ({"kv_statistics": True}, "kv_statistics"),
        ({"speculative_config": {"method": "self"}}, "the method self"),
        ({"tensor_parallel_size": 2}, "pipeline or tensor parallelism"),
        ({"device": "cuda"}, "device cuda"),
    ],
)
def test_the_rest_is_refused_before_the_model_is_read(options, refused):
    with pytest.raises(ModelError, match=f"^{refused} cannot be used with the wgpu back end"):
        load("./no such model", **options)


def test_an_adapter_is_refused_and_the_model_goes_on(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path)
    with load(tiny_model) as llm:
        with pytest.raises(ModelError, match="adapters cannot be used with the wgpu back end"):
            llm.generate(PROMPT, lora_request=LoRARequest("a", 1, str(tmp_path)))
        assert outcome(llm)[0]
