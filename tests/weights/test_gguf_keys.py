"""Whatever in a GGUF file could change the answer is honoured, or is refused by name."""

import json

import gguf
import numpy as np
import pytest

from plancha import LLM, ModelError
from plancha.text.gguf_tokenizer import build_tokenizer
from plancha.weights.checkpoint import open_checkpoint
from plancha.weights.settings import Settings
from tests.support.gguf_files import write_gguf
from tests.support.logits import all_logits, open_model, reference
from tests.support.models import edited_copy, random_tokens, write_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_KEYS = {
    "llama.rope.scaling.type": "yarn",
    "llama.rope.scaling.factor": 4.0,
    "llama.rope.scaling.original_context_length": 128,
}


@pytest.fixture
def with_keys(tiny_model, tmp_path):
    def write(keys, tensors=None):
        def edit(writer):
            for key, value in keys.items():
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            for name, shape in (tensors or {}).items():
                writer.add_tensor(name, np.ones(shape, np.float32))

        return str(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit))

    return write


def logits(path):
    return all_logits(reference(open_model(path)), random_tokens(40))


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_fused_projections_give_the_same_bits_as_separate_ones(tmp_path, kind):
    folder = write_model(tmp_path / "model", attention_bias=True)
    fused = write_gguf(folder, tmp_path / "fused.gguf", kind, fuse_qkv=True)
    assert "blk.0.attn_qkv.bias" in [tensor.name for tensor in gguf.GGUFReader(fused).tensors]
    separate = folder if kind == "F32" else write_gguf(folder, tmp_path / "separate.gguf", kind)
    np.testing.assert_array_equal(logits(fused), logits(separate))


@pytest.mark.parametrize(
    ("keys", "config"),
    [
        ({"llama.rope.scaling.factor": 4.0}, {"rope_scaling": {"type": "linear", "factor": 4}}),
        ({"llama.rope.scale_linear": 4.0}, {"rope_scaling": {"type": "linear", "factor": 4}}),
        ({"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}, {}),
        (
            YARN_KEYS | {"llama.rope.scaling.yarn_attn_factor": 0.75},
            {"rope_scaling": YARN | {"attention_factor": 0.75}},
        ),
        (
            YARN_KEYS | {"llama.rope.scaling.yarn_attn_factor": 0.8782488562869419},
            {"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}},
        ),
        ({"llama.attention.sliding_window": 9}, {"model_type": "mistral", "sliding_window": 9}),
        (
            {"llama.attention.sliding_window": 9, "llama.attention.sliding_window_pattern": 2},
            {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        (
            {
                "llama.vocab_size": 300,
                "llama.attention.value_length": 16,
                "llama.rope.scaling.finetuned": True,
                "llama.expert_count": 0,
                "llama.attention.clamp_kqv": 0.0,
                "quantize.imatrix.file": "x",
            },
            {},
        ),
    ],
)
def test_keys_mean_what_a_config_would(with_keys, tiny_model, tmp_path, keys, config):
    folder = edited_copy(tiny_model, tmp_path / "model", **config)
    np.testing.assert_array_equal(logits(with_keys(keys)), logits(folder))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.type", "adapter"),
        ("llama.attention.causal", False),
        ("llama.attention.rope_pattern", [True, False]),
        ("llama.attention.scale", 0.5),
        ("llama.attention.temperature_scale", 0.1),
        ("llama.expert_gating_func", 2),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.logit_scale", 0.5),
        ("llama.not_yet_invented", False),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.freq_base_swa", 500.0),
        ("llama.rope.scaling.attn_factor", 1.5),
        ("llama.rope.scaling.yarn_log_multiplier", 1.0),
        ("prism.hadamard.version", 1),
        ("tokenizer.ggml.normalizer.lowercase", True),
    ],
)
def test_a_key_that_is_not_implemented_is_refused(with_keys, key, value):
    with pytest.raises(ModelError, match=key.removeprefix("llama.")):
        LLM(with_keys({key: value}))


@pytest.mark.parametrize(
    ("name", "shape", "complaint"),
    [
        ("blk.0.attn_q.scale", 1, "blk.0.attn_q.scale"),
        ("blk.0.attn_q_norm.weight", 16, "q_norm"),
        ("blk.0.attn_qkv.weight", (160, 96), "two tensors that stand for"),
        ("blk.0.post_attention_norm.weight", 96, "whose place another has taken"),
        ("output.bias", 300, "lm_head.bias"),
    ],
)
def test_a_tensor_that_would_go_unread_is_refused(with_keys, name, shape, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(with_keys({}, {name: shape}))


def test_sampling_defaults_are_those_of_the_original(with_keys, caplog):
    sampling = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "penalty_repeat": 1.05, "mirostat": 2}
    llm = LLM(with_keys({f"general.sampling.{key}": value for key, value in sampling.items()}))
    assert llm._generator.defaults == {
        "temperature": 0.6,
        "top_p": 0.95,
        "top_k": 20,
        "repetition_penalty": 1.05,
    }
    assert "sets mirostat, which is not applied" in caplog.text


def test_the_pooling_type_chooses_the_mean(with_keys, tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path / "model")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    mean, last = LLM(folder).embed("hello"), LLM(tiny_model).embed("hello")
    assert LLM(with_keys({"llama.pooling_type": 1})).embed("hello") == mean != last
    assert LLM(with_keys({"llama.pooling_type": 3})).embed("hello") == last
    with pytest.raises(ModelError, match="pooling_type to 9"):
        LLM(with_keys({"llama.pooling_type": 9})).embed("hello")


def test_the_name_of_a_template_is_not_taken_for_one(with_keys, caplog):
    checkpoint = open_checkpoint(with_keys({"tokenizer.chat_template": "mistral-v7-tekken"}))
    assert "tokenizer.chat_template" not in checkpoint.metadata
    assert "--chat-template" in caplog.text


@pytest.mark.parametrize(
    ("keys", "pieces"),
    [
        ({}, ["▁a", "<s>", "▁a"]),
        ({"metaspace.prepend_scheme": "first"}, ["▁a", "<s>", "a"]),
        ({"metaspace.prepend_scheme": "never"}, ["a", "<s>", "a"]),
        ({"metaspace.prepend_scheme": "first", "add_space_prefix": False}, ["a", "<s>", "a"]),
    ],
)
def test_where_sentencepiece_puts_in_a_space(keys, pieces):
    vocabulary = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "▁", "a", "▁a"],
        "token_type": [2, 3, 1, 1, 1],
        "scores": [0.0] * 5,
        "add_bos_token": False,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (vocabulary | keys).items()}
    assert build_tokenizer(Settings("m", metadata)).encode("a<s>a").tokens == pieces


def test_a_file_may_ask_for_composed_characters(with_keys):
    def ids(keys, text):
        return build_tokenizer(open_checkpoint(with_keys(keys)).metadata).encode(text).ids

    composes = {"tokenizer.ggml.normalizer.nfc": True}
    assert ids(composes, "e\u0301") == ids({}, "\xe9") != ids({}, "e\u0301")
