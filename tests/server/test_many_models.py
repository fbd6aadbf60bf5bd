"""Several models in one process, within a budget."""

import re
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from plancha import LLM, PlanchaError
from plancha.backends.sizing import OVERHEAD_BYTES
from plancha.config import Config
from plancha.survey import survey
from tests.support.adapters import write_adapter
from tests.support.encoders import vectors
from tests.support.models import write_model
from tests.support.servers import offering, wait_until

KV_BYTES = 1 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three models of about one size, which answer differently."""
    folder = tmp_path_factory.mktemp("models")
    for name, base in zip("abc", (100.0, 1000.0, 10000.0), strict=True):
        write_model(folder / name, rope_parameters={"rope_type": "default", "rope_theta": base})
    return folder


@pytest.fixture
def for_two(folder, tmp_path):
    size = survey(str(folder / "a"), Config()).total_bytes(KV_BYTES)
    budget = [
        "--memory-budget",
        OVERHEAD_BYTES + 5 * size // 2,
        "--kv-cache-memory-bytes",
        KV_BYTES,
    ]
    return ["--models-dir", folder, "--download-dir", tmp_path, *budget]


def complete(url, model, **fields):
    body = {"model": model, "prompt": "hello", "max_tokens": 5, "temperature": 0, "logprobs": 1}
    return (
        httpx.post(f"{url}/v1/completions", json=body | fields).raise_for_status().json()["choices"]
    )


def loaded(url):
    return [each["name"] for each in httpx.get(f"{url}/api/ps").json()["models"]]


@pytest.mark.parametrize(("named", "at_first"), [("", ""), ("abc", "ab")])
def test_models_load_on_first_use_and_the_least_recently_used_is_freed(for_two, named, at_first):
    with offering(*named, *for_two) as (url, models):
        assert [each["id"] for each in httpx.get(f"{url}/v1/models").json()["data"]] == [*"abc"]
        assert loaded(url) == [*at_first]
        for name in "aba":
            complete(url, name)
        backend = weakref.ref(models.slots[1].service.generator.engine.backend)
        tokenizer = weakref.ref(models.slots[1].service.generator.tokenizer)
        complete(url, "c")
        assert loaded(url) == ["a", "c"]
        assert backend() is tokenizer() is None
        assert models.residency.used <= models.residency.budget


@pytest.mark.parametrize("named", ["", "abc"])
def test_mixed_clients_get_their_solo_replies(for_two, named):
    with offering(*named, *for_two) as (url, _), ThreadPoolExecutor(12) as clients:
        alone = {name: complete(url, name) for name in "abc"}
        assert alone["a"] != alone["b"] != alone["c"]
        names = "abccbaacb" * 3
        assert list(clients.map(lambda name: complete(url, name), names)) == [
            *map(alone.get, names)
        ]


def test_no_model_is_unloaded_under_a_request_and_none_can_keep_another_out(for_two):
    with offering(*for_two) as (url, models), ThreadPoolExecutor(4) as clients:
        gates = {name: threading.Event() for name in "ab"}
        for at, name in enumerate("ab"):
            complete(url, name)
            backend = models.slots[at].service.generator.engine.backend
            backend.run = lambda batch, run=backend.run, gate=gates[name]: (
                gate.wait() and run(batch)
            )
        try:
            held = [clients.submit(complete, url, name) for name in "ab"]
            wait_until(lambda: all(slot.users for slot in models.slots[:2]))
            third = clients.submit(complete, url, "c")
            wait_until(lambda: models.slots[0].is_leaving)
            late = clients.submit(complete, url, "a")
            wait_until(lambda: models.residency.waiting == 2)
            assert loaded(url) == ["a", "b"]
            gates["a"].set()
            assert third.result() and late.result() == held[0].result()
            assert [slot.loads for slot in models.slots] == [2, 1, 1]
        finally:
            for gate in gates.values():
                gate.set()
        assert held[1].result()


def test_an_idle_model_leaves_and_a_new_one_is_found(folder, tmp_path):
    with offering("--models-dir", tmp_path, "--download-dir", tmp_path, "--keep-alive", "10ms") as (
        url,
        _,
    ):
        assert httpx.post(f"{url}/v1/completions", json={"prompt": "a"}).status_code == 400
        shutil.copytree(folder / "a", tmp_path / "new")
        wait_until(lambda: httpx.get(f"{url}/v1/models/new").is_success)
        complete(url, "NEW:latest")
        wait_until(lambda: not loaded(url))


def test_a_request_cannot_name_a_path_and_a_broken_model_harms_no_other(folder, tmp_path):
    for name in ("sound", "broken"):
        shutil.copytree(folder / "a", tmp_path / "models" / name)
    (tmp_path / "models/broken/model.safetensors").write_bytes(b"nothing")
    with offering("--models-dir", tmp_path / "models", "--download-dir", tmp_path) as (url, _):

        def post(model):
            return httpx.post(f"{url}/v1/completions", json={"model": model, "prompt": "a"})

        for name in (
            str(folder / "a"),
            "../models/sound",
            str(tmp_path / "models/sound"),
            "org/name",
        ):
            assert post(name).status_code == 404
        refusal = post("broken")
        assert refusal.status_code == 500 and "broken/model.safetensors" in refusal.text
        assert str(tmp_path) not in refusal.text
        assert post("sound").is_success and httpx.get(f"{url}/health").is_success


def test_a_config_file_gives_each_model_its_own_flags(tiny_model, tiny_embedder, tmp_path):
    write_adapter(tiny_model, tmp_path / "adapter")
    (config := tmp_path / "config.yaml").write_text(
        f"""
        max-model-len: 500
        models:
          - model: {tiny_model}
            served_model_name: [chat, 3.10]
            lora-modules: tuned={tmp_path}/adapter
          - model: {tiny_model}
            served-model-name: short
            max-model-len: 64
          - {{model: {tiny_embedder}, served-model-name: rounded, quantization: q8}}
          - {tiny_embedder}
        """
    )
    with offering("--config", config) as (url, _):
        cards = httpx.get(f"{url}/v1/models").json()["data"]
        contexts = {
            "chat": 500,
            "3.10": 500,
            "tuned": 500,
            "short": 64,
            "rounded": 398,
            str(tiny_embedder): 398,
        }
        assert {each["id"]: each["max_model_len"] for each in cards} == contexts
        assert complete(url, "short") == complete(url, "3.10") != complete(url, "tuned")
        rounded = httpx.post(f"{url}/embed", json={"inputs": "a"}).json()
        assert rounded == vectors(LLM(tiny_embedder, quantization="q8"), "a")


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("models: [{model: M, port: 1}]", "port is the whole process's"),
        ("models: [{quantization: q8}]", "must name one model"),
        ("models: M", "must be a list"),
        ("models: [M, M]", "two models are called"),
        ("models: [M]\nmemory-budget: 257M", "the memory budget is 257.0 MiB"),
        ("models: [M]\nallow-downloads: true", "given no models"),
        ("served-model-name: a", "needs a model to be named"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused(tiny_model, tmp_path, config, complaint):
    (path := tmp_path / "config.yaml").write_text(re.sub(r"\bM\b", str(tiny_model), config))
    with pytest.raises(PlanchaError, match=complaint), offering("--config", path):
        pass


def test_a_query_does_not_wait_for_the_texts_that_another_call_is_indexing(tiny_embedder):
    with offering(tiny_embedder) as (url, models), ThreadPoolExecutor(2) as clients:
        service, gate, lengths = models.services[0], threading.Event(), []
        run = service.generator.engine.backend.run

        def watched(batch):
            lengths.extend(len(chunk.tokens) for chunk in batch.chunks)
            return gate.wait() and run(batch)

        service.generator.engine.backend.run = watched
        try:
            calls = [clients.submit(httpx.post, f"{url}/embed", json={"inputs": ["a " * 98] * 200})]
            wait_until(lambda: lengths)
            before = service.runner.unfinished
            calls.append(clients.submit(httpx.post, f"{url}/embed", json={"inputs": "a"}))
            wait_until(lambda: service.runner.unfinished > before)
        finally:
            gate.set()
        assert all(call.result().is_success for call in calls)
    assert lengths.index(3) <= 11 and len(lengths) == 201
