"""Servers behind the real vllm-router."""

import os
import random
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support.models import SMALL, random_tokens
from tests.support.servers import answers_ok, free_port, launched, running, scrape, wait_until
from tests.support.texts import PROSE

DOCUMENTS = ["".join(random.Random(at).choices("abcdefgh ", k=400)) for at in range(9)]
# As docs/fleets.md advises. By default the router runs out of tries before it shuns a replica.
FAILOVER = "--cb-failure-threshold", 3, "--retry-max-retries", 10


@contextmanager
def router(*flags):
    url = f"http://127.0.0.1:{(port := free_port())}"
    own = f"""--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --log-level warning
        --prometheus-port {free_port()} --worker-startup-check-interval 1"""
    with running(Path(sys.executable).with_name("vllm-router"), *own.split(), *flags):
        wait_until(lambda: answers_ok(f"{url}/health"))
        yield url


def complete(url, prompt, **fields):
    body = {"model": "m", "prompt": prompt, "max_tokens": 8, "seed": 1, "ignore_eos": True} | fields
    response = httpx.post(f"{url}/v1/completions", json=body, timeout=120)
    assert response.is_success, response.text
    # Logprobs have 32 bits. The router writes them again, with another last digit of 64.
    return response.json(parse_float=np.float32)


def replica(model, *flags):
    environment = os.environ | {"PLANCHA_KV_PEER_KEY": "sixteen letters!"}
    return launched(model, "--served-model-name", "m", "--threads", 1, *flags, env=environment)


def hit_rate(model, policy):
    with replica(model) as (one, *_), replica(model) as (two, *_):
        with router("--worker-urls", one, two, "--policy", policy) as url:
            for at, document in enumerate(DOCUMENTS * 4):
                complete(url, f"{document} Question {at}")
        totals = [scrape(one), scrape(two)]
    hits, asked = (
        sum(each[f"prefix_cache_{k}_total"] for each in totals) for k in ("hits", "queries")
    )
    print(
        f"{policy}: {hits / asked:.0%}; each had {[each['prompt_tokens_total'] for each in totals]}"
    )
    return hits / asked


def test_cache_aware_routing_gets_more_hits(tiny_model):
    assert hit_rate(tiny_model, "cache_aware") > hit_rate(tiny_model, "round_robin") + 0.1


def test_the_router_follows_the_kv_events(tiny_model):
    rng, flags = random.Random(0), ["--kv-event-block-size", 32]
    with ExitStack() as stack:
        urls = []
        for _ in range(2):
            live, past = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
            ends = (
                "--kv-events-config.endpoint",
                f"@{live}",
                "--kv-events-config.replay_endpoint",
                past,
            )
            urls.append(url := stack.enter_context(replica(tiny_model, *ends))[0])
            flags += [
                "--kv-event-source",
                f"{url}={live}",
                "--kv-event-replay-source",
                f"{url}={past}",
            ]
        flags += ["--policy", "kv_aware", "--kv-event-model", "m"]
        front = stack.enter_context(router("--worker-urls", *urls, *flags))

        def finds_the_pages():
            prompts = [random_tokens(200, rng.random()) for _ in range(20)]
            # It sees none of these, so only the events can tell it where they are.
            for prompt in prompts:
                complete(rng.choice(urls), prompt)
            usages = [complete(front, prompt)["usage"] for prompt in prompts]
            return {each["prompt_tokens_details"]["cached_tokens"] for each in usages} == {199}

        wait_until(finds_the_pages)  # as its subscriptions take a moment


