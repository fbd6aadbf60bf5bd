"""Command lines written for vLLM, SGLang, TGI and llama-server."""

import os
import re
import shlex
from pathlib import Path

import httpx
import pytest

from plancha import PlanchaError
from plancha.cli import other_servers
from plancha.cli.serve import serve
from tests.support.servers import launched


def parsed(line):
    return serve.make_context("serve", shlex.split(line)).params


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "m --served-model-name a b --api-key k1 k2 --max_model_len=8K -tp 1 --dtype bfloat16 "
            "--allowed-origins '[\"*\"]' --gpu-memory-utilization 0.9 --seed -1 -q q4",
            {
                "served_model_name": ("a", "b"),
                "api_key": ("k1", "k2"),
                "max_model_len": 8192,
                "allowed_origins": ("*",),
                "seed": -1,
                "quantization": "q4",
            },
        ),
        (
            "--model m --max-model-len -1 --no-enable-prefix-caching",
            {"enable_prefix_caching": False},
        ),
        ("--enforce-eager m --port 9", {"port": 9, "enforce_eager": True}),
        (
            "m --disable-cuda-graph --device CUDA --kv-offloading-size 1.5",
            {"enforce_eager": True, "device": "cuda", "kv_host_bytes": 3 << 29},
        ),
        ("--dtype auto m --quantization awq", {"quantization": None}),
        (
            "m --speculative-config.method ngram --num-speculative-tokens 3",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        ),
        (
            'm --enable-lora --lora-modules a=x \'{"name": "b", "path": "y"}\'',
            {"lora_modules": (("a", "x"), ("b", "y"))},
        ),
        (
            "--model-id m --lora-adapters a=x,org/b",
            {"lora_modules": (("a", "x"), ("org/b", "org/b"))},
        ),
        (
            "m --max-logprobs -1 --reasoning-effort-map.xhigh max --enable-per-request-metrics",
            {"max_logprobs": -1, "reasoning_effort_map": {"xhigh": "max"}},
        ),
        (
            "m --pooler-config.seq_pooling_type MEAN --pooler-config.use_activation false",
            {"pooler_config": {"pooling_type": "MEAN", "normalize": False}},
        ),
        (
            "-m m -c 8192 -np 4 -t 2 -a a,b --temp 0.6 --top-k 20 -fa on -ngl 99 --jinja --no-mmap",
            {
                "max_model_len": 8192,
                "max_num_seqs": 4,
                "threads": 2,
                "served_model_name": ("a", "b"),
            }
            | {"override_generation_config": {"temperature": 0.6, "top_k": 20}},
        ),
        ("-hf m -c 0 -t -1 -fa -n -1", {"max_model_len": None, "override_generation_config": {}}),
        ("m --task embed", {"runner": "pooling"}),
        (
            "--model-path m --context-length 4096 --mem-fraction-static 0.8 "
            "--enable-metrics --disable-radix-cache --tp-size 1",
            {"max_model_len": 4096, "gpu_memory_utilization": 0.8, "enable_prefix_caching": False},
        ),
        (
            "--model-id m --hostname ::1 --max-total-tokens 2048 "
            "--max-concurrent-requests 9 --sharded false",
            {"host": "::1", "max_model_len": 2048, "max_num_queued_reqs": 9},
        ),
    ],
)
def test_a_line_means_what_it_did(line, expected):
    assert parsed(line).items() >= (expected | {"models": ("m",)}).items()


def test_tgi_takes_its_flags_from_the_environment_too(monkeypatch):
    for name, value in {"MODEL_ID": "m", "PORT": "80", "MAX_TOTAL_TOKENS": "99"}.items():
        monkeypatch.setenv(name, value)
    assert (
        parsed("--port 81").items() >= {"models": ("m",), "port": 81, "max_model_len": 99}.items()
    )
    assert parsed("other")["port"] == 8000


def test_a_key_with_spaces_is_one_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a long phrase\n")
    assert parsed("m")["api_key"] == ("a long phrase",)


def test_a_flag_without_effect_gets_one_warning(caplog):
    parsed("m --disable-log-requests --swap-space 4")
    assert caplog.messages == [
        f"--{name} has no effect in Plancha" for name in ("disable-log-requests", "swap-space")
    ]


@pytest.mark.parametrize(
    "flags",
    ["--data-parallel-size 2", "--kv-transfer-config {}", "--max-total-tokens 9", "-ctk q8_0"],
)
def test_a_flag_that_cannot_be_honoured_is_an_error(flags):
    with pytest.raises(PlanchaError, match=flags.split()[0]):
        parsed(f"m {flags}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding):
    (path := tmp_path / "config.yaml").write_text(
        "# ours\nmodel: m\nPort: 1\n\nmax_num_seqs: 7\nserved-model-name: [a, b]\nseed:\n"
        "enable-prefix-caching: false\nenforce-eager: true\ndisable-log-stats: false\n"
        "override-generation-config: {top_k: 3}\n",
        encoding,
        newline="\r\n",
    )
    expected = {
        "models": ("m",),
        "port": 1,
        "max_num_seqs": 7,
        "served_model_name": ("a", "b"),
        "enable_prefix_caching": False,
        "override_generation_config": {"top_k": 3},
    }
    assert parsed(f"--config {path}").items() >= expected.items()
    changed = {"models": ("n",), "port": 2, "served_model_name": ("c",)}
    assert (
        parsed(f"n --served-model-name c --config {path} --port 2").items()
        >= (expected | changed).items()
    )


@pytest.mark.parametrize(("content", "complaint"), [("a: [", "cannot read"), ("- a", "must map")])
def test_a_bad_config_file_is_one_line(tmp_path, content, complaint):
    (path := tmp_path / "config.yaml").write_text(content)
    with pytest.raises(PlanchaError, match=complaint) as caught:
        parsed(f"m --config {path}")
    assert "\n" not in str(caught.value)


def test_a_server_started_as_a_manifest_would(tiny_model):
    environment = os.environ | {
        "VLLM_API_KEY": "k",
        "VLLM_PORT": "tcp://127.0.0.1:9",
        "VLLM_CPU_KVCACHE_SPACE": "1",
    }
    arguments = [
        "--model",
        tiny_model,
        "--disable-log-requests",
        "--override-generation-config",
        '{"top_k": 1}',
    ]
    with launched(*arguments, env=environment) as (url, _, log):
        assert httpx.get(f"{url}/v1/models").status_code == 401
        replies = [
            httpx.post(
                f"{url}/v1/completions", json={"prompt": "a"} | extra, headers={"x-api-key": "k"}
            )
            for extra in ({}, {"temperature": 0})
        ]
    assert replies[0].json()["choices"] == replies[1].json()["choices"]
    assert "1024.0 MiB of KV cache" in log


def test_the_manual_lists_every_flag():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    tables = [
        other_servers.RENAMED,
        other_servers.FIXED_SETTINGS,
        other_servers.IDLE_SWITCHES,
        other_servers.IDLE_SETTINGS,
        other_servers.MODEL_FLAGS,
        other_servers.llama.REPLACED,
    ]
    own = {parameter.name.replace("_", "-") for parameter in serve.params} - {"models", "entries"}
    listed = {name.removeprefix("no-") for name in re.findall(r"`--?([a-z-]+)", manual)}
    assert own.union(*tables) <= listed
