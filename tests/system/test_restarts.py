"""A server with a disk tier is killed at random moments, and its files are damaged."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from tests.support.models import random_tokens
from tests.support.servers import launched, wait_until

KILLS = 6


def ask(url, prompt):
    body = {"prompt": prompt, "max_tokens": 40, "seed": 1, "logprobs": 3, "ignore_eos": True}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_kills_and_damage_change_no_answer(deep_model, tmp_path):
    rng = random.Random(0)
    batches = [[random_tokens(400, 8 * kill + i) for i in range(8)] for kill in range(KILLS)]
    with launched(deep_model) as (url, _, _):
        expected = [[ask(url, prompt)[0] for prompt in batch] for batch in batches]

    def ask_until_killed(url, batch):
        with suppress(httpx.TransportError):
            for prompt in batch:
                ask(url, prompt)

    def saved():
        return {path.name for path in tmp_path.glob("*/*")}

    cached = []
    for kill in range(KILLS + 1):
        with launched(deep_model, "--kv-disk-dir", tmp_path) as (url, process, _):
            if kill:
                answers, counts = zip(*(ask(url, each) for each in batches[kill - 1]), strict=True)
                assert list(answers) == expected[kill - 1]
                cached += counts
            if kill == KILLS:
                break
            # The last prompt is never sent, and the kill comes while the others are being saved.
            pages = len(saved()) + rng.randrange(6 * 12)
            with ThreadPoolExecutor(1) as client:
                client.submit(ask_until_killed, url, batches[kill][:-1])
                wait_until(lambda pages=pages: len(saved()) >= pages)
                process.kill()
        newest = sorted(tmp_path.glob("*/*"), key=lambda path: path.stat().st_mtime)[-30:]
        for path in rng.sample(newest, min(2, len(newest))):
            with path.open("r+b") as file:
                file.seek(rng.randrange(1 + path.stat().st_size))
                file.write(b"damage")
    # Some prompts were saved whole, some in part, and some not at all.
    assert {0, 384} < set(cached)