@pytest.mark.parametrize("policy", ["round_robin", "cache_aware"])
def test_a_replica_that_is_stopped_under_load_loses_no_request(tiny_model, policy):
    done = threading.Event()

    def keep_asking(url, prompt):
        texts = []
        while not done.is_set():
            texts.append(complete(url, prompt, max_tokens=300)["choices"][0]["text"])
        return texts

    with (
        replica(tiny_model) as (one, first, _),
        replica(tiny_model) as (two, second, _),
        router("--worker-urls", one, two, "--policy", policy, *FAILOVER) as url,
        ThreadPoolExecutor(len(DOCUMENTS)) as clients,
    ):
        load = [clients.submit(keep_asking, url, each) for each in DOCUMENTS]
        try:
            wait_until(
                lambda: sum(scrape(each)["prompt_tokens_total"] for each in (one, two)) > 8000
            )
            (victim, going), (_, staying) = sorted(
                [(first, one), (second, two)],
                key=lambda each: -scrape(each[1])["prompt_tokens_total"],
            )
            wait_until(lambda: scrape(going)["num_requests_running"])
            victim.terminate()
            assert victim.wait(30) == 0
            served = scrape(staying)["request_success_totallength"]
            wait_until(lambda: scrape(staying)["request_success_totallength"] > served + 20)
        finally:
            done.set()
        assert [len(set(each.result())) for each in load] == [1] * len(DOCUMENTS)


def test_a_lone_client_outlives_the_replica_that_has_its_prefix(tiny_model):
    """Every retry goes to that replica, and no other client's failures help to open its breaker."""
    with (
        replica(tiny_model) as (one, first, _),
        replica(tiny_model) as (two, second, _),
        router("--worker-urls", one, two, "--policy", "cache_aware", *FAILOVER) as url,
    ):
        expected = complete(url, DOCUMENTS[0])["choices"]
        victim = first if scrape(one)["prompt_tokens_total"] else second
        victim.terminate()
        assert victim.wait(30) == 0
        assert complete(url, DOCUMENTS[0])["choices"] == expected


def test_prefill_and_decode_give_the_bits_of_one_server():
    prompts = [PROSE[at * 1500 : at * 1500 + 300 * (at + 1)] for at in range(4)]
    fields = {"logprobs": 5, "max_tokens": 16}
    with replica(SMALL) as (url, *_):
        expected = [complete(url, prompt, **fields)["choices"] for prompt in prompts]
    with replica(SMALL, "--kv-peer-address", "127.0.0.1:0") as (prefill, process, log):
        peer = re.search(r"Pages for peers: (\S+)", log)[1]
        with (
            replica(SMALL, "--kv-peers", peer) as (decode, *_),
            router("--vllm-pd-disaggregation", "--prefill", prefill, "--decode", decode) as url,
        ):
            assert [complete(url, each, **fields)["choices"] for each in prompts[:3]] == expected[
                :3
            ]
            totals = scrape(decode)
            # The last token's logits are needed, so it is computed where they are sampled.
            assert totals["prompt_tokens_total"] - totals["prompt_tokens_cached_total"] == 3

            asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            handshake = complete(prefill, prompts[3], **asked)["kv_transfer_params"]
            process.kill()
            process.wait()
            reply = complete(decode, prompts[3], kv_transfer_params=handshake, **fields)
            assert reply["choices"] == expected[3]


def test_one_of_two_prefill_servers_may_be_killed(tiny_model):
    serves = "--kv-peer-address", "127.0.0.1:0"
    with (
        replica(tiny_model, *serves) as (one, first, log),
        replica(tiny_model, *serves) as (two, _, other),
    ):
        peers = re.findall(r"Pages for peers: (\S+)", log + other)
        with replica(tiny_model, "--kv-peers", *peers) as (decode, *_):
            pools = "--prefill", one, "--prefill", two, "--decode", decode
            checks = "--health-check-interval-secs", 1, "--health-failure-threshold", 1
            with router(
                "--vllm-pd-disaggregation", *pools, "--policy", "round_robin", *checks
            ) as url:
                first.kill()
                # It does not retry a prefill, so requests fail until its health check notices.
                body, route = {"model": "m", "prompt": "a"}, f"{url}/v1/completions"
                wait_until(lambda: all(httpx.post(route, json=body).is_success for _ in range(4)))
                for document in DOCUMENTS:
                    complete(url, document)
            fetched = scrape(decode)["external_prefix_cache_hits_total"]
    assert fetched > 0.99 * sum(map(len, DOCUMENTS))
