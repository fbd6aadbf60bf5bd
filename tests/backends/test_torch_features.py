"""The engine's features on the torch back end's plain ops."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plancha import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from plancha.backends.batch import Batch, Chunk, LogitsRequest, LowRank, tables_of
from plancha.backends.kv_layout import KV_FORMATS, KvLayout
from plancha.backends.torch.device import Device
from plancha.backends.torch.plain import attention
from plancha.backends.torch.program import TorchProgram
from plancha.backends.torch.step import Step
from plancha.graph.ops import record
from tests.support import engine_checks
from tests.support.adapters import write_adapter
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.conformance import CASES, SERVING_CASES
from tests.support.engine_checks import engine_of
from tests.support.logits import all_logits, open_model
from tests.support.models import edited_copy, random_tokens, write_model
from tests.support.parity import assert_matches_transformers
from tests.support.servers import wait_until
from tests.support.speculation import FixedCosts
from tests.support.subjects import torch_subject

load = partial(engine_checks.load, device="cpu", dtype="float32")
SEEDED = SamplingParams(seed=1, max_tokens=12, logprobs=2, ignore_eos=True)
PROMPT = random_tokens(150)


def outcome(llm, prompt=PROMPT, params=SEEDED, **options):
    [result] = llm.generate(prompt, params, **options)
    return result.outputs[0].logprobs, result.num_cached_tokens


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_matches_transformers(tmp_path, name):
    engine_checks.check_parity_in_float32(folder := write_architecture(tmp_path, name), "cpu")
    engine_checks.check_parity_in_16_bits(folder, engine_of(load(folder, dtype="auto")).backend, 70)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"dtype": "float32"}),
        pytest.param("qwen4_moe", {"dtype": "bfloat16"}, marks=pytest.mark.large),
        ("gpt_oss", {"dtype": "bfloat16", "quantization": "q4", "kv_cache_dtype": "int4"}),
    ],
)
def test_same_bits_in_any_company(tmp_path, name, options):
    engine_checks.check_invariance(write_architecture(tmp_path, name), device="cpu", **options)


def test_adapters_match_peft_and_keep_their_bits_in_company(tiny_model, tmp_path):
    llm, adapters = load(tiny_model, enable_prefix_caching=False), [None]
    for seed, targets in enumerate(["all-linear", ["k_proj", "lm_head"]]):
        theirs = write_adapter(tiny_model, tmp_path / str(seed), seed, target_modules=targets)
        adapters.append(LoRARequest(str(seed), seed + 1, str(tmp_path / str(seed))))
        assert_matches_transformers(llm, theirs, [PROMPT], lora_request=adapters[-1])
    together = llm.generate([PROMPT] * 6, SEEDED, lora_request=adapters * 2)
    alone = [outcome(llm, lora_request=adapter)[0] for adapter in adapters]
    assert [result.outputs[0].logprobs for result in together] == alone * 2
    assert alone[0] != alone[1] != alone[2]


@pytest.mark.parametrize("threads", [1, 5])
def test_odd_sizes_give_the_same_bits_in_pieces(tmp_path, threads):
    """With MKL, unaligned rows are a risk on AMD's CPUs, and a tile's last rows with AVX2."""
    folder = write_model(tmp_path / "base", head_dim=10, intermediate_size=33)
    write_adapter(folder, tmp_path / "lora", r=5)
    engine, before = engine_of(load(folder)), torch.get_num_threads()
    adapter = engine.adapters.get(LoRARequest("odd", 1, str(tmp_path / "lora"))).prepared
    torch.set_num_threads(threads)
    try:
        whole, in_pieces = (
            all_logits(engine.backend, PROMPT[:40], pieces, adapter=adapter).tobytes()
            for pieces in (40, (1, 2, 3))
        )
    finally:
        torch.set_num_threads(before)
    assert whole == in_pieces


def test_attention_needs_no_library_to_treat_a_tiles_rows_alike(monkeypatch):
    def uneven(left, right):
        return (left @ right) * (1 + torch.arange(left.shape[1])[:, None] % 3 * 2**-23)

    monkeypatch.setattr(torch, "bmm", uneven)
    for name in ("attend_far", "attend with a window and sinks"):
        CASES[name](torch_subject(torch.float32))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_leaves_no_idle_workers_to_slow_the_steps(tiny_model):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def load_and_count():
        before = threads()
        backend = engine_of(
            load(tiny_model, threads=2, speculative_config={"method": "ngram"})
        ).backend
        wait_until(lambda: threads() <= before)
        large = np.ones((2, 400, 400))
        backend.prepare_adapter([LowRank(*large)])
        wait_until(lambda: threads() <= before)

    load(tiny_model)  # which starts the libraries' own lasting threads
    with ThreadPoolExecutor(1) as pool:
        pool.submit(load_and_count).result()


def test_a_grammar_is_kept(tiny_model):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 3}
    params = SamplingParams(max_tokens=200, structured_outputs=StructuredOutputsParams(json=schema))
    items = json.loads(load(tiny_model).generate("x", params)[0].outputs[0].text)
    assert len(items) == 3 and {*items} <= {"a", "b"}


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_changes_no_bit(tiny_model, method):
    config = {"method": method} | ({"model": str(tiny_model)} if method == "draft_model" else {})
    llm = load(tiny_model, speculative_config=config)
    backend, lengths = engine_of(llm).backend, []
    engine_of(llm).speculator.costs = FixedCosts()
    run = backend.run
    backend.run = lambda batch: lengths.append(len(batch.logits_requests)) or run(batch)
    params = SamplingParams(temperature=0, max_tokens=70, logprobs=1, allowed_token_ids=[5, 6])
    assert outcome(llm, params=params) == outcome(load(tiny_model), params=params)
    assert max(lengths) > 1


def test_a_prefix_is_reused_to_the_token(tiny_model):
    llm = load(tiny_model)
    first, _ = outcome(llm)
    assert outcome(llm) == (first, len(PROMPT) - 1)


def test_the_host_tier_gives_back_what_the_pool_has_lost(tiny_model):
    page = engine_of(load(tiny_model)).backend.page_bytes
    llm = load(
        tiny_model, max_model_len=192, kv_cache_memory_bytes=6 * page, kv_host_bytes=9 * page
    )
    first, _ = outcome(llm)
    outcome(llm, random_tokens(150, 1))
    assert outcome(llm) == (first, 128)


def test_paused_requests_wait_in_the_host_tier(tiny_model):
    page = engine_of(roomy := load(tiny_model)).backend.page_bytes
    sizes = {"kv_cache_memory_bytes": 8 * page, "kv_host_bytes": 40 * page, "max_model_len": 128}
    llm = load(tiny_model, scheduling_policy="slo", ttft_target=1e-9, tbt_target=1e-9, **sizes)
    prompts = [random_tokens(70 + seed, seed) for seed in range(5)]
    params = SamplingParams(seed=1, max_tokens=40, logprobs=1, ignore_eos=True)
    ours, expected = ([r.outputs for r in each.generate(prompts, params)] for each in (llm, roomy))
    assert ours == expected
    assert engine_of(llm).scheduler.preemptions and engine_of(llm).cache.restored


def test_pages_on_disk_serve_the_same_model_and_no_other(tiny_model, tmp_path):
    def started(model=tiny_model, **options):
        llm = load(model, kv_disk_dir=tmp_path / "pages", **options)
        result = outcome(llm)
        engine_of(llm).cache.tiers.disk.flush()
        return result

    first, _ = started()
    assert started() == (first, 128)
    assert started(dtype="bfloat16")[1] == started(dtype="float16")[1] == 0
    assert started(quantization="q8")[1] == 0
    assert started(edited_copy(tiny_model, tmp_path / "other", rms_norm_eps=1e-3))[1] == 0


def test_pages_come_from_a_peer(tiny_model):
    key = {"kv_peer_key": "k" * 32}
    first, _ = outcome(giver := load(tiny_model, kv_peer_address="127.0.0.1:0", **key))
    again, cached = outcome(
        load(tiny_model, kv_peers=[str(engine_of(giver).cache.tiers.address)], **key)
    )
    assert again == first and cached >= 128


@pytest.mark.parametrize("cache", ["auto", "int4-mean"])
def test_a_window_and_a_calibration_work_as_on_the_cpu(deep_model, deep_calibration, cache):
    options = {"kv_policy": "prefix-sliding", "kv_budget": 8, "kv_cache_dtype": cache}
    options["kv_calibration"] = deep_calibration if cache == "int4-mean" else None
    params = SamplingParams(temperature=0, max_tokens=90, logprobs=0, allowed_token_ids=[7])

    def scores(llm):
        return np.array([each[7].logprob for each in outcome(llm, PROMPT[:20], params)[0]])

    expected = scores(LLM(deep_model, **options))
    whole = np.abs(scores(LLM(deep_model)) - expected).mean()
    assert np.abs(scores(load(deep_model, **options)) - expected).mean() < whole / 10


def test_embeddings_are_the_cpus(tmp_path):
    folder = write_model(tmp_path)
    ours, expected = (llm.embed(PROMPT)[0].outputs.embedding for llm in (load(folder), LLM(folder)))
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_a_gpus_longer_segments_give_the_same_attention(monkeypatch):
    monkeypatch.setattr(attention, "_CPU_SEGMENT", attention._GPU_SEGMENT)
    for name in ("attend_far", "attend with a window and sinks"):
        CASES[name](torch_subject(torch.float32))


def test_nothing_needs_a_type_that_metal_lacks():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            seen.update(each.dtype for each in tree_leaves(out) if torch.is_tensor(each))
            return out

    def opened(model, **options):
        backend = subject.open(model, **options)
        run = backend.run

        def watched(batch):
            with Watch():
                return run(batch)

        backend.run = watched
        return backend

    seen, subject = set(), torch_subject(torch.float16)
    for name in ("sampling", "experts normalised", "rope whole", "attend_over_codes fp8"):
        (CASES | SERVING_CASES)[name](type(subject)(opened, subject.error, subject.error))
    usual = {torch.float32, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}
    assert seen == usual


@pytest.mark.parametrize("name", ["gemma3_text", "gpt2"])
def test_a_step_leaves_nothing_behind_on_the_host(tmp_path, name):
    """PyTorch refuses to mix its `meta` device with the CPU, as it would a GPU."""
    device = Device(torch.device("meta"), torch.float16)
    model = open_model(write_architecture(tmp_path, name))
    program = TorchProgram(record(model), device, KvLayout(KV_FORMATS["k8v4"]))
    program.cache.allocate(2 * (groups := len(program.cache.windows)))
    step = Step.of(
        Batch([Chunk([5] * 20, 30, tables_of([1, 0], groups))], [LogitsRequest(19)]),
        1,
        device.target,
    )
    logits, _ = program.run(step)
    assert logits.is_meta and logits.shape == (1, model.vocab_size)
