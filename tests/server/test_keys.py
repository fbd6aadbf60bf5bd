"""Named keys: their file, their limits, and what one can learn of another."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from plancha import PlanchaError
from plancha.server import response_store
from plancha.server.accounts import Accounts
from plancha.server.config import ServerConfig
from plancha.server.keys import digest, read_keys
from tests.support.adapters import write_adapter
from tests.support.keys import add_key, keys
from tests.support.loading import load_generator
from tests.support.scripted import scripted_generator
from tests.support.servers import offering, serving, wait_until

FIXTURE = Path(__file__).parents[1] / "fixtures/keys-v1.json"
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "stream": True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.json"


def complete(url, headers, **body):
    body = {"prompt": "a", "max_tokens": 1} | body
    return httpx.post(f"{url}/v1/completions", json=body, headers=headers, timeout=60)


def client_of(url, headers):
    secret = headers["authorization"].split()[1]
    return openai.OpenAI(base_url=f"{url}/v1", api_key=secret, max_retries=0)


def test_keys_are_added_rotated_and_revoked_and_only_hashes_are_stored(path):
    def admitted(*secrets):
        accounts = Accounts(ServerConfig(source="", keys_file=str(path)))
        return [each for each in secrets if accounts._by_digest.keys() & {digest(each.encode())}]

    first = keys(path, "add", "ci", "--weight", 2, "--model", "m", "--concurrency", 3)
    path.chmod(0o640)
    second = keys(path, "rotate", "ci")
    assert first not in path.read_text() and path.stat().st_mode & 0o777 == 0o640
    assert keys(path, "list").splitlines()[1].split() == ["ci", "m", "2", "3", "any", "2"]
    assert admitted(first, second) == [first, second]
    keys(path, "revoke", "ci", "--old")
    assert admitted(first, second) == [second]
    for arguments in ["add", "ci"], ["add", "a b"], ["add", "z", "--weight", 0], ["revoke", "z"]:
        with pytest.raises(PlanchaError):
            keys(path, *arguments)
    keys(path, "revoke", "ci")
    with serving(scripted_generator([50]), keys_file=str(path)) as url:
        assert complete(url, {}).status_code == 401


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_read(path, encoding):
    path.write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    accounts = Accounts(ServerConfig(source="", keys_file=str(path)))
    key = accounts.identify({"x-api-key": "old"}).key
    assert key is accounts.identify({"authorization": "bearer new"}).key
    limits = key.name, key.models, key.weight, key.concurrency, key.tokens_per_minute, key.admin
    assert limits == ("search", ["tiny"], 3, 4, 6000, True)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("concurrency", "concurency", "concurency"),
        ('"version": 1', '"version": 2', "later release"),
        ('"sha256": [', '"sha256": ["sk-secret",', "sha256.0"),
        ("6000", "", "JSON"),
    ],
)
def test_a_bad_file_is_refused_whole(path, old, new, complaint):
    path.write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(PlanchaError, match=complaint) as caught:
        read_keys(path)
    assert "sk-secret" not in str(caught.value)


def test_a_key_over_its_concurrency_gets_a_429_in_each_api_s_shape(path):
    limited, free = add_key(path, "a", "--concurrency", 1), add_key(path, "b")
    with serving(scripted_generator([50], 0.005), keys_file=str(path), api_key=["k"]) as url:
        with httpx.stream("POST", f"{url}/v1/completions", json=ENDLESS, headers=limited) as first:
            assert first.headers["x-ratelimit-remaining-requests"] == "0"
            with pytest.raises(openai.RateLimitError, match="1 requests at once") as caught:
                client_of(url, limited).completions.create(model="tiny", prompt="a")
            assert caught.value.response.headers["retry-after"] == "1"
            theirs = anthropic.Anthropic(
                base_url=url, api_key=client_of(url, limited).api_key, max_retries=0
            )
            with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
                theirs.messages.create(
                    model="tiny", max_tokens=1, messages=[{"role": "user", "content": "a"}]
                )
            assert complete(url, free).is_success and complete(url, {"x-api-key": "k"}).is_success
        wait_until(lambda: complete(url, limited).is_success)


def test_prompts_must_fit_the_tokens_of_a_minute_and_output_may_overdraw_them(path, monkeypatch):
    headers, now = add_key(path, "a", "--tokens-per-minute", 60), [0.0]
    monkeypatch.setattr("plancha.server.accounts.time", SimpleNamespace(monotonic=lambda: now[0]))
    with serving(scripted_generator([50]), keys_file=str(path)) as url:
        hopeless = complete(url, headers, prompt=[5] * 61)
        assert (hopeless.status_code, hopeless.headers["x-should-retry"]) == (429, "false")
        first = complete(url, headers, prompt=[5] * 10, n=2, max_tokens=5)
        limits = [first.headers[f"x-ratelimit-{x}-tokens"] for x in ("limit", "remaining", "reset")]
        assert limits == ["60", "40", "20s"]
        assert complete(url, headers, prompt=[5] * 45).headers["retry-after"] == "5"
        long = complete(url, headers, prompt=[5] * 10, max_tokens=100)
        assert long.json()["usage"]["completion_tokens"] == 100
        assert complete(url, headers, prompt=[5]).headers["retry-after"] == "71"
        now[0] += 71
        assert complete(url, headers, prompt=[5]).is_success


def test_a_key_sees_and_uses_only_its_models(path, tiny_model, tiny_embedder, tmp_path):
    write_adapter(tiny_model, tmp_path / "adapter")
    chat = {"model": str(tiny_model), "served-model-name": "chat"}
    chat["lora-modules"] = f"tuned={tmp_path}/adapter"
    models = [chat, {"model": str(tiny_embedder), "served-model-name": "embed"}]
    (config := tmp_path / "config").write_text(json.dumps({"models": models}))
    expected = {"chat": ["chat", "tuned"], "tuned": ["tuned"], "embed": ["embed"]}
    given = {name: add_key(path, name, "--model", name) for name in expected}
    admin = add_key(path, "root", "--admin")
    with offering("--config", config, "--keys-file", path, "--enable-dev-routes") as (url, _):
        for name, headers in given.items():
            cards = httpx.get(f"{url}/v1/models", headers=headers).json()["data"]
            tags = httpx.get(f"{url}/api/tags", headers=headers).json()["models"]
            assert [x["id"] for x in cards] == [x["name"] for x in tags] == expected[name]
            for model in "chat", "tuned":
                status = complete(url, headers, model=model).status_code
                assert status == (200 if model in expected[name] else 404)
            assert httpx.post(f"{url}/reset_prefix_cache", headers=headers).status_code == 403
        assert complete(url, given["tuned"]).status_code == 400
        assert "embed" not in complete(url, given["chat"], model="other").text
        assert httpx.post(f"{url}/reset_prefix_cache", headers=admin).is_success


@pytest.mark.parametrize("shares", [False, True])
def test_a_key_hits_another_s_cache_only_if_the_operator_allows_it(path, tiny_model, shares):
    first, second = add_key(path, "a"), add_key(path, "b")
    options = {"keys_file": str(path), "api_key": ["k"], "share_prefix_cache": shares}
    with serving(load_generator(tiny_model), **options) as url:

        def cached(headers, **more):
            usage = complete(url, headers, prompt=[7] * 40, **more).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert [cached(first), cached(first), cached(second)] == [0, 39, 39 * shares]
        assert cached({"x-api-key": "k"}, cache_salt="('a', '')") == 0


def test_stored_responses_files_and_batches_are_their_key_s_alone(path, tmp_path):
    ours, theirs = add_key(path, "a", "--model", "tiny"), add_key(path, "b")
    options = {"keys_file": str(path), "batch_dir": str(tmp_path / "batches")}
    lines = [
        {"custom_id": model, "url": "/v1/completions", "body": {"prompt": "a", "model": model}}
        for model in ("tiny", "other")
    ]
    with serving(scripted_generator([50]), enable_responses_store=True, **options) as url:
        owner, other = client_of(url, ours), client_of(url, theirs)
        response = owner.responses.create(model="tiny", input="a", max_output_tokens=16)
        file = owner.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        asked = {
            "input_file_id": file.id,
            "endpoint": "/v1/completions",
            "completion_window": "24h",
        }
        batch = owner.batches.create(**asked)
        wait_until(lambda: owner.batches.retrieve(batch.id).status == "completed")
        result = owner.batches.retrieve(batch.id).output_file_id
        reference = [{"type": "item_reference", "id": response.output[0].id}]
        brief = {"model": "tiny", "max_output_tokens": 16}
        for attempt in [
            lambda x: x.responses.retrieve(response.id),
            lambda x: x.responses.create(input="b", previous_response_id=response.id, **brief),
            lambda x: x.responses.create(input=reference, **brief),
            lambda x: x.files.content(result),
            lambda x: x.batches.retrieve(batch.id),
            lambda x: x.files.delete(result),
        ]:
            with pytest.raises(openai.NotFoundError):
                attempt(other)
            attempt(owner)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(**asked)
        metrics = httpx.get(f"{url}/metrics").text
        assert 'key_tokens_total{key="a",kind="prompt",model_name="tiny"}' in metrics
    with serving(scripted_generator([50]), **options) as url:
        owner, other = client_of(url, ours), client_of(url, theirs)
        assert [len(each.batches.list().data) for each in (owner, other)] == [1, 0]
        assert [len(each.files.list().data) for each in (owner, other)] == [2, 0]


def test_one_key_s_responses_push_out_only_its_own(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_BYTES", 100)
    store = response_store.ResponseStore()
    for at, owner in enumerate("a" + "b" * 20):
        store.add(response_store.Entry(owner, "item", str(at), "x" * 20))
    assert [each.id for each in store.follow(None)] == ["0", "17", "18", "19", "20"]


def test_a_flood_that_fills_the_seats_and_the_queue_keeps_no_other_key_out(path):
    flood, other = add_key(path, "a"), add_key(path, "b")
    generator = scripted_generator([50], 0.002, max_num_seqs=8)
    with (
        serving(generator, keys_file=str(path), max_num_queued_reqs=16) as url,
        ExitStack() as stack,
    ):
        for _ in range(2):
            body = ENDLESS | {"n": 8}
            stack.enter_context(
                httpx.stream("POST", f"{url}/v1/completions", json=body, headers=flood)
            )
        wait_until(lambda: len(generator.engine.scheduler.running) == 8)
        assert complete(url, flood).status_code == 503
        assert complete(url, other).is_success


def test_replies_keep_their_bits_while_keys_share(path, tiny_model):
    everyone = [
        add_key(path, name, "--weight", weight) for name, weight in {"a": 1, "b": 3}.items()
    ]
    generator = load_generator(tiny_model, max_num_seqs=4, max_num_batched_tokens=16)
    with serving(generator, keys_file=str(path)) as url, ThreadPoolExecutor(12) as clients:

        def answer(at, headers):
            body = {"prompt": [5 + at] * 9 * (at + 1), "max_tokens": 20, "seed": at, "logprobs": 2}
            return complete(url, headers, **body, ignore_eos=True).json()["choices"]

        together = list(clients.map(answer, range(12), everyone * 6))
        assert generator.engine.scheduler._shared_steps
        assert together == [answer(at, everyone[1 - at % 2]) for at in range(12)]


def test_keys_cannot_go_with_the_slo_policy(path, tiny_model):
    add_key(path, "a")
    flags = "--keys-file", path, "--scheduling-policy", "slo"
    with pytest.raises(PlanchaError, match="shares by weight"), offering(tiny_model, *flags):
        pass
