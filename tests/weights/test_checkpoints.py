"""Whatever in a folder could change the answer is honoured, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from plancha import LLM, ModelError, SamplingParams
from plancha.weights.lora import read_lora
from plancha.weights.settings import read_text
from tests.support.adapters import write_adapter
from tests.support.architectures import write_architecture
from tests.support.logits import open_model
from tests.support.models import edited_copy, load_transformers, random_tokens
from tests.support.parity import assert_matches_transformers

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
PROMPTS = [random_tokens(60)]
SEEDED = SamplingParams(seed=1, max_tokens=3, logprobs=1)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def edit_tensors(folder, edit):
    """`edit` gives the tensors to put in, with None for those to take out."""
    tensors = load_file(path := folder / "model.safetensors")
    tensors = {name: t.clone() for name, t in (tensors | edit(tensors)).items() if t is not None}
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture
def tied(tiny_model, tmp_path):
    return edited_copy(tiny_model, tmp_path, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("edit", "is_shared"),
    [
        (lambda t: {}, False),
        (lambda t: {HEAD: torch.cat([t[EMBEDDING][:-1], 9 * t[HEAD][-1:]])}, False),
        (lambda t: {HEAD: t[EMBEDDING]}, True),
        (lambda t: {HEAD: t[HEAD].half().float(), EMBEDDING: t[HEAD].half()}, True),
        (lambda t: {EMBEDDING: None}, True),
    ],
    ids=["differs", "differs in its last row", "same", "same in another type", "alone"],
)
def test_a_stored_head_under_a_tied_config(tied, edit, is_shared, monkeypatch):
    monkeypatch.setattr("plancha.weights.tensor._PIECE_VALUES", 96 * 7)
    model = open_model(edit_tensors(tied, edit))
    assert (model.head.weight is model.embedding) == is_shared
    assert_matches_transformers(LLM(tied), load_transformers(tied), PROMPTS, 4)


@pytest.mark.parametrize(
    ("name", "head"), [("gpt2", HEAD), ("gemma3_multimodal", f"language_model.{HEAD}")]
)
def test_other_architectures_use_a_stored_head_too(tmp_path, name, head):
    own = torch.randn(300, 96, generator=torch.Generator().manual_seed(0)) / 8
    folder = edit_tensors(write_architecture(tmp_path, name), lambda t: {head: own})
    np.testing.assert_array_equal(open_model(folder).head.weight.values(), own)
    assert_matches_transformers(LLM(folder), load_transformers(folder), PROMPTS, 4)


def test_a_quantised_head_is_not_tied_to_the_embedding_that_it_rounds(tied):
    def quantise(tensors):
        codes = (tensors[EMBEDDING] * 100).to(torch.float8_e4m3fn)
        return {HEAD: codes, f"{HEAD}_scale": torch.tensor([0.01])}

    assert open_model(edit_tensors(tied, quantise)).head.weight.format.name == "FP8"


def test_a_head_that_differs_is_quantised_at_load_but_left_out_of_pooling(tied, tiny_model):
    ours, untied = (LLM(each, quantization="q8") for each in (tied, tiny_model))
    assert ours.generate("hi", SEEDED) == untied.generate("hi", SEEDED)
    headless = edit_tensors(edited_copy(tiny_model, tied / "headless"), lambda t: {HEAD: None})
    assert LLM(tied, runner="pooling").embed("hi") == LLM(headless, runner="pooling").embed("hi")


def test_tensors_that_leave_the_text_alone_are_passed_over(tiny_model, tmp_path):
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "v_head.summary.weight",
        "mtp.fc.weight",
        "model.vision_tower.embeddings.weight",
    ]
    folder = edited_copy(tiny_model, tmp_path)
    edit_tensors(folder, lambda t: {name: torch.ones(8) for name in names})
    assert LLM(folder).generate("hi", SEEDED) == LLM(tiny_model).generate("hi", SEEDED)


def test_the_index_chooses_between_shards_that_have_the_same_tensor(tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path)
    tensors = load_file((folder / "model.safetensors").rename(folder / "a.safetensors"))
    save_file({HEAD: tensors[HEAD], EMBEDDING: 0 * tensors[HEAD]}, folder / "b.safetensors")
    homes = dict.fromkeys(tensors, "a.safetensors") | {HEAD: "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    np.testing.assert_array_equal(open_model(folder).embedding.values(), tensors[EMBEDDING])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": {}}),
        ("llama", {"original_max_position_embeddings": 16}),
        (
            "gemma3_text",
            {
                "rope_scaling": {"factor": 2.0},
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
                    "sliding_attention": {"type": "linear", "factor": 4.0, "rope_theta": 1e4},
                },
            },
        ),
    ],
)
def test_rope_settings_in_several_places(tmp_path, name, changes):
    folder = edited_copy(write_architecture(tmp_path / "first", name), tmp_path / "m", **changes)
    assert_matches_transformers(LLM(folder), load_transformers(folder), PROMPTS, 4)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 500}}}, "full_attention"),
        ({"rope_parameters": {"rope_theta": 500}, "rope_scaling": YARN}, "keep only one"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tiny_model, tmp_path, changes, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(edited_copy(tiny_model, tmp_path, **changes))


def test_a_bias_that_the_config_denies_is_refused_unless_it_is_zero(tiny_model, tmp_path):
    folder, bias = edited_copy(tiny_model, tmp_path), "model.layers.0.self_attn.o_proj.bias"
    edit_tensors(folder, lambda t: {bias: torch.zeros(96)})  # as GPTQ's tools save
    assert LLM(folder).generate("hi", SEEDED) == LLM(tiny_model).generate("hi", SEEDED)
    with pytest.raises(ModelError, match=f"{bias}.*attention_bias"):
        LLM(edit_tensors(folder, lambda t: {bias: torch.ones(96)}))


def test_files_beside_the_weights_that_change_the_answer(tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path)
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text("{}")
    with pytest.raises(ModelError, match="no 2_Dense/model"):
        LLM(folder).embed("hi")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.jinja").symlink_to("lost")
    with pytest.raises(ModelError, match=r"chat_template\.jinja"):
        LLM(folder)
    (folder / "hadamard_packing.json").write_text("{}")
    with pytest.raises(ModelError, match="rotated weights"):
        LLM(folder)


def test_an_old_model_keeps_its_sampling_defaults_in_its_config(tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path, temperature=0.25)
    assert "temperature" not in LLM(folder)._generator.defaults
    (folder / "generation_config.json").unlink()
    assert LLM(folder)._generator.defaults["temperature"] == 0.25


def test_whole_numbers_may_have_a_point(tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path, hidden_size=96.0, eos_token_id=[1.0])
    assert LLM(folder).generate("hi", SEEDED) == LLM(tiny_model).generate("hi", SEEDED)


def test_a_tokenizer_needs_no_config(tiny_model, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model / name, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("own")
    for tokenizer in (tmp_path, tmp_path / "tokenizer.json"):
        llm = LLM(tiny_model, tokenizer=str(tokenizer))
        [result] = llm.chat([{"role": "user", "content": "hi"}], SEEDED)
        assert result.prompt == "own"


def test_adapters_of_other_kinds_are_refused(tiny_model, tmp_path):
    write_adapter(tiny_model, adapter := tmp_path / "adapter", rank_pattern={"q_proj": 3})
    assert {update.down.rows for update in read_lora(str(adapter)).values()} == {3, 5}
    for change in ({"use_next_variant": True}, {"next_variant_config": {"a": 1}}, {"r": 4}):
        edited = edited_copy(adapter, tmp_path / "edited", "adapter_config.json", **change)
        with pytest.raises(ModelError, match=r"next_variant|has rank 5, but .* says 4"):
            read_lora(str(edited))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_is_read_as_its_byte_order_mark_says(tmp_path, encoding):
    (path := tmp_path / "text").write_bytes("\ufeffé\r\nb\rc\n".encode(encoding))
    assert read_text(path) == "é\nb\nc\n"


def test_text_in_another_encoding_is_refused(tmp_path):
    (path := tmp_path / "text").write_bytes("é".encode("latin-1"))
    with pytest.raises(ModelError, match="not UTF-8"):
        read_text(path)
