"""Pages from other servers: what they save, and that no peer can change or hold up an answer."""

import socket
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from plancha import LLM, ModelError, SamplingParams
from plancha.address import Address
from plancha.kv.peer_protocol import Query
from plancha.kv.peer_server import PeerServer, listen
from plancha.kv.peers import Peers
from plancha.kv.pool import PagePool
from plancha.kv.prefix_index import Listing
from tests.support.loading import load_generator
from tests.support.models import random_tokens
from tests.support.servers import scrape, serving

KEY = "sixteen letters!"
PROMPT = random_tokens(330)
PARAMS = SamplingParams(seed=1, max_tokens=8, logprobs=5)
HOLDERS = []


@pytest.fixture(autouse=True)
def drop_holders():
    yield
    HOLDERS.clear()


def ask(llm, prompt=PROMPT):
    [output] = llm.generate(prompt, PARAMS)
    return output.num_cached_tokens, output.outputs[0].logprobs


def holder(model, prompt=PROMPT, key=KEY, **options):
    """The address of a server that has computed the prompt."""
    ask(llm := LLM(model, kv_peer_address="127.0.0.1:0", kv_peer_key=key, **options), prompt)
    HOLDERS.append(llm)
    return str(llm._generator.engine.cache.tiers.address)


def asker(model, *peers, **options):
    return LLM(model, kv_peers=peers, kv_peer_key=KEY, **options)


@pytest.fixture(scope="module")
def answer(tiny_model):
    return ask(LLM(tiny_model))[1]


@contextmanager
def relay(target, meddle):
    """A network that passes each piece from the target, with its offset, through `meddle`."""

    def pump(source, sink, change):
        offset = 0
        with suppress(OSError):
            while piece := source.recv(4096):
                sink.sendall(change(offset, piece))
                offset += len(piece)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def run():
        with listener.accept()[0] as near, socket.create_connection(Address.parse(target)) as far:
            threading.Thread(target=pump, args=[near, far, lambda _, x: x], daemon=True).start()
            pump(far, near, meddle)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=run, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "int4", "kv_policy": "prefix-sliding"}])
def test_a_peer_supplies_all_but_the_last_token(tiny_model, options):
    expected = ask(LLM(tiny_model, **options))[1]
    llm = asker(tiny_model, holder(tiny_model, **options), **options)
    assert ask(llm) == (329, expected)


def test_the_longest_prefix_is_gathered_from_several(tiny_model, answer, tmp_path):
    peers = [holder(tiny_model, PROMPT[:length]) for length in (70, 200, 130)]
    llm = asker(tiny_model, *peers, kv_disk_dir=tmp_path)
    ask(llm, PROMPT[:40])
    assert ask(llm) == (192, answer)


@pytest.mark.parametrize("pages", range(16, 40, 2))
def test_a_crowd_on_a_small_pool_gets_its_own_answers(tiny_model, pages):
    prompts = [random_tokens(100 + 17 * at, at) for at in range(12)]
    source = LLM(tiny_model, kv_peer_address="127.0.0.1:0", kv_peer_key=KEY)
    expected = [each.outputs for each in source.generate(prompts, PARAMS)]
    engine = source._generator.engine
    size = {"kv_cache_memory_bytes": pages * engine.backend.page_bytes, "max_model_len": 512}
    llm = asker(tiny_model, str(engine.cache.tiers.address), **size)
    outputs = llm.generate(prompts, PARAMS)
    assert [each.outputs for each in outputs] == expected
    assert [each.num_cached_tokens for each in outputs] == [len(each) - 1 for each in prompts]
    assert llm._generator.engine.cache.pool.available == pages


@pytest.mark.parametrize(
    ("difference", "complaint"),
    [({"key": KEY[::-1]}, "another key"), ({"kv_cache_dtype": "int8"}, "another model")],
)
def test_a_stranger_gets_and_gives_nothing(tiny_model, answer, caplog, difference, complaint):
    assert ask(asker(tiny_model, holder(tiny_model, **difference))) == (0, answer)
    assert complaint in caplog.text


