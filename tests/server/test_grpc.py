import hashlib
import io
import signal
import zipfile

import grpc
import pytest
import tokenizers
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import vllm_engine_pb2 as messages
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2

from plancha import LLM, SamplingParams
from tests.support.keys import add_key
from tests.support.models import byte_ids, byte_tokenizer
from tests.support.servers import launched, wait_until

KEY = [("authorization", "Bearer k")]
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def connect(url):
    channel = grpc.insecure_channel(url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)])
    return vllm_engine_pb2_grpc.VllmEngineStub(channel), health_pb2_grpc.HealthStub(channel)


def generate(engine, metadata=KEY, **fields):
    return engine.Generate(messages.GenerateRequest(**{"text": "hi"} | fields), metadata=metadata)


def status(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name


def is_serving(health):
    request = health_pb2.HealthCheckRequest(service="vllm.grpc.engine.VllmEngine")
    return health.Check(request).status == health_pb2.HealthCheckResponse.SERVING


@pytest.fixture(scope="module")
def stubs(tiny_model):
    with launched(tiny_model, "--grpc", "--api-key", "k") as (url, *_):
        yield connect(url)


@pytest.mark.parametrize("stream", [False, True])
def test_generate_gives_what_the_python_api_does(stubs, tiny_model, stream):
    settings = {"n": 2, "seed": 3, "max_tokens": 8, "logprobs": 2, "prompt_logprobs": 0}
    [expected] = LLM(tiny_model).generate("hi", SamplingParams(**settings))
    replies = list(generate(stubs[0], sampling_params=settings, stream=stream))
    for output in expected.outputs:
        [whole] = [
            r.complete
            for r in replies
            if r.HasField("complete") and r.complete.index == output.index
        ]
        chunks = [r.chunk for r in replies if r.HasField("chunk") and r.chunk.index == output.index]
        assert (whole.output_ids, whole.finish_reason) == (output.token_ids, output.finish_reason)
        assert sum(whole.output_logprobs.token_logprobs) == output.cumulative_logprob
        assert whole.input_logprobs.token_ids == expected.prompt_token_ids
        assert [t for chunk in chunks for t in chunk.token_ids] == output.token_ids * stream


def test_constraints_stops_and_embeddings(stubs, tiny_model):
    engine, _ = stubs
    [reply] = generate(engine, sampling_params={"choice": {"choices": ["yes!"]}, "stop": ["s"]})
    assert (reply.complete.output_ids, reply.complete.matched_stop_str) == (byte_ids("yes"), "s")
    embedded = engine.Embed(messages.EmbedRequest(tokenized={"input_ids": [5, 6]}), metadata=KEY)
    assert embedded.embedding == LLM(tiny_model).embed([5, 6])[0].outputs.embedding


def test_the_key_guards_all_but_health_and_bad_input_is_named(stubs):
    engine, health = stubs
    assert is_serving(health) and engine.HealthCheck(messages.HealthCheckRequest()).healthy
    assert status(lambda: list(generate(engine, metadata=[]))) == "UNAUTHENTICATED"
    assert status(lambda: engine.GetModelInfo(messages.GetModelInfoRequest())) == "UNAUTHENTICATED"
    for fields in (
        {"text": "a" * 2000},
        {"sampling_params": {"top_p": 2}},
        {"sampling_params": {"top_p": float("nan")}},
        {"kv_transfer_params_json": "{}"},
    ):
        assert status(lambda fields=fields: list(generate(engine, **fields))) == "INVALID_ARGUMENT"


def test_information(stubs):
    engine, _ = stubs
    model = engine.GetModelInfo(messages.GetModelInfoRequest(), metadata=KEY)
    assert (model.model_type, model.vocab_size, model.eos_token_ids) == ("llama", 300, [1])
    assert engine.GetServerInfo(messages.GetServerInfoRequest(), metadata=KEY).block_size == 32
    assert engine.FlushCache(common_pb2.FlushCacheRequest(), metadata=KEY).success
    chunks = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest(), metadata=KEY))
    content = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(content).hexdigest()
    sent = tokenizers.Tokenizer.from_buffer(
        zipfile.ZipFile(io.BytesIO(content)).read("tokenizer.json")
    )
    assert sent.get_vocab() == byte_tokenizer().get_vocab()


def test_abort_cancel_and_drain(small_model):
    with launched(small_model, "--grpc", "--threads", 1) as (url, process, _):
        engine, health = connect(url)

        def started(name, **settings):
            replies = generate(
                engine, request_id=name, sampling_params=ENDLESS | settings, stream=True
            )
            next(replies)
            return replies

        def running():
            return engine.GetLoads(messages.GetLoadsRequest()).loads[0].num_running_reqs

        aborted, cancelled = started("a"), started("b")
        assert running() == 2
        engine.Abort(messages.AbortRequest(request_ids=["a"]))
        assert list(aborted)[-1].complete.finish_reason == "abort"
        cancelled.cancel()
        wait_until(lambda: running() == 0)

        # The endless one keeps the server draining for as long as the test needs.
        endless, draining = started("c"), started("d", max_tokens=30)
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_serving(health))
        assert status(lambda: list(generate(engine))) == "UNAVAILABLE"
        assert list(draining)[-1].complete.completion_tokens == 30
        endless.cancel()
        assert process.wait(30) == 0


def test_named_keys_have_their_limits_and_their_own_requests(tiny_model, tmp_path):
    path = tmp_path / "keys"
    limited, other, barred = (
        list(add_key(path, *words.split()).items())
        for words in ("a --concurrency 1", "b", "c --model other")
    )
    with launched(tiny_model, "--grpc", "--keys-file", path, "--enable-log-requests") as found:
        engine, _ = connect(found[0])
        body = {
            "request_id": "mine",
            "stream": True,
            "sampling_params": ENDLESS | {"n": 64, "max_tokens": 1000},
        }
        next(stream := generate(engine, limited, **body))
        engine.Abort(messages.AbortRequest(request_ids=["mine"]), metadata=other)
        assert status(lambda: list(generate(engine, limited))) == "RESOURCE_EXHAUSTED"
        assert status(lambda: list(generate(engine, barred))) == "PERMISSION_DENIED"
        stream.cancel()
        line = next(line for line in found[1].stderr if "id=mine" in line)
        assert "key=a method=GRPC" in line and "outcome=aborted sequences=64" in line
