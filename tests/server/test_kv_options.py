"""The KV cache's options, as clients see them."""

import httpx

from tests.support.loading import load_generator
from tests.support.models import random_tokens
from tests.support.servers import scrape, serving

BODY = {"prompt": random_tokens(100), "max_tokens": 4, "seed": 1}


def complete(url, **fields):
    return httpx.post(f"{url}/v1/completions", json=BODY | fields)


def test_a_priority_needs_its_policy(tiny_model, url):
    assert "--scheduling-policy priority" in complete(url, priority=1).json()["error"]["message"]
    with serving(load_generator(tiny_model, scheduling_policy="priority")) as ordered:
        assert complete(ordered, priority=-3).json()["choices"] == complete(url).json()["choices"]


def test_beam_search_is_refused_under_a_lossy_policy(tiny_model):
    with serving(load_generator(tiny_model, kv_policy="h2o")) as url:
        response = complete(url, use_beam_search=True, n=2)
    assert (response.status_code, "--kv-policy h2o" in response.text) == (400, True)


def test_tokens_from_disk_are_counted(tiny_model, tmp_path):
    for expected in (0, 96):
        generator = load_generator(tiny_model, kv_disk_dir=tmp_path)
        with serving(generator) as url:
            complete(url)
            assert scrape(url)["external_prefix_cache_hits_total"] == expected
        generator.engine.cache.tiers.disk.flush()
