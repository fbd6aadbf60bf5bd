import base64
import json

import httpx
import numpy as np
import pytest
import torch
import transformers

from plancha import LLM, ModelError, RequestError
from plancha.server.protocols.vector_bytes import vector_bytes
from tests.support.loading import load_generator
from tests.support.models import edited_copy, random_tokens
from tests.support.servers import serving

PROMPTS = [random_tokens(length, length) for length in (1, 70, 200)]
DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def expected(folder, pool):
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        pooled = [pool(model(torch.tensor([each])).last_hidden_state[0]) for each in PROMPTS]
    return torch.nn.functional.normalize(torch.stack(pooled)).numpy()


def embeddings(llm, prompts=PROMPTS):
    return [result.outputs.embedding for result in llm.embed(prompts)]


def with_pooling(model, folder, **modes):
    (edited_copy(model, folder) / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    return folder


def test_the_client_gets_the_last_tokens_state(client, tiny_model):
    reply = client.embeddings.create(model="tiny", input=PROMPTS)
    ours = np.array([each.embedding for each in reply.data])
    np.testing.assert_allclose(ours, expected(tiny_model, lambda states: states[-1]), atol=2e-3)
    assert reply.usage.prompt_tokens == 271
    assert ours.tolist() == embeddings(LLM(tiny_model))
    short = client.embeddings.create(
        model="tiny", input=PROMPTS[1], dimensions=8, encoding_format="float"
    )
    np.testing.assert_allclose(
        short.data[0].embedding, ours[1, :8] / np.linalg.norm(ours[1, :8]), rtol=1e-5
    )


def test_a_mean_is_the_same_bits_however_it_is_chunked_or_preempted(tiny_model, tmp_path):
    folder = with_pooling(tiny_model, tmp_path, pooling_mode_mean_tokens=True)
    alone = [embeddings(LLM(folder), [each])[0] for each in PROMPTS]
    np.testing.assert_allclose(alone, expected(folder, lambda states: states.mean(0)), atol=2e-3)
    cramped = LLM(folder, max_num_batched_tokens=13, kv_cache_memory_bytes=200 << 10)
    assert embeddings(cramped, PROMPTS * 2) == alone * 2


def test_a_checkpoint_without_a_head_embeds_and_does_not_generate(tiny_model, tmp_path):
    transformers.AutoModel.from_pretrained(tiny_model).save_pretrained(
        edited_copy(tiny_model, tmp_path)
    )
    with pytest.raises(ModelError, match="no tensor lm_head"):
        LLM(tmp_path)
    llm = LLM(tmp_path, runner="pooling")
    assert embeddings(llm) == embeddings(LLM(tiny_model))
    with pytest.raises(RequestError, match="cannot generate"):
        llm.generate("a")


def test_messages_and_bad_input(url):
    def post(**body):
        return httpx.post(f"{url}/v1/embeddings", json=body)

    chat = post(messages=[{"role": "user", "content": "hi"}]).json()["data"]
    assert chat == post(input="<turn>user\nhi</s>").json()["data"]
    for body in ({}, {"input": []}, {"input": "a" * 256}, {"input": "a", "dimensions": 97}):
        assert post(**body).status_code == 400
    assert post(input="a" * 256, truncate_prompt_tokens=-1).json()["usage"]["total_tokens"] == 256


def test_conversations_come_alone_or_in_batches_under_either_name(url):
    def vectors(**body):
        reply = httpx.post(f"{url}/v1/embeddings", json=body).json()
        return [each["embedding"] for each in reply["data"]]

    a, b = ([{"role": "user", "content": text}] for text in "ab")
    expected = vectors(input=["<turn>user\na</s>", "<turn>user\nb</s>"])
    assert vectors(messages=[a, b]) == vectors(input=[a, b]) == expected
    assert vectors(input=a) == expected[:1]
    assert vectors(messages=a, continue_final_message=True) == vectors(input="<turn>user\na")
    [raw] = vectors(input=a, use_activation=False)
    assert [raw] == vectors(input=a, normalize=False) != expected[:1]
    np.testing.assert_allclose(raw / np.linalg.norm(raw), expected[0], rtol=1e-5)
    for body in ({"messages": a, "chat_template": "x"}, {"messages": [a, 1]}, {"input": [a, []]}):
        assert httpx.post(f"{url}/v1/embeddings", json=body).status_code == 400


def test_sagemakers_route_embeds_messages_when_the_server_only_pools(tiny_model):
    body = {"messages": [{"role": "user", "content": "hi"}]}
    with serving(load_generator(tiny_model, runner="pooling")) as url:
        invoked, embedded = (
            httpx.post(url + path, json=body).json() for path in ("/invocations", "/v1/embeddings")
        )
    assert invoked["data"] == embedded["data"]


def torch_bytes(vector, dtype, order="little"):
    numbers = torch.tensor(vector, dtype=torch.float32).to(DTYPES[dtype])
    rows = numbers.view(torch.uint8).view(len(numbers), -1)
    return (rows.flip(1) if order == "big" else rows).numpy().tobytes()


@pytest.mark.parametrize("order", ["native", "big", "little"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_encoding_has_the_bytes_that_pytorch_gives(url, dtype, order):
    def post(encoding):
        form = {"encoding_format": encoding, "embed_dtype": dtype, "endianness": order}
        return httpx.post(f"{url}/v1/embeddings", json={"input": ["a", "bc"]} | form)

    theirs = [torch_bytes(each["embedding"], dtype, order) for each in post("float").json()["data"]]
    assert [base64.b64decode(each["embedding"]) for each in post("base64").json()["data"]] == theirs
    described, bare = post("bytes"), post("bytes_only")
    assert bare.content == b"".join(theirs) and "metadata" not in bare.headers
    places = json.loads(described.headers["metadata"])["data"]
    assert [described.content[each["start"] : each["end"]] for each in places] == theirs
    assert places[1].items() >= {"shape": [96], "embed_dtype": dtype, "endianness": order}.items()


@pytest.mark.parametrize("dtype", list(DTYPES)[1:])
def test_ties_and_tiny_numbers_round_as_in_pytorch_and_large_ones_are_refused(dtype):
    steps = np.arange(-4096, 4097, dtype=np.float32)
    vector = np.concatenate([steps / 16, steps * 2**-26, -steps * 0])
    assert vector_bytes(vector, dtype, "little") == torch_bytes(vector, dtype)
    with pytest.raises(RequestError, match=dtype):
        vector_bytes(np.float32([3.4e38]), dtype, "little")
