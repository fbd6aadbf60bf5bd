"""MLX's checkpoints, against mlx-lm."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from plancha import ModelError
from tests.support.architectures import ARCHITECTURES
from tests.support.backends import native
from tests.support.logits import all_logits, open_model, reference
from tests.support.mlx_files import convert, mlx_logits
from tests.support.models import mean_kl, random_tokens, write_model

TOKENS = random_tokens(60)
# mlx-lm reads the keys of published configs, where transformers now writes others.
AS_PUBLISHED = {
    "qwen3_moe": {"num_experts": 6, "head_dim": 32, "rope_theta": 1e4},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_next": {"full_attention_interval": 2, "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "gemma4_moe": {"global_head_dim": 64, "num_global_key_value_heads": 1},
    "lfm2_moe": {},
    "granite_hybrid": {
        "layer_types": ["mamba", "attention", "mamba"],
        "intermediate_size": 64,
        "position_embedding_type": "nope",
    },
    "granite_hybrid_moe": {"layer_types": ["mamba", "attention", "mamba"]},
    "nemotron_h_moe": {},
    "glm4_moe_lite": {"rope_theta": 1e4},
    "gemma3_multimodal": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    return write_model(tmp_path_factory.mktemp("wide"), **shape)


def assert_reads_as_mlx_does(folder):
    expected = mlx_logits(folder, TOKENS)
    assert mean_kl(expected, all_logits(reference(open_model(folder)), TOKENS)) < 1e-5
    return expected


def assert_runs_as_in_mlx(folder):
    expected = assert_reads_as_mlx_does(folder)
    assert mean_kl(expected, all_logits(native(open_model(folder)), TOKENS)) <= 0.002


@pytest.mark.parametrize(
    ("bits", "group_size"),
    [(2, 64), (3, 128), (4, 32), (4, 64), (5, 64), (6, 32), (6, 64), (8, 64)],
)
def test_affine_weights(wide_model, tmp_path, bits, group_size):
    assert_runs_as_in_mlx(convert(wide_model, tmp_path / "mlx", bits, group_size))


def test_mxfp4_weights(wide_model, tmp_path):
    assert_runs_as_in_mlx(convert(wide_model, tmp_path / "mlx", 4, 32, "mxfp4"))


@pytest.mark.parametrize("name", AS_PUBLISHED)
def test_the_tensors_that_mlx_renames_or_moves(tmp_path, name):
    model_type, config = ARCHITECTURES[name]
    wide = config.get("text_config", config) | {"hidden_size": 192}  # routers have groups of 64
    config = config | ({"text_config": wide} if "text_config" in config else wide)
    folder = write_model(tmp_path / "model", model_type, **config)
    config = json.loads((path := folder / "config.json").read_text())
    config.get("text_config", config).update(AS_PUBLISHED[name])
    path.write_text(json.dumps(config | {"vocab_size": 300}))
    assert_reads_as_mlx_does(convert(folder, tmp_path / "mlx", 4, 32))


def test_a_layer_that_lacks_a_part_is_named(wide_model, tmp_path):
    file = convert(wide_model, tmp_path / "mlx", 4) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.biases"] = np.zeros((1, 1), np.float32)
    save_file(tensors, file)
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj' do not fit"):
        open_model(file.parent)
