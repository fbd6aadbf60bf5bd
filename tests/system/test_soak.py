"""Many clients on a small KV pool. SOAK_SECONDS lengthens it; run it with -s for the figures."""

import asyncio
import itertools
import json
import os
import random
import time
from collections import Counter

import httpx
import numpy as np

from tests.support.adapters import write_adapter
from tests.support.agents import FUNCTION, PARAMETERS
from tests.support.servers import launched, resident_bytes, scrape, wait_until
from tests.support.texts import PROSE, QUESTIONS

SECONDS = float(os.environ.get("SOAK_SECONDS", "0"))
CLIENTS = 64
REQUESTS = 96  # in each of two waves
BAD = [
    {"temperature": -1},
    {"guided_regex": "("},
    {"messages": []},
    {"max_tokens": 10**6},
    {"model": "none"},
]
EXTRAS = [
    {},
    {"n": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": PARAMETERS}}},
    {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
]


def make_job(seed):
    rng = random.Random(seed)
    content = PROSE[: rng.choice([0, 200, 600])] + rng.choice(QUESTIONS)
    return rng.choice(EXTRAS) | {
        "model": rng.choice(["base", "a", "b", "c"]),
        "messages": [{"role": "user", "content": content}],
        "max_tokens": rng.randrange(4, 48),
        "seed": seed,
        "logprobs": True,
    }


async def answer(client, job):
    """Each choice's tokens, with their logprobs."""
    response = await client.post("/v1/chat/completions", json=job)
    assert response.status_code == 200, response.text
    scores = {}
    if job.get("stream"):
        replies = [
            json.loads(line[6:])
            for line in response.text.splitlines()
            if line.startswith("data: {")
        ]
    else:
        replies = [response.json()]
    for choice in (choice for reply in replies for choice in reply["choices"]):
        scores.setdefault(choice["index"], []).extend((choice["logprobs"] or {}).get("content", ()))
    return scores


async def soak(url, process, spare_adapter):
    jobs, counts, probes, memory = list(map(make_job, range(32))), Counter(), [], []
    # A connection that the server has closed for idling would otherwise be reused now and then.
    limits = httpx.Limits(max_connections=None, keepalive_expiry=1)

    def goes_on():
        return next(turns) < REQUESTS or time.monotonic() < deadline

    async def act(rng):
        while goes_on():
            index, kind = (
                rng.randrange(len(jobs)),
                rng.choice(["answer"] * 5 + ["leave", "leave", "bad"]),
            )
            job = jobs[index] | {"stream": rng.random() < 0.5}
            if kind == "bad":
                assert (
                    await client.post("/v1/chat/completions", json=job | rng.choice(BAD))
                ).is_client_error
            else:
                try:
                    patience = rng.expovariate(0.2) if kind == "leave" else None
                    assert await asyncio.wait_for(answer(client, job), patience) == alone[index]
                    kind = "answer"
                except TimeoutError:
                    pass
            counts[kind] += 1
            if counts.total() % 16 == 0:
                await reload()

    async def watch():
        while not crowd.done():
            for path in ("/health", "/metrics"):
                started = time.monotonic()
                assert (await client.get(path)).status_code == 200
                probes.append(time.monotonic() - started)
            await asyncio.sleep(0.2)

    async def reload():
        body = {"lora_name": "c", "lora_path": spare_adapter, "load_inplace": True}
        assert (await client.post("/v1/load_lora_adapter", json=body)).is_success

    async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits) as client:
        alone = [await answer(client, job) for job in jobs]
        # The first wave takes the memory that this load needs, so the second should take no more.
        for seconds in (0, SECONDS):
            turns, deadline = itertools.count(), time.monotonic() + seconds
            seeds = range(counts.total(), counts.total() + CLIENTS)
            crowd = asyncio.gather(*(act(random.Random(seed)) for seed in seeds))
            await asyncio.gather(crowd, watch())
            memory.append(resident_bytes(process) / 1e6)
    return counts, probes, memory


def test_soak(small_model, tmp_path):
    for seed, name in enumerate("abc"):
        write_adapter(small_model, tmp_path / name, seed, size=0.02, r=8)
    flags = [
        "-q",
        "q8",
        "--served-model-name",
        "base",
        "--kv-cache-memory-bytes",
        "32M",
        "--max-model-len",
        1024,
        "--disable-log-stats",
    ]
    flags += [
        "--allow-runtime-lora-updating",
        "--max-loras",
        2,
        "--lora-modules",
        *(f"{n}={tmp_path / n}" for n in "abc"),
    ]
    with launched(small_model, *flags) as (url, process, _):
        counts, probes, memory = asyncio.run(soak(url, process, str(tmp_path / "c")))
        wait_until(lambda: scrape(url)["kv_cache_usage_perc"] == 0)
        metrics = scrape(url)
        assert httpx.get(f"{url}/load").json() == {"server_load": 0}

    print(
        f"{dict(counts)}, {metrics['num_preemptions_total']:.0f} preemptions; "
        f"probes' p99 {np.quantile(probes, 0.99) * 1e3:.0f} ms; MB by wave {np.round(memory)}"
    )
    assert len(counts) == 3 and metrics["num_preemptions_total"] > 0
    assert metrics["request_success_totalerror"] == 0
    assert memory[1] - memory[0] < 40
