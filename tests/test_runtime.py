import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from plancha import LLM, ModelError, PlanchaError, SamplingParams, machine, runtime
from plancha.runtime import Runtime
from tests.support.architectures import write_architecture
from tests.support.engine_checks import engine_of
from tests.support.models import random_tokens, write_model
from tests.support.programs import CHECKOUT
from tests.support.servers import free_port

KEY = "a key of sixteen characters"


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """Other tests' models may still be open."""
    monkeypatch.setattr(runtime, "SHARED", Runtime())


def answers(llm):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=3)
    prompts = [random_tokens(length, length) for length in (3, 40, 300)]
    return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)]


def test_two_models_give_the_bits_that_each_gives_alone(tiny_model, tmp_path):
    models, expected = [tiny_model, write_architecture(tmp_path, "qwen3")], []
    for model in models:
        with LLM(model, threads=2) as llm:
            expected.append(answers(llm))
    assert expected[0] != expected[1]

    options = {"threads": 2, "enable_prefix_caching": False}
    with LLM(models[0], **options) as first, LLM(models[1], **options) as second:
        assert engine_of(first).backend._pool() is engine_of(second).backend._pool()
        assert [answers(first), answers(second)] == expected
        with ThreadPoolExecutor(2) as callers:
            assert list(callers.map(answers, [first, second] * 3)) == expected * 3
        first.close()
        assert answers(second) == expected[1]


def test_a_model_counts_the_pools_of_those_that_are_open(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 456 << 20)

    def pool_mebibytes():
        return round(engine_of(LLM(tiny_model)).backend.kv_bytes / (1 << 20) / 10) * 10

    with LLM(tiny_model):
        assert pool_mebibytes() == pool_mebibytes() == 50  # so a dropped one is not counted
        with pytest.raises(ModelError, match=r"available, beside other models' 9\d"):
            LLM(tiny_model, kv_cache_memory_bytes=150 << 20)
    assert pool_mebibytes() == 100


def test_a_closed_llm_says_so(tiny_model):
    with LLM(tiny_model) as llm:
        [result] = llm.generate("a")
    llm.close()
    assert result.outputs[0].token_ids
    calls = [llm.reset_prefix_cache, llm.get_default_sampling_params, lambda: llm.embed("a")]
    calls += [lambda: llm.generate([5]), lambda: llm.chat([{"role": "user", "content": "a"}])]
    for call in calls:
        with pytest.raises(PlanchaError, match="has been closed"):
            call()


@pytest.mark.parametrize("fault", [{"max_model_len": 1 << 20}, {"tokenizer": "/nowhere"}])
def test_a_load_that_fails_gives_back_its_ports(tiny_model, fault):
    ports = free_port(), free_port()
    options = {"kv_peer_address": f"127.0.0.1:{ports[0]}", "kv_peer_key": KEY}
    options["kv_events_config"] = {"endpoint": f"@tcp://127.0.0.1:{ports[1]}"}
    with pytest.raises(ModelError) as kept:  # whose traceback keeps what was not closed alive
        LLM(tiny_model, **options, **fault)
    assert "events" not in str(kept.value)
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


@pytest.fixture(scope="module")
def heavy_model(tmp_path_factory):
    """Its weights are many times the noise in a process's memory."""
    return write_model(tmp_path_factory.mktemp("heavy"), intermediate_size=1 << 14)


@pytest.mark.parametrize(("ending", "count"), [("close", 20), ("drop", 4)])
def test_many_openings_leave_the_process_as_it_was(heavy_model, tmp_path, ending, count):
    # It is its own peer. A port that was not given back would fail the next round.
    address = f"127.0.0.1:{free_port()}"
    options = {"kv_peer_address": address, "kv_peers": [address], "kv_peer_key": KEY}
    options |= {"kv_disk_dir": str(tmp_path), "speculative_config": {"model": str(heavy_model)}}
    options |= {"kv_events_config": {"endpoint": "@tcp://127.0.0.1:0"}, "threads": 2}
    arguments = [heavy_model, str(count), ending, json.dumps(options)]
    # These are the process's own: the tokenizers' threads, and what each of glibc's arenas keeps.
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-m", "tests.support.reopening", *arguments]
    printed = subprocess.check_output(command, cwd=CHECKOUT, env=environment)
    rounds = list(map(json.loads, printed.splitlines()))
    assert len(rounds) == count
    first = rounds[0]
    for name in ("threads", "children", "files"):
        assert first["open"][name] > first["before"][name]
        assert {each["after"][name] for each in rounds} == {first["before"][name]}, name
    weights = (heavy_model / "model.safetensors").stat().st_size
    assert first["open"]["resident"] - first["after"]["resident"] > weights
    assert rounds[-1]["after"]["resident"] - first["after"]["resident"] < weights / 10