def test_a_dead_peer_is_tried_once(tiny_model, answer, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        llm = asker(tiny_model, f"127.0.0.1:{closed.getsockname()[1]}")
        assert ask(llm) == (0, answer)
        ask(llm, PROMPT[::-1])
    assert caplog.text.count("Passing over the peer") == 1


FAULTS = {
    "damaged": lambda at, piece: bytes(len(piece)) if at > 50_000 else piece,
    "stalled": lambda at, piece: time.sleep(3600 * (at > 50_000)) or piece,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_transfer_keeps_the_pages_before_it(tiny_model, answer, fault):
    with relay(holder(tiny_model), FAULTS[fault]) as address:
        assert ask(asker(tiny_model, address)) == (64, answer)


def test_no_more_pages_are_taken_than_were_asked_for():
    pool = SimpleNamespace(page_tokens=1, lend=lambda *_: b"page")
    address = PeerServer(listen(Address("127.0.0.1", 0)), KEY, bytes(32), pool, None).address
    peers = Peers([address], KEY, bytes(32), page_tokens=4, page_bytes=4)
    assert len(list(peers.fetch(None, b"", range(10), 1))) == 3


def test_a_long_query_takes_no_more_memory_than_its_message():
    content = memoryview(Query(bytes(32), b"", range(1 << 20, 1 << 21)).pack())
    tracemalloc.start()
    query = Query.unpack(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert query.tokens[-1] == (1 << 21) - 1 and peak < 1.5 * len(content)


def test_a_page_that_is_reused_while_it_is_copied_is_not_lent():
    pool, tokens = PagePool(1, 2), (5, 6)
    pool.drop(pool.publish(pool.allocate(), Listing(b"hash", b"", tokens), b""), 2)
    assert pool.lend(b"", tokens, lambda page: b"page") == b"page"
    assert pool.lend(b"", tokens, lambda page: b"torn%d" % pool.allocate()) == b""


def server(model, **options):
    return serving(load_generator(model, kv_peer_key=KEY, **options))


def complete(url, **fields):
    body = {"prompt": PROMPT[:40], "max_tokens": 8, "seed": 1, "logprobs": 3} | fields
    return httpx.post(f"{url}/v1/completions", json=body).json()


def test_the_handshake_moves_even_a_short_prompt(tiny_model):
    with server(tiny_model, kv_peer_address="127.0.0.1:0") as prefill:
        reply = complete(prefill, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        handshake = reply["kv_transfer_params"]
        with server(tiny_model, kv_peers=[f"localhost:{handshake['remote_port']}"]) as decode:
            reply = complete(decode, kv_transfer_params=handshake)
            assert scrape(decode)["external_prefix_cache_hits_total"] == 39
        assert reply["choices"] == complete(prefill)["choices"]


def test_pages_wait_for_the_decode_server_while_others_are_evicted(tiny_model):
    size = {"kv_cache_memory_bytes": 8 * (20 << 10), "max_model_len": 128}
    with server(tiny_model, kv_peer_address="127.0.0.1:0", **size) as prefill:
        reply = complete(prefill, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        for seed in range(1, 6):
            complete(prefill, prompt=random_tokens(100, seed))
        handshake = reply["kv_transfer_params"]
        with server(tiny_model, kv_peers=[handshake["remote_engine_id"]]) as decode:
            usage = complete(decode, kv_transfer_params=handshake)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 39


def test_a_client_cannot_choose_whom_the_server_calls(tiny_model):
    with (
        socket.create_server(("127.0.0.1", 0)) as bait,
        server(tiny_model, kv_peers=[holder(tiny_model)]) as decode,
    ):
        named = {"remote_host": "127.0.0.1", "remote_port": bait.getsockname()[1]}
        assert complete(decode, kv_transfer_params=named)["choices"]
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"kv_peers": ["127.0.0.1:1"], "kv_peer_key": "short"}, "at least 16"),
        ({"kv_peers": ["http://127.0.0.1:1"]}, "HOST:PORT"),
        ({"kv_peers": "127.0.0.1:1"}, "a list"),
        ({"kv_peer_address": "127.0.0.1:70000"}, "HOST:PORT"),
        ({"kv_peers": ["127.0.0.1:1"], "kv_policy": "h2o"}, "kv_policy h2o"),
        ({"kv_peers": ["127.0.0.1:1"], "enable_prefix_caching": False}, "needs prefix caching"),
    ],
)
def test_what_cannot_work_is_refused(tiny_model, options, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model, **{"kv_peer_key": KEY} | options)
