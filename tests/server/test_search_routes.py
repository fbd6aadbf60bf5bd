"""The routes for embeddings, classes and scores, with four models on one port."""

import json

import cohere
import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families

from plancha import LLM, PoolingParams
from tests.support.encoders import TEXTS, vectors, write_reranker
from tests.support.servers import offering

QUERY, LONG = "who jumps?", "a " * 500


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    labels = dict(enumerate(["bad", "fair", "good"]))
    return write_reranker(tmp_path_factory.mktemp("classifier"), num_labels=3, id2label=labels)


@pytest.fixture(scope="module")
def url(tiny_model, tiny_embedder, tiny_reranker, classifier):
    with offering(tiny_model, classifier, tiny_reranker, tiny_embedder) as (url, _):
        yield url


@pytest.fixture(scope="module")
def post(url):
    def post(path, status=200, **body):
        reply = httpx.post(url + path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    return post


@pytest.fixture(scope="module")
def scores(tiny_reranker):
    return [each.outputs.score for each in LLM(tiny_reranker).score(QUERY, TEXTS)]


def test_each_route_finds_the_model_that_was_trained_for_it(
    post, tiny_model, tiny_embedder, tiny_reranker, classifier
):
    assert post("/v1/completions", prompt="a")["model"] == str(tiny_model)
    assert post("/v1/embeddings", input="a")["model"] == str(tiny_embedder)
    assert post("/v1/rerank", query="a", documents=["b"])["model"] == str(tiny_reranker)
    assert post("/classify", input="a")["model"] == str(classifier)
    refusal = post("/v1/chat/completions", 400, model=str(tiny_embedder), messages=[])
    assert "cannot generate" in refusal["error"]["message"]


def test_openai_takes_2048_inputs(url, post, tiny_embedder):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    reply = client.embeddings.create(model=str(tiny_embedder), input=TEXTS + ["a"] * 2044)
    assert [each.embedding for each in reply.data[:4]] == vectors(LLM(tiny_embedder))
    assert reply.data[-1].embedding == reply.data[1].embedding and reply.data[-1].index == 2047
    assert "2048" in post("/v1/embeddings", 400, input=["a"] * 2049)["error"]["message"]


@pytest.mark.parametrize("ids", [[9906, 1917], [64, 65]])
def test_tiktokens_ids_get_the_setting_that_stops_them(post, ids):
    assert (
        "check_embedding_ctx_length=False"
        in post("/v1/embeddings", 400, input=[ids])["error"]["message"]
    )
    assert post("/v1/embeddings", input=[[0, 64, 65, 2]]) and post(
        "/v1/embeddings", input=[64], add_special_tokens=False
    )


@pytest.mark.parametrize("version", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_rerank(url, scores, tiny_reranker, version):
    client = version("unused", base_url=url)
    reply = client.rerank(model=str(tiny_reranker), query=QUERY, documents=TEXTS, top_n=3)
    best = sorted(enumerate(scores), key=lambda each: -each[1])[:3]
    assert [(each.index, each.relevance_score) for each in reply.results] == best


def test_cohere_embeds_and_shortens_documents(url, post, tiny_embedder, tiny_reranker):
    client = cohere.ClientV2("unused", base_url=url)
    reply = client.embed(
        model=str(tiny_embedder), texts=TEXTS, input_type="search_query", embedding_types=["float"]
    )
    assert reply.embeddings.float_ == vectors(LLM(tiny_embedder))
    cut = client.rerank(model=str(tiny_reranker), query="q", documents=[LONG], max_tokens_per_doc=3)
    [short] = post("/v1/rerank", query="q", documents=[{"text": "a a a"}])["results"]
    assert cut.results[0].relevance_score == short["relevance_score"]
    assert short["document"] == {"text": "a a a"}


@pytest.mark.parametrize(
    "names",
    [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")],
)
def test_scores_come_under_each_of_vllms_names(post, scores, names):
    for queries in (QUERY, [QUERY], [QUERY] * 4):
        reply = post("/v1/score", **dict(zip(names, (queries, TEXTS), strict=True)))
        assert [each["score"] for each in reply["data"]] == scores


def test_an_embedder_scores_by_cosine(post, tiny_embedder):
    query, *others = np.array(vectors(LLM(tiny_embedder), [QUERY, *TEXTS]))
    reply = post("/score", model=str(tiny_embedder), queries=QUERY, documents=TEXTS)
    np.testing.assert_allclose([each["score"] for each in reply["data"]], others @ query, atol=1e-6)


def test_classes_as_vllm_and_tei_give_them(post, classifier):
    expected = [each.outputs.probs for each in LLM(classifier).classify(TEXTS)]
    data = post("/classify", input=TEXTS)["data"]
    assert [each["probs"] for each in data] == expected
    batch = post("/predict", inputs=[[text] for text in TEXTS])
    assert [each[0] for each in batch] == [
        {"label": x["label"], "score": max(x["probs"])} for x in data
    ]
    assert post("/predict", inputs=TEXTS[0]) == batch[0] != post("/predict", inputs=TEXTS[:2])
    assert {each["label"] for each in batch[0]} == {"bad", "fair", "good"}


def test_teis_embeddings_ranks_and_description(url, post, scores, tiny_embedder, tiny_reranker):
    llm = LLM(tiny_embedder)
    assert InferenceClient(f"{url}/embed").feature_extraction(TEXTS).tolist() == vectors(llm)
    raw = vectors(llm, pooling_params=PoolingParams(use_activation=False, dimensions=5))
    assert post("/embed", inputs=TEXTS, normalize=False, dimensions=5) == raw
    ranks = post("/rerank", query=QUERY, texts=TEXTS, return_text=True)
    assert ranks == [
        {"index": at, "score": scores[at], "text": TEXTS[at]} for at in np.argsort(scores)[::-1]
    ]
    logit = post("/rerank", query=QUERY, texts=TEXTS, raw_scores=True)[0]["score"]
    assert 1 / (1 + np.exp(-logit)) == pytest.approx(ranks[0]["score"], abs=1e-6)
    kinds = [
        httpx.get(f"{url}/info", params={"model": str(each)}).json()["model_type"]
        for each in (tiny_embedder, tiny_reranker)
    ]
    assert kinds[0] == {"embedding": {"pooling": "mean"}} and "reranker" in kinds[1]


def test_pooling_gives_each_tokens_state(post):
    rows = post("/pooling", input="abc", task="token_embed", use_activation=False)["data"][0][
        "data"
    ]
    [whole] = post("/pooling", input="abc", use_activation=False)["data"]
    np.testing.assert_allclose(np.mean(rows, axis=0), whole["data"], atol=1e-6)
    assert len(rows) == 5


@pytest.mark.parametrize(
    ("path", "body", "asking"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, {"truncate_prompt_tokens": -1}),
        ("/classify", {"input": LONG}, {"truncate_prompt_tokens": 9}),
        ("/v2/rerank", {"query": LONG, "documents": [LONG]}, {"truncate_prompt_tokens": -1}),
        ("/embed", {"inputs": LONG}, {"truncate": True, "truncation_direction": "Left"}),
        ("/rerank", {"query": "a", "texts": [LONG]}, {"truncate": True}),
        ("/v2/embed", {"texts": [LONG]}, {"truncate": "END"}),
        ("/api/embed", {"input": LONG}, {"truncate": True}),
    ],
)
def test_long_text_is_refused_with_the_field_that_would_cut_it(url, post, path, body, asking):
    refusal = httpx.post(url + path, json=body)
    assert refusal.is_client_error and "398" in refusal.text and next(iter(asking)) in refusal.text
    assert post(path, **body, **asking)


def test_the_operator_can_make_truncation_the_default_and_teis_root_embeds(tiny_embedder):
    with offering(tiny_embedder, "--auto-truncate") as (url, _):
        assert httpx.post(url, json={"inputs": LONG}).json() == vectors(
            LLM(tiny_embedder), "a " * 396
        )
        assert httpx.post(url, json={"inputs": LONG, "truncate": False}).status_code == 422
        assert httpx.get(f"{url}/health_generate").is_success


ODD_VALUES = [
    None,
    "",
    [],
    [[]],
    {},
    7,
    -1,
    True,
    [7],
    [None],
    [{}],
    ["a", 7],
    [["a"] * 3],
    "\ud800",
    1 << 70,
]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/rerank",
            {"query": "a", "documents": ["b"], "top_n": 1, "max_tokens_per_doc": 1, "model": None},
        ),
        (
            "/score",
            {"queries": "a", "documents": "b", "truncate_prompt_tokens": 9, "instruction": "a"},
        ),
        ("/pooling", {"input": "a", "task": "embed", "dimensions": 1, "prompt_name": None}),
        ("/predict", {"inputs": "a"}),
        ("/embed", {"inputs": "a"}),
        ("/v2/embed", {"texts": ["a"], "max_tokens": 1}),
        ("/api/embed", {"input": "a", "keep_alive": 1}),
        (
            "/api/generate",
            {
                "prompt": "a",
                "options": {"num_predict": 1},
                "context": [5],
                "format": "",
                "think": False,
            },
        ),
        (
            "/api/chat",
            {
                "messages": [{"role": "user", "content": "a"}],
                "options": {"num_predict": 1},
                "tools": [],
            },
        ),
        ("/api/show", {"model": "a"}),
    ],
)
def test_no_odd_value_is_the_servers_fault(url, path, body):
    with httpx.Client(headers={"content-type": "application/json"}) as client:
        for field in body.keys() - {"options"}:
            for value in ODD_VALUES:
                reply = client.post(url + path, content=json.dumps(body | {field: value}))
                assert reply.status_code < 500, (field, value, reply.text)


def test_metrics_are_labelled_by_model(url, post, tiny_model, tiny_embedder):
    def prompt_tokens():
        families = list(text_string_to_metric_families(httpx.get(f"{url}/metrics").text))
        assert len({each.name for each in families}) == len(families)
        [found] = [each.samples for each in families if each.name == "vllm:prompt_tokens"]
        return {sample.labels["model_name"]: sample.value for sample in found}

    before = prompt_tokens()
    post("/v1/embeddings", input="abc")
    assert prompt_tokens() == before | {str(tiny_embedder): before[str(tiny_embedder)] + 5}
    assert len(before) == 4
