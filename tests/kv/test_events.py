"""A subscriber that follows the KV events knows what is cached."""

import msgpack
import pytest
import zmq

from plancha import LLM, ModelError, SamplingParams
from plancha.kv.sequence import Sequence
from tests.support.models import random_tokens

ONE = SamplingParams(max_tokens=1)


@pytest.fixture
def llm(tiny_model, tmp_path):
    ends = {"endpoint": f"ipc://{tmp_path}/live", "replay_endpoint": f"ipc://{tmp_path}/past"}
    size = {"kv_cache_memory_bytes": 12 * (20 << 10), "max_model_len": 256}
    return LLM(tiny_model, kv_events_config=ends | {"topic": "kv@pod@tiny"}, **size)


def connected(kind, path):
    socket = zmq.Context.instance().socket(kind)
    socket.rcvtimeo, socket.linger = 10_000, 0
    socket.connect(f"ipc://{path}")
    return socket


def replayed(folder, first=0):
    with connected(zmq.DEALER, folder / "past") as dealer:
        dealer.send_multipart([b"", first.to_bytes(8, "big")])
        while (frames := dealer.recv_multipart())[-1]:
            yield frames[1:]


def cached_prefixes(batches):
    blocks = {None: ()}
    for *_, payload in batches:
        for event in msgpack.unpackb(payload)[1]:
            if event["type"] == "BlockStored":
                for at, name in enumerate(event["block_hashes"], 1):
                    own = tuple(event["token_ids"][: at * event["block_size"]])
                    blocks[name] = blocks[event["parent_block_hash"]] + own
            elif event["type"] == "BlockRemoved":
                del blocks[event["block_hashes"][0]]
            else:
                blocks = {None: ()}
    return set(blocks.values()) - {()}


def test_the_events_add_up_to_the_cache(llm, tmp_path):
    prompts = [random_tokens(64) + random_tokens(100, seed) for seed in range(1, 7)]
    llm.generate(prompts, ONE)
    cache = llm._generator.engine.cache
    prefixes = {tuple(prompt[:end]) for prompt in prompts for end in range(32, 161, 32)}
    held = {each for each in prefixes if cache.lookup(Sequence([*each, 0])).length == len(each)}
    assert cached_prefixes(replayed(tmp_path)) == held < prefixes
    llm.reset_prefix_cache()
    assert cached_prefixes(replayed(tmp_path)) == set()


def test_live_batches_are_those_that_are_replayed(llm, tmp_path):
    with connected(zmq.SUB, tmp_path / "live") as subscriber:
        subscriber.subscribe("kv@")
        for seed in range(1000):  # until the subscription has arrived
            llm.generate(random_tokens(40, seed), ONE)
            if subscriber.poll(10):
                break
        frames = subscriber.recv_multipart()
    assert frames == next(replayed(tmp_path, int.from_bytes(frames[1], "big")))


def test_salted_prompts_stay_private(llm, tmp_path):
    generator = llm._generator
    list(generator.run(generator.prepare(random_tokens(100), ONE, salt="mine")))
    assert cached_prefixes(replayed(tmp_path)) == set()


@pytest.mark.parametrize(
    "config", [{"endpoint": "nowhere"}, {"hwm": -1}, {"topic": 3}, {"publisher": "kafka"}, {"x": 1}]
)
def test_a_bad_config_is_named(tiny_model, config):
    with pytest.raises(ModelError, match=r"kv_events_config|KV events"):
        LLM(tiny_model, kv_events_config=config)
