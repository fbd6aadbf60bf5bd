"""What follows the last layer, against sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from plancha import LLM, ModelError, PoolingParams, RequestError
from plancha.models.pooler import MODES
from tests.support.encoders import TEXTS, vectors, write_encoder
from tests.support.models import TINY, byte_ids, edited_copy, randomise

PROMPTS = {"query": "Find: ", "document": "A passage. "}
PAIR_TEMPLATE = (
    "{% for m in messages %}{% if m.role in ('system', 'query', 'document') %}"
    "<turn>{{ m.role }}: {{ m.content }}{% endif %}{% endfor %}<turn>Verdict:"
)
YES, NO = byte_ids("yn")


def save(folder, base, *stages, **options):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[modules.Transformer(str(base)), *stages], **options)
    model.save(str(folder), create_model_card=False)
    return model


def scores(llm, query="who jumps?", texts=TEXTS, **options):
    return [each.outputs.score for each in llm.score(query, texts, **options)]


@pytest.fixture
def padded_model(tiny_model, tmp_path):
    return edited_copy(tiny_model, tmp_path / "base", "tokenizer_config.json", pad_token="</s>")


@pytest.mark.parametrize("includes", [True, False])
def test_every_mode_and_prompts(tiny_embedder, tmp_path, includes):
    pooling = modules.Pooling(96, tuple(MODES)[::-1], include_prompt=includes)
    theirs = save(tmp_path, tiny_embedder, pooling, prompts=PROMPTS, default_prompt_name="document")
    llm = LLM(tmp_path)
    np.testing.assert_allclose(vectors(llm), theirs.encode(TEXTS), atol=1e-3)
    queries = vectors(llm, pooling_params=PoolingParams(prompt_name="query"))
    np.testing.assert_allclose(queries, theirs.encode_query(TEXTS), atol=1e-3)
    similarities = theirs.similarity(
        theirs.encode_query("who jumps?"), theirs.encode_document(TEXTS)
    )
    np.testing.assert_allclose(scores(llm), similarities[0], atol=1e-5)
    with pytest.raises(RequestError, match="no prompt 'other'; it has"):
        llm.embed("a", pooling_params=PoolingParams(prompt_name="other"))


def test_embedding_gemmas_layout_with_a_length_and_fewer_dimensions(tmp_path):
    layers = modules.Dense(96, 200), modules.LayerNorm(200), modules.Dense(200, 64, False, None)
    base = write_encoder(tmp_path / "base", "gemma3_text")
    theirs = save(tmp_path / "m", base, modules.Pooling(96), *layers, modules.Normalize())
    edited_copy(tmp_path / "m", tmp_path / "short", "sentence_bert_config.json", max_seq_length=50)
    np.testing.assert_allclose(vectors(LLM(tmp_path / "m")), theirs.encode(TEXTS), atol=1e-4)
    theirs.max_seq_length = 50
    ours = vectors(
        LLM(tmp_path / "short"),
        pooling_params=PoolingParams(dimensions=8, truncate_prompt_tokens=-1),
    )
    np.testing.assert_allclose(
        ours, theirs.encode(TEXTS, truncate_dim=8, normalize_embeddings=True), atol=1e-4
    )


@pytest.mark.parametrize("mode", ["lasttoken", "cls", ("max", "weightedmean")])
def test_a_decoder_with_no_head_embeds_unasked(padded_model, tmp_path, mode):
    theirs = save(tmp_path / "m", padded_model, modules.Pooling(96, mode), modules.Normalize())
    llm = LLM(tmp_path / "m")
    np.testing.assert_allclose(vectors(llm), theirs.encode(TEXTS, batch_size=1), atol=2e-3)
    assert vectors(LLM(tmp_path / "m", max_num_batched_tokens=7)) == vectors(llm)
    with pytest.raises(RequestError, match="cannot generate"):
        llm.generate("a")


def test_a_decoder_reranks_by_two_logits_through_its_template(padded_model, tmp_path):
    (padded_model / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    stages = [
        modules.Transformer(str(padded_model), transformer_task="text-generation"),
        LogitScore(YES, NO),
    ]
    theirs = CrossEncoder(
        modules=stages, prompts={"query": "Be fair."}, default_prompt_name="query"
    )
    theirs.save(str(tmp_path / "m"), create_model_card=False)
    llm, pairs = LLM(tmp_path / "m"), [("who jumps?", text) for text in TEXTS]
    np.testing.assert_allclose(scores(llm), theirs.predict(pairs, batch_size=1), atol=2e-3)

    [cut] = llm.score("who jumps?", TEXTS[2], truncate_prompt_tokens=70)
    text = llm.get_tokenizer().decode(cut.prompt_token_ids)
    assert len(cut.prompt_token_ids) == 70
    assert "who jumps?<turn>document: The quick" in text and text.endswith("<turn>Verdict:")

    as_vllm = LLM(
        padded_model, runner="pooling", hf_overrides={"classifier_from_token": ["n", "y"]}
    )
    prompted = PAIR_TEMPLATE.replace("{% for", "<turn>system: Be fair.{% for")
    assert scores(as_vllm, chat_template=prompted) == scores(llm)


def test_a_decoders_own_classifier(tiny_model, tmp_path):
    config = transformers.LlamaConfig(**TINY | {"num_labels": 3, "pad_token_id": 2})
    model = randomise(transformers.LlamaForSequenceClassification(config)).eval()
    model.save_pretrained(edited_copy(tiny_model, tmp_path))
    [ours] = LLM(tmp_path).classify("hello")
    with torch.no_grad():
        expected = model(torch.tensor([ours.prompt_token_ids])).logits[0].softmax(-1)
    np.testing.assert_allclose(ours.outputs.probs, expected, atol=2e-3)


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Sigmoid(), torch.nn.Tanh()])
def test_a_cross_encoders_activation(tiny_reranker, tmp_path, activation):
    theirs = CrossEncoder(str(tiny_reranker), activation_fn=activation)
    theirs.save(str(tmp_path), create_model_card=False)
    expected = theirs.predict([("who jumps?", text) for text in TEXTS])
    np.testing.assert_allclose(scores(LLM(tmp_path)), expected, atol=1e-4)


def test_a_chat_model_does_not_pretend_to_rank(tiny_model):
    with pytest.raises(RequestError, match="not trained to rank"):
        LLM(tiny_model).score("a", "b")


@pytest.mark.parametrize(
    ("stage", "complaint"),
    [
        ({"path": "1_X", "type": "a.b.SpladePooling"}, "'SpladePooling' module"),
        ({"path": "../x", "type": "a.Pooling"}, "outside its folder"),
        ({"path": "1_Pooling", "type": "a.Pooling"}, "no 1_Pooling/config.json"),
        ({"path": "2_Dense", "type": "a.Dense"}, "never loaded"),
    ],
)
def test_a_stage_that_cannot_be_run_is_refused(tiny_embedder, tmp_path, stage, complaint):
    (edited_copy(tiny_embedder, tmp_path) / "2_Dense").mkdir()
    (tmp_path / "2_Dense/config.json").write_text("{}")
    (tmp_path / "modules.json").write_text(
        json.dumps([{"path": "", "type": "a.Transformer"}, stage])
    )
    with pytest.raises(ModelError, match=complaint):
        LLM(tmp_path)
