"""A model that cannot run is one clear line, and files as people save them just work."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from plancha import LLM, ModelError, SamplingParams
from tests.support.gguf_files import write_gguf
from tests.support.models import edited_copy, write_model

GREEDY = SamplingParams(temperature=0, max_tokens=3)


def assert_refused(model, complaint):
    with pytest.raises(ModelError, match=complaint) as caught:
        LLM(model)
    assert "\n" not in str(caught.value)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "mamba"}, "unsupported architecture 'mamba'"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"hidden_size": "96"}, "hidden_size must be a whole number, not '96'"),
        ({"num_attention_heads": 0}, "must be a positive whole number"),
        ({"num_key_value_heads": 4}, "6 heads cannot share 4 KV heads"),
        ({"head_dim": 1024}, "at most 576"),
        ({"intermediate_size": 128}, r"shape \(160, 96\), but the config implies \(128, 96\)"),
        ({"num_hidden_layers": 10**9}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"hidden_act": "relu6"}, "sets hidden_act to 'relu6'"),
        ({"partial_rotary_factor": 0.5}, "sets partial_rotary_factor to 0.5"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "would turn 3 of 16"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "unsupported RoPE scaling: 'dynamic'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "sets bits to 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types must be"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
    ],
)
def test_a_config_we_cannot_honour(tiny_model, tmp_path, changes, complaint):
    assert_refused(edited_copy(tiny_model, tmp_path, **changes), complaint)


@pytest.mark.parametrize(
    ("filename", "content", "complaint"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"a": ', "not valid JSON"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("tokenizer_config.json", rb'{"eos_token": "\ud800"}', "not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("generation_config.json", b'{"top_p": 9}', "generation_config.json: top_p must be"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "tokenizer in .* is damaged"),
        ("model.safetensors", None, "pickled .* never loaded"),
        ("model.safetensors", b"", "cut off within its header"),
        ("model.safetensors", b"<!doctype html>", "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_missing_or_mangled_file(folder, filename, content, complaint):
    (folder / filename).unlink()
    if content is not None:
        (folder / filename).write_bytes(content)
    assert_refused(folder, complaint)


def test_paths_that_name_no_model(folder, tmp_path):
    assert_refused(tmp_path / "absent", "no such file or folder")
    assert_refused("absent.gguf", "no such file or folder")
    assert_refused("not a hub id!", "not a file, a folder or a Hub id")
    assert_refused(folder / "model.safetensors", "name its folder")
    assert_refused(folder / "chat_template.jinja", "not a GGUF file")


def test_a_missing_or_escaping_shard(tmp_path):
    write_model(tmp_path, shard_size="200KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, f"has no {shard.name}")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../elsewhere.safetensors"}}))
    assert_refused(tmp_path, "outside its folder")


def test_unsupported_tensor_types_are_named(folder, tmp_path):
    extra = np.zeros(4, np.int16)
    path = write_gguf(folder, tmp_path / "m.gguf", edit=lambda w: w.add_tensor("odd", extra))
    assert_refused(path, "'odd' has the unsupported type I16")
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] = torch.zeros(96, dtype=torch.float64)
    save_file(weights, folder / "model.safetensors")
    assert_refused(folder, "unsupported type 'F64'")


@pytest.fixture(params=["gguf", "safetensors"])
def model_and_file(request, folder, tmp_path):
    if request.param == "gguf":
        return (write_gguf(folder, tmp_path / "m.gguf", "Q4_0"),) * 2
    return folder, folder / "model.safetensors"


def test_a_file_cut_anywhere(model_and_file):
    model, path = model_and_file
    content = path.read_bytes()
    for size in [5, 20, 300, 3000, len(content) // 2, len(content) - 40]:
        path.write_bytes(content[:size])
        assert_refused(model, "cut off")


def test_bytes_added_within_a_file_are_noticed_and_padding_after_it_is_not(model_and_file):
    model, path = model_and_file
    content, answer = path.read_bytes(), LLM(model).generate("hi", GREEDY)
    path.write_bytes(content + bytes(100))
    assert LLM(model).generate("hi", GREEDY) == answer
    path.write_bytes(content[:50_000] + content[49_936:])
    assert_refused(model, f"has {len(content) + 64:,} bytes, but .* end at byte {len(content):,}")


def replace_after(path, marker, distance, new):
    content = path.read_bytes()
    at = content.index(marker) + len(marker) + distance
    path.write_bytes(content[:at] + new + content[at + len(new) :])


@pytest.mark.parametrize(
    ("marker", "distance", "new", "complaint"),
    [
        (b"blk.0.attn_norm.weight", 16, bytes(8), "starts at offset 0, but what comes before"),
        (b"blk.0.attn_norm.weight", 12, b"\1", "starts at offset"),  # F16 for F32
        (b"blk.1.attn_norm.weight", -18, b"0", "has 'blk.0.attn_norm.weight' twice"),
        (b"tokenizer.ggml.bos", -3, b"e", "has 'tokenizer.ggml.eos_token_id' twice"),
        (b"tokenizer.ggml.token_type", 8, bytes([0, 0, 128]), "list of 8,388,608 items"),
        (b"tokenizer.chat_template", 7, b"\x08", "damaged within its header"),
    ],
)
def test_a_gguf_header_that_contradicts_itself(folder, marker, distance, new, complaint):
    replace_after(path := write_gguf(folder, folder / "m.gguf"), marker, distance, new)
    os.truncate(path, 1 << 30)  # as in a real model, a wrong length then lies within the file
    assert_refused(path, complaint)


def test_gguf_parts_that_do_not_make_up_the_model(tiny_model, tmp_path):
    write_gguf(tiny_model, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    replace_after(first, b"split.tensors.count", 4, bytes([22]))
    assert_refused(first, "model with 22 tensors, but there are 21")
    shutil.copy(second, third)
    assert_refused(first, "00003.gguf is not part 3")


@pytest.mark.parametrize(
    ("shape", "offsets", "complaint"),
    [
        ([2], [4, 12], "'b' starts at offset 4, but what comes before it ends at 8"),
        ([1], [12, 16], "'b' starts at offset 12"),
        ([10**3000] * 2, [8, 16], "bad shape"),
        ([1] * 100 + [2], [8, 16], "bad shape"),
    ],
    ids=["overlap", "gap", "huge", "deep"],
)
def test_a_safetensors_index_that_contradicts_itself(folder, shape, offsets, complaint):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": entry, "b": entry | {"shape": shape, "data_offsets": offsets}})
    content = len(header).to_bytes(8, "little") + header.encode() + bytes(16)
    (folder / "model.safetensors").write_bytes(content)
    assert_refused(folder, complaint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tiny_model, folder, encoding):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    conversation = [{"role": "user", "content": "hi"}]
    assert LLM(folder).chat(conversation, GREEDY) == LLM(tiny_model).chat(conversation, GREEDY)


def test_truncation_saved_in_a_tokenizer_is_not_applied(tiny_model, tmp_path):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    folder = edited_copy(tiny_model, tmp_path, "tokenizer.json", truncation=truncation)
    assert len(LLM(folder).generate("0123456789", GREEDY)[0].prompt_token_ids) == 11
