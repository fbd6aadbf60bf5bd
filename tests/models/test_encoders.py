"""Encoders against transformers."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from plancha import LLM, LoRARequest, ModelError, PoolingParams, RequestError
from plancha.backends.batch import Batch, Chunk, LogitsRequest
from tests.support.backends import INSTRUCTION_SETS
from tests.support.encoders import (
    ENCODERS,
    PIECES,
    TEXTS,
    transformers_outputs,
    vectors,
    write_encoder,
)
from tests.support.logits import open_model, reference
from tests.support.models import edited_copy

RAW = PoolingParams(use_activation=False)
PAIRS = [("who jumps?", text) for text in TEXTS]
ERROR = 2e-4


def states(llm, texts=TEXTS, task="token_embed", **options):
    results = llm.encode(texts, pooling_task=task, pooling_params=RAW, **options)
    return [each.outputs.data for each in results]


def assert_close(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, atol=ERROR)


@pytest.mark.parametrize("name", ENCODERS)
def test_every_state_is_as_in_transformers_and_the_same_bits_in_any_batch(name, tmp_path):
    expected = transformers_outputs(write_encoder(tmp_path, name), TEXTS)
    for instruction_set in INSTRUCTION_SETS:
        llm = LLM(tmp_path, instruction_set=instruction_set, threads=1)
        assert_close(alone := [states(llm, text)[0] for text in TEXTS], expected)
        crowded = LLM(
            tmp_path, instruction_set=instruction_set, threads=3, max_num_batched_tokens=999
        )
        assert [each.tobytes() for each in states(crowded, TEXTS * 2)] == [
            each.tobytes() for each in alone * 2
        ]

    tokens = llm.get_tokenizer().encode(TEXTS[2])
    batch = Batch([Chunk(tokens, 0, [[]])], [LogitsRequest(0, hidden=True, rows=len(tokens))])
    assert_close([reference(open_model(tmp_path)).run(batch)[0].hidden], expected[2:3])

    rounded = LLM(tmp_path, quantization="q8")
    assert vectors(rounded)[0] == vectors(rounded, TEXTS[0])[0] != vectors(llm)[0]
    assert np.einsum("ij,ij->i", vectors(rounded), vectors(llm)).min() > 0.999


@pytest.mark.parametrize("name", [name for name in ENCODERS if name != "gemma3_text"])
def test_each_head_scores_pairs_as_in_transformers(name, tmp_path):
    head = "ForSequenceClassification"
    expected = transformers_outputs(write_encoder(tmp_path, name, head, num_labels=1), PAIRS, head)
    scores = LLM(tmp_path).score(PAIRS[0][0], TEXTS, pooling_params=RAW)
    assert_close([each.outputs.score for each in scores], expected)


@pytest.mark.parametrize("name", ["bert", "distilbert", "modernbert", "mpnet", "roberta"])
def test_the_head_of_pretraining_is_left_aside(name, tmp_path):
    expected = transformers_outputs(write_encoder(tmp_path, name, "ForMaskedLM"), TEXTS[:1])
    assert_close(states(LLM(tmp_path), TEXTS[:1]), expected)


@pytest.mark.parametrize(
    ("problem", "activation"),
    [
        (None, lambda x: x.softmax(-1)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", torch.clone),
    ],
)
def test_classes_get_the_activation_of_their_problem(problem, activation, tmp_path):
    head = "ForSequenceClassification"
    logits = transformers_outputs(
        write_encoder(tmp_path, head=head, num_labels=3, problem_type=problem), TEXTS, head
    )
    llm = LLM(tmp_path)
    assert_close(
        [each.outputs.probs for each in llm.classify(TEXTS)],
        activation(torch.tensor(np.array(logits))),
    )
    with pytest.raises(RequestError, match="3 labels"):
        llm.score("a", "b")
    with pytest.raises(RequestError, match="is a classifier"):
        llm.embed("a")


def test_tokens_are_labelled_as_in_transformers(tmp_path):
    head = "ForTokenClassification"
    expected = transformers_outputs(write_encoder(tmp_path, head=head, num_labels=5), TEXTS, head)
    assert_close(states(LLM(tmp_path), task=None), expected)


@pytest.mark.parametrize("lengths", [(3, 60), (60, 3), (40, 50), (50, 40), (45, 45)])
def test_a_pair_is_truncated_as_in_transformers(tiny_reranker, lengths):
    first, second = (letter * length for letter, length in zip(("a ", "b "), lengths, strict=True))
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_reranker)(
        first, second, truncation=True, max_length=32
    )
    [ours] = LLM(tiny_reranker).score(first, second, truncate_prompt_tokens=32)
    assert ours.prompt_token_ids == theirs["input_ids"]


def test_text_past_the_length_is_refused_with_its_index_unless_it_may_be_cut(tiny_embedder):
    llm = LLM(tiny_embedder)
    with pytest.raises(RequestError, match=r"398 tokens, but the prompt has 402 \(at index 1\)"):
        llm.embed(["a", "b " * 400])
    assert vectors(llm, "b " * 400, truncate_prompt_tokens=-1) == vectors(llm, "b " * 396)
    assert vectors(LLM(tiny_embedder, max_model_len=400), "b " * 398)


def test_a_word_list_stands_in_for_a_tokenizer(tiny_embedder, tmp_path):
    (edited_copy(tiny_embedder, tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES) + "\n", "utf-8-sig", newline="\r\n")
    texts = [*TEXTS, "[MASK] \N{SNOWMAN}"]
    assert vectors(LLM(tmp_path), texts) == vectors(LLM(tiny_embedder), texts)


def test_an_adapter_applies_as_in_peft(tiny_embedder, tmp_path):
    base = transformers.AutoModel.from_pretrained(tiny_embedder)
    config = peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    (model := peft.get_peft_model(base, config)).save_pretrained(tmp_path)
    llm = LLM(tiny_embedder)
    with torch.no_grad():
        expected = model.eval()(input_ids=torch.tensor([llm.get_tokenizer().encode(TEXTS[0])]))[0]
    assert_close(
        states(llm, TEXTS[:1], lora_request=(adapter := LoRARequest("a", 1, str(tmp_path)))),
        expected,
    )
    with pytest.raises(ModelError, match="cannot take adapters"):
        LLM(tiny_embedder, quantization="q8").embed("a", lora_request=adapter)


@pytest.mark.parametrize(
    ("options", "changes", "complaint"),
    [
        ({"runner": "generate"}, {}, "cannot generate"),
        ({"backend": "torch", "device": "cpu"}, {}, "an encoder cannot be used with the torch"),
        ({"pipeline_parallel_size": 2}, {}, "an encoder cannot be used with a model that is split"),
        ({}, {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({}, {"is_decoder": True}, "is_decoder"),
        ({}, {"hidden_act": "mish"}, "hidden_act"),
    ],
)
def test_what_cannot_apply_is_refused(tiny_embedder, tmp_path, options, changes, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(edited_copy(tiny_embedder, tmp_path, **changes), **options)


def test_nomics_own_config_is_read(tmp_path):
    expected = vectors(LLM(write_encoder(tmp_path, "nomic_bert")))
    own = {"model_type": "nomic_bert", "vocab_size": 300, "n_embd": 96, "n_head": 4, "n_inner": 160}
    own |= {
        "n_layer": 2,
        "rotary_emb_base": 1000,
        "activation_function": "swiglu",
        "prenorm": False,
    }
    (tmp_path / "config.json").write_text(json.dumps(own))
    assert vectors(LLM(tmp_path)) == expected
